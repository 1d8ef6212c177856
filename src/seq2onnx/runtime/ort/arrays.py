"""Pads sources into arrays and sizes their batches, for the engines that use ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from seq2onnx.runtime.protocol import Ids

_CPU_TOKENS = 4096  # padded source tokens in a batch, counted once for each beam


def padded(sources: Sequence[Sequence[int]]) -> tuple[Ids, Ids]:
    """Return right-padded ids and their attention mask."""
    ids = np.zeros((len(sources), max(map(len, sources))), np.int64)
    mask = np.zeros_like(ids)
    for row, source in enumerate(sources):
        ids[row, : len(source)] = source
        mask[row, : len(source)] = 1
    return ids, mask


def rows_of(sources: Ids, beam_size: int) -> Ids:
    return (sources[:, None] * beam_size + np.arange(beam_size)).reshape(-1)


def sources_for_cpu(lengths: Sequence[int], beam_size: int) -> int:
    """Count how many of the first sources make a batch for a CPU."""
    return sources_within(_CPU_TOKENS, lengths, lambda length: beam_size * length)


def sources_within(budget: int, lengths: Sequence[int], cost: Callable[[int], int]) -> int:
    """Count how many of the first sources fit a budget once they are padded. The answer is at least one."""
    longest = 0
    for count, length in enumerate(lengths):
        longest = max(longest, length)
        if count and (count + 1) * cost(longest) > budget:
            return count
    return len(lengths)

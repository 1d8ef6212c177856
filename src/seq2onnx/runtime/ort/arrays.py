"""Pads sources into arrays and sizes their batches, for the engines that use ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from seq2onnx.runtime.protocol import Ids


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


def sources_within(budget: int, lengths: Sequence[int], beam_size: int) -> int:
    """Count how many of the first sources fit a budget of padded tokens. The answer is at least one."""
    longest = 0
    for count, length in enumerate(lengths):
        longest = max(longest, length)
        if count and (count + 1) * beam_size * longest > budget:
            return count
    return len(lengths)

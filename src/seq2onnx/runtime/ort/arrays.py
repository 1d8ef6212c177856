"""Small array jobs that engines share."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from seq2onnx.runtime.protocol import Ids, Need, Scores

# Padded keys come in whole vector registers, so the sums over them round the same way in any batch.
KEY_MULTIPLE = 16


def padded(sources: Sequence[Sequence[int]], multiple: int = 1) -> tuple[Ids, Ids]:
    """Right-padded ids and their mask. Padding is hidden by the mask, so its id does not matter."""
    ids = np.zeros((len(sources), round_up(max(map(len, sources)), multiple)), np.int64)
    mask = np.zeros_like(ids)
    for row, source in enumerate(sources):
        ids[row, : len(source)] = source
        mask[row, : len(source)] = 1
    return ids, mask


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def rows_of(sources: Ids, beam_size: int) -> Ids:
    return (sources[:, None] * beam_size + np.arange(beam_size)).reshape(-1)


def scores_of(logits: NDArray[np.floating], need: Need) -> Scores:
    flat = np.ascontiguousarray(logits.reshape(-1, logits.shape[-1]), np.float32)
    if need < Need.NORMALIZED:
        return Scores(flat, None)
    best = flat.max(axis=1)
    return Scores(flat, best + np.log(np.exp(flat - best[:, None]).sum(axis=1)))


def sources_within(budget: int, lengths: Sequence[int], beam_size: int) -> int:
    """How many of the first sources fit a budget of padded tokens. Always at least one."""
    longest = 0
    for count, length in enumerate(lengths):
        longest = max(longest, length)
        if count and (count + 1) * beam_size * longest > budget:
            return count
    return len(lengths)

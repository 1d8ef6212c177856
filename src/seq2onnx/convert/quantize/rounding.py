"""Rounds blocks of weight rows, [outputs, inputs], to fewer bits."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seq2onnx.convert.tensor import Floats
from seq2onnx.errors import ExportError

INT4_BLOCK = 32

# Which level a block's largest weight may land on. Past 8 it is clipped, to give the others a finer step.
_INT4_LEVELS = (6.6, 7.0, 7.4, 7.7, 8.0, 8.3, 8.7, 9.2)
_TINY = np.float32(1e-30)


class Moments(NamedTuple):
    """Holds the mean and the variance of each input channel of a matmul."""

    mean: Floats
    variance: Floats  # above 0


def to_fp16(values: Floats) -> NDArray[np.float16]:
    """Round weights to fp16, and refuse any that would overflow."""
    largest = np.abs(values[np.isfinite(values)]).max(initial=0)
    if largest > np.finfo(np.float16).max:
        raise ExportError(f"A weight of {largest:.0f} does not fit in fp16. Choose fp32, int8 or int4.")
    return values.astype(np.float16)


def pair_limited(rows: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Round weights to int8 values that cannot overflow x86's matmul, and return them with each row's scale.

    Without VNNI, x86 adds the products of each even-odd pair of inputs in 16 bits. An activation is at most
    255, so that sum is safe when the pair's weights add up to at most 128: 127, and 1 from rounding.
    """
    paired = rows.shape[1] // 2 * 2
    pair_sums = np.abs(rows[:, 0:paired:2] + rows[:, 1:paired:2]).max(axis=1, initial=0)
    scales = np.maximum(np.maximum(np.abs(rows).max(axis=1), pair_sums) / np.float32(127), _TINY)
    return np.rint(rows / scales[:, None]).astype(np.int8), scales


def int8_rows(rows: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Round an embedding table's rows to int8, and return them with their scales, [rows, 1]."""
    scales = np.maximum(np.abs(rows).max(axis=1, keepdims=True) / np.float32(127), _TINY)
    return np.rint(rows / scales).astype(np.int8), scales


def column_scales(blocks: Iterable[Floats]) -> Floats:
    """Return the norm of each column of a weight matrix, relative to the mean of those norms.

    Dividing by these keeps a few large columns from setting every row's rounding step.
    """
    sizes = np.sqrt(sum(np.square(block).sum(axis=0, dtype=np.float64) for block in blocks))
    return np.asarray(np.maximum(sizes / max(np.mean(sizes), 1e-30), 1e-3), np.float32)


def int4_searched(rows: Floats, inputs: Moments) -> tuple[NDArray[np.uint8], Floats]:
    """Round weights to packed int4 values and block scales, chosen to least change the matmul's output."""
    weights = _in_blocks(inputs.variance[None] / inputs.variance.mean() + np.float32(0.05), INT4_BLOCK)
    blocks = _in_blocks(rows, INT4_BLOCK)
    # Small slices keep the search inside the processor's cache.
    step = max(1, (1 << 16) // rows.shape[1])
    scales = np.concatenate([_search(blocks[i : i + step], weights) for i in range(0, len(rows), step)])
    return _packed(_balanced(blocks, scales, inputs), scales)


def _search(blocks: Floats, weights: Floats) -> Floats:
    peaks, weighted = _peaks(blocks), blocks * weights
    best_scales, best_gains = peaks / np.float32(-8), np.zeros_like(peaks)
    for level in _INT4_LEVELS:
        values = _levels(blocks * (np.float32(-level) / peaks)[..., None])
        # Least squares gives the best scale for these values, and the error that it removes.
        fit = np.einsum("rbi,rbi->rb", values, weighted)
        scales = fit / np.maximum(np.einsum("rbi,rbi->rb", values, values * weights), _TINY)
        better = fit * scales > best_gains
        best_scales, best_gains = np.where(better, scales, best_scales), np.maximum(fit * scales, best_gains)
    return best_scales


def _balanced(blocks: Floats, scales: Floats, inputs: Moments) -> Floats:
    """Nudge weights so that each block makes up for how rounding the earlier ones moved the mean output.

    The nudge is the least-squares one, for inputs that vary independently around their means.
    """
    means, pulls = (_in_blocks(x[None], INT4_BLOCK)[0] for x in (inputs.mean, inputs.mean / inputs.variance))
    ahead = np.cumsum((means * pulls).sum(axis=1)[::-1])[::-1]
    nudged, missing = np.empty_like(blocks), np.zeros((len(blocks), 1), np.float32)
    for index, (mean, pull) in enumerate(zip(means, pulls / (1 + ahead[:, None]), strict=True)):
        scale = scales[:, index, None]
        nudged[:, index] = blocks[:, index] + missing * pull
        errors = blocks[:, index] - _levels(nudged[:, index] / scale) * scale
        missing += (errors * mean).sum(axis=1, keepdims=True)
    return nudged


def _levels(values: Floats) -> Floats:
    return np.clip(np.rint(values), -8, 7)


def _peaks(blocks: Floats) -> Floats:
    """Return each block's largest weight with its sign, so it can take -8, the level with no opposite."""
    high, low = blocks.max(axis=-1), blocks.min(axis=-1)
    peaks: Floats = np.where(high >= -low, np.maximum(high, _TINY), np.minimum(low, -_TINY))
    return peaks


def _in_blocks(rows: Floats, size: int) -> Floats:
    if rows.shape[1] % size:
        rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % size)))
    return rows.reshape(len(rows), -1, size)


def _packed(blocks: Floats, scales: Floats) -> tuple[NDArray[np.uint8], Floats]:
    values = (_levels(blocks / scales[..., None]) + 8).astype(np.uint8)
    return np.asarray(values[..., 0::2] | (values[..., 1::2] << 4), np.uint8), scales.reshape(-1)

"""The tuned engine's keys and values: a few large arrays that the step graph reads and writes in place."""

from __future__ import annotations

import math
import mmap

import numpy as np
from numpy.typing import DTypeLike, NDArray

from seq2onnx.engine.arrays import round_up
from seq2onnx.engine.protocol import Ids
from seq2onnx.manifest import Shapes

Floats = NDArray[np.float32]

# Padded keys come in whole vector registers, so the sums over them round the same way in any batch.
KEY_MULTIPLE = 16
_HIDDEN = -1e30


def lazy_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Floats:
    """Only the pages that get written take memory. NumPy would ask for huge pages, which defeat that."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size == 0:
        return np.zeros(shape, dtype)
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, dtype).reshape(shape)


class OwnCache:
    """Self-attention: `array` is [layers * 2, rows, heads, capacity, size], and rows differ in length."""

    def __init__(self, shapes: Shapes) -> None:
        self.array = lazy_zeros((2 * shapes.layers, 0, shapes.heads, 64, round_up(shapes.head_size, 8)))
        self.lengths: Ids = np.zeros(0, np.int64)

    def add(self, rows: int) -> None:
        self._reserve(len(self.lengths) + rows, 0)
        self.lengths = np.concatenate([self.lengths, np.zeros(rows, np.int64)])

    def make_room(self, tokens: int) -> None:
        needed = int(self.lengths.max()) + tokens
        if needed > self.array.shape[3]:
            self._reserve(0, needed)

    def fork(self, rows: Ids, parents: Ids, shared: Ids) -> None:
        """Beams differ only in their last few tokens, so only those are copied."""
        ends = self.lengths[parents]
        for row, parent, start, end in zip(*(x.tolist() for x in (rows, parents, shared, ends)), strict=True):
            self.array[:, row, :, start:end] = self.array[:, parent, :, start:end]

    def keep(self, rows: Ids) -> None:
        self.lengths = self.lengths[rows]
        _move_rows(self.array, rows, self.lengths)

    def _reserve(self, rows: int, tokens: int) -> None:
        parts, old_rows, heads, capacity, size = self.array.shape
        if rows <= old_rows and tokens <= capacity:
            return
        grown = lazy_zeros((parts, _grown(old_rows, rows), heads, _grown(capacity, tokens), size))
        for row, length in enumerate(self.lengths.tolist()):
            grown[:, row, :, :length] = self.array[:, row, :, :length]
        self.array = grown


class SourceCache:
    """Cross-attention: `array` is [layers * 2, sources, heads, length, size], padded to the longest."""

    def __init__(self, shapes: Shapes) -> None:
        self.array = lazy_zeros((2 * shapes.layers, 0, shapes.heads, 0, shapes.head_size))
        self.lengths: Ids = np.zeros(0, np.int64)

    def reserve(self, lengths: list[int]) -> None:
        """Make room for more sources, and shed padding that no source needs any longer."""
        parts, slots, heads, length, size = self.array.shape
        count = len(self.lengths) + len(lengths)
        needed = round_up(max(self.lengths.tolist() + lengths), KEY_MULTIPLE)
        if count <= slots and needed == length:
            return
        resized = lazy_zeros((parts, _grown(slots, count), heads, needed, size))
        for slot, used in enumerate(self.lengths.tolist()):
            resized[:, slot, :, :used] = self.array[:, slot, :, :used]
        self.array = resized

    def add(self, packed: Floats, lengths: list[int]) -> None:
        """`packed` is [layers * 2, tokens, heads * size], with the sources end to end."""
        parts, _, heads, _, size = self.array.shape
        by_head, start = packed.reshape(parts, -1, heads, size).swapaxes(1, 2), 0
        for slot, length in enumerate(lengths, len(self.lengths)):
            self.array[:, slot, :, :length] = by_head[:, :, start : start + length]
            start += length
        self.lengths = np.concatenate([self.lengths, lengths])

    def keep(self, sources: Ids) -> None:
        self.lengths = self.lengths[sources]
        _move_rows(self.array, sources, self.lengths)

    def bias(self, queries: int) -> Floats:
        """[sources, heads, queries, length], hiding the padding."""
        _, _, heads, length, _ = self.array.shape
        bias = np.empty((len(self.lengths), heads, queries, length), np.float32)
        bias[:] = np.where(np.arange(length) < self.lengths[:, None], 0, _HIDDEN)[:, None, None]
        return bias


def _grown(size: int, needed: int) -> int:
    return size if needed <= size else max(needed, 2 * size)


def _move_rows(array: Floats, order: Ids, lengths: Ids) -> None:
    moved = np.flatnonzero(order != np.arange(len(order))).tolist()
    parts = [array[:, order[row], :, : lengths[row]] for row in moved]
    if moved and order[moved].min() < len(order):  # a row may be overwritten before it is read
        parts = [part.copy() for part in parts]
    for row, part in zip(moved, parts, strict=True):
        array[:, row, :, : lengths[row]] = part

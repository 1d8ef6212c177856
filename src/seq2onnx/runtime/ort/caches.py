"""A batch's KV cache: an array of keys or values for each layer, which the step graph updates in place."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from seq2onnx.runtime.protocol import Ids
from seq2onnx.storage.manifest import Shapes


class KvCache:
    """`array` is [layers, sources, heads, length, size], with no gaps inside a layer.

    Attention is bound by memory, and reads one unbroken run several times faster than many short ones. So
    the array is laid out again when its length changes, rather than kept at a fixed capacity. Unused slots
    hold old values, which are finite and hidden by the attention bias.
    """

    def __init__(self, shapes: Shapes, dtype: DTypeLike, transposed: bool = False) -> None:
        self._shapes, self._transposed = shapes, transposed
        self._buffer = np.zeros((shapes.layers, 0), dtype)
        self.array = self._view(self._buffer, 0, 0)

    @property
    def stored(self) -> NDArray[Any]:
        """`array` with its axes in memory order, as the graph takes it."""
        return self.array.swapaxes(3, 4) if self._transposed else self.array

    def resize(self, sources: int, length: int) -> None:
        """Keeps whatever fits the new shape."""
        old, needed = self.array, sources * self._shapes.heads * length * self._shapes.head_size
        grows = needed > self._buffer.shape[1]
        if grows:
            self._buffer = np.zeros((len(old), needed * 5 // 4), old.dtype)
        self.array = self._view(self._buffer, sources, length)
        if grows or length != old.shape[3]:
            kept = np.s_[: min(sources, old.shape[1]), :, : min(length, old.shape[3])]
            for new_layer, old_layer in zip(self.array, old, strict=True):
                new_layer[kept] = old_layer[kept]  # NumPy copies first where the two overlap

    def keep(self, sources: Ids) -> None:
        moved = np.flatnonzero(sources != np.arange(len(sources)))
        self.stored[:, moved] = self.stored[:, sources[moved]]
        self.array = self.array[:, : len(sources)]

    def _view(self, buffer: NDArray[Any], sources: int, length: int) -> NDArray[Any]:
        heads, size = self._shapes.heads, self._shapes.head_size
        used, outer = buffer[:, : sources * heads * length * size], (len(buffer), sources, heads)
        if self._transposed:
            return used.reshape(*outer, size, length).swapaxes(3, 4)
        return used.reshape(*outer, length, size)

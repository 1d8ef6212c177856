"""Allocates the memory of the KV caches. kernels/kv_cache.h describes what it holds."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from seq2onnx.runtime.native import abi
from seq2onnx.runtime.native.abi import PANEL, Format
from seq2onnx.runtime.protocol import Ids

_FIRST_SLOTS = 64
# From this size NumPy asks for huge pages, without which each slot that attention reads is a TLB miss.
_HUGE_BYTES = 1 << 22


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Allocate uninitialized memory that starts on a cache line."""
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size]


def packed_bytes(last_layer: abi.KvCache, tokens: int) -> int:
    size = last_layer.head_size
    return _in_every_head(last_layer, _in_panels(tokens) * size + tokens * _in_panels(size))


class PagedCache:
    """The decoder's self-attention KV cache, in slots of one token. Each beam is a list of their addresses.

    So a fork copies no key or value. Slots are not counted: when they run out, those that no beam lists are
    found and used again.
    """

    def __init__(self, last_layer: abi.KvCache, beam_size: int) -> None:
        self._slot_bytes = _in_every_head(last_layer, 2 * _in_panels(last_layer.head_size))
        self._beam_size = beam_size
        self.lengths: Ids = np.zeros(0, np.int64)  # by source
        self.slots: Ids = np.zeros((0, _FIRST_SLOTS), np.int64)  # [beams, capacity]
        self._pages: list[NDArray[np.uint8]] = []
        self._all = self._free = np.zeros(0, np.int64)

    def add(self, sources: int) -> None:
        self.lengths = np.concatenate([self.lengths, np.zeros(sources, np.int64)])
        empty = np.zeros((sources * self._beam_size, self.slots.shape[1]), np.int64)
        self.slots = np.concatenate([self.slots, empty])

    def extend(self, count: int) -> Ids:
        """Give each beam slots for its next tokens, and return their positions as [beams, count]."""
        positions = self.lengths.repeat(self._beam_size)[:, None] + np.arange(count)
        if (needed := int(positions.max()) + 1) > self.slots.shape[1]:
            self.slots = np.pad(self.slots, [(0, 0), (0, needed)])
        if len(self._free) < positions.size:
            self._find_free_slots(positions.size)
        taken, self._free = self._free[: positions.size], self._free[positions.size :]
        self.slots[np.arange(len(positions))[:, None], positions] = taken.reshape(positions.shape)
        self.lengths += count
        return positions

    def reorder(self, parents: Ids) -> None:
        """Give each beam the slots of its parent, which must be a beam of the same source."""
        if (parents // self._beam_size != np.arange(len(self.slots)) // self._beam_size).any():
            raise ValueError("A row can continue only from one of its own source.")
        self.slots[:] = self.slots.take(parents, 0)

    def keep(self, sources: Ids) -> None:
        by_source = self.slots.reshape(len(self.lengths), self._beam_size, -1)
        self.lengths, self.slots = self.lengths[sources], by_source[sources].reshape(-1, self.slots.shape[1])

    def rewind(self, count: int) -> None:
        if not 0 <= count <= self.lengths.min():
            raise ValueError(f"Cannot forget {count} tokens.")
        self.lengths -= count

    def _find_free_slots(self, needed: int) -> None:
        is_used = np.arange(self.slots.shape[1]) < self.lengths.repeat(self._beam_size)[:, None]
        is_free = np.ones(len(self._all), bool)
        is_free[np.searchsorted(self._all, self.slots[is_used])] = False
        self._free = self._all[is_free]
        # Enough to spare that the search is rare.
        missing = needed + len(self._all) // 8 - len(self._free)
        if missing > 0:
            count = max(missing, len(self._all) // 4, _FIRST_SLOTS)
            if len(self._all) > 2 * _FIRST_SLOTS:
                count = max(count, _HUGE_BYTES // self._slot_bytes + 1)
            self._pages.append(aligned_bytes(count * self._slot_bytes))
            new = self._pages[-1].ctypes.data + np.arange(count, dtype=np.int64) * self._slot_bytes
            self._all, self._free = (
                np.sort(np.concatenate([self._all, new])),
                np.concatenate([self._free, new]),
            )


def _in_every_head(last_layer: abi.KvCache, values: int) -> int:
    return int(
        (last_layer.layer + 1) * last_layer.heads * values * (4 if last_layer.format == Format.FLOAT32 else 2)
    )


def _in_panels(size: int) -> int:
    return -(-size // PANEL) * PANEL

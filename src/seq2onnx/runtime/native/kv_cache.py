"""Allocates the memory of the KV caches. kernels/kv_cache.h describes what it holds."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from seq2onnx.runtime.native import abi
from seq2onnx.runtime.native.abi import PANEL, Format
from seq2onnx.runtime.protocol import Ids

_VALUE_BYTES = {Format.FLOAT32: 4, Format.FLOAT16: 2, Format.SCALED_BYTES: 1}
_FIRST_SLOTS = 64
# From this size NumPy asks for huge pages, without which each slot that attention reads is a TLB miss.
_HUGE_BYTES = 1 << 22


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Allocate uninitialized memory that starts on a cache line."""
    memory = np.empty(size + 64, np.uint8)
    start = -abi.address_of(memory) % 64
    return memory[start : start + size]


def packed_bytes(last_layer: abi.KvCache, tokens: int) -> int:
    size = last_layer.head_size
    scale_bytes = 2 * _in_panels(size) * 4 if last_layer.format == Format.SCALED_BYTES else 0
    return _in_every_head(last_layer, _in_panels(tokens) * size + tokens * _in_panels(size) + scale_bytes)


class PagedCache:
    """The decoder's self-attention KV cache, in slots of one token. Each beam is a list of their addresses.

    So a fork copies no key or value. Slots are not counted: when they run out, those that no beam lists are
    found and used again.
    """

    _next: Ids  # [beams, 1]: each one's next position

    def __init__(self, last_layer: abi.KvCache, beam_size: int) -> None:
        # An odd number of cache lines, so that one head's keys do not compete for one set of the cache.
        self._slot_bytes = (_in_every_head(last_layer, 2 * _in_panels(last_layer.head_size)) // 64 | 1) * 64
        self._beam_size = beam_size
        self.lengths: Ids = np.zeros(0, np.int64)  # by source
        self.slots: Ids = np.zeros((0, _FIRST_SLOTS), np.int64)  # [beams, capacity]
        self._longest = 0  # no length is greater
        self._pages: list[NDArray[np.uint8]] = []
        self._all = self._free = np.zeros(0, np.int64)
        self._number_beams()

    def add(self, sources: int) -> None:
        self.lengths = np.concatenate([self.lengths, np.zeros(sources, np.int64)])
        empty = np.zeros((sources * self._beam_size, self.slots.shape[1]), np.int64)
        self.slots = np.concatenate([self.slots, empty])
        self._number_beams()

    def extend(self, count: int) -> Ids:
        """Give each beam slots for its next tokens, and return their positions as [beams, count]."""
        positions = self._next if count == 1 else self._next + np.arange(count)
        self._longest += count
        if self._longest > self.slots.shape[1]:
            self._longest = int(positions.max()) + 1
            if self._longest > self.slots.shape[1]:
                self.slots = np.pad(self.slots, [(0, 0), (0, self._longest)])
        if len(self._free) < positions.size:
            self._find_free_slots(positions.size)
        taken, self._free = self._free[: positions.size], self._free[positions.size :]
        self.slots[self._beams, positions] = taken.reshape(positions.shape)
        self.lengths += count
        self._next = self._next + count
        return positions

    def reorder(self, parents: Ids) -> None:
        """Give each beam the slots of its parent, which must be a beam of the same source."""
        if (parents // self._beam_size).tobytes() != self._source_of_each_beam:
            raise ValueError("A row can continue only from one of its own source.")
        self.slots.take(parents, 0, self.slots)  # which NumPy buffers

    def keep(self, sources: Ids) -> None:
        by_source = self.slots.reshape(len(self.lengths), self._beam_size, -1)
        self.lengths = self.lengths.take(sources)
        self.slots = by_source.take(sources, 0).reshape(-1, self.slots.shape[1])
        self._number_beams()

    def rewind(self, count: int) -> None:
        if not 0 <= count <= self.lengths.min():
            raise ValueError(f"Cannot forget {count} tokens.")
        self.lengths -= count
        self._number_beams()

    def _number_beams(self) -> None:
        """Recompute each beam's index, source and next KV position, after sources join, leave or rewind."""
        self._beams = np.arange(len(self.slots))[:, None]
        self._source_of_each_beam = (self._beams // self._beam_size).tobytes()
        self._next = self.lengths.repeat(self._beam_size)[:, None]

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
    return int((last_layer.layer + 1) * last_layer.heads * values * _VALUE_BYTES[last_layer.format])


def _in_panels(size: int) -> int:
    return -(-size // PANEL) * PANEL

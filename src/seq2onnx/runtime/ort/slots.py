"""Which cached tokens each row may see.

A source's rows share one cache. A beam that continues from another just takes over its view of that cache,
so no key or value is copied, and a slot that no row sees any longer is used again.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from seq2onnx.runtime.ort.arrays import KEY_MULTIPLE, round_up
from seq2onnx.runtime.protocol import Ids

_UNSEEN = 1 << 40  # a position in every query's future


class Slots:
    def __init__(self, beam_size: int) -> None:
        self.lengths: Ids = np.zeros(0, np.int64)  # how many tokens each source's rows have been fed
        # [sources, beam_size, slots]: the position of the token in each slot, as each row sees it.
        self._positions: Ids = np.zeros((0, beam_size, KEY_MULTIPLE), np.int64)

    @property
    def capacity(self) -> int:
        return int(self._positions.shape[2])

    def add(self, sources: int) -> None:
        self.lengths = np.concatenate([self.lengths, np.zeros(sources, np.int64)])
        empty = np.full((sources, *self._positions.shape[1:]), _UNSEEN)
        self._positions = np.concatenate([self._positions, empty])

    def claim(self, count: int) -> tuple[Ids, Ids]:
        """Slots for each row's next tokens, [sources, queries], and distances, [sources, queries, slots]."""
        sources, beam_size, _ = self._positions.shape
        if beam_size == 1:  # nothing forks, so a token's slot is its position
            slots = new = self.lengths[:, None] + np.arange(count)
            self._widen(int(new.max()) + 1)
        else:
            self._widen(int(self._used().sum(axis=1).max()) + beam_size)
            slots, new = self._used().argsort(axis=1, kind="stable")[:, :beam_size], self.lengths[:, None]
        self._positions[np.arange(sources)[:, None], np.arange(beam_size), slots] = new
        distances = new[:, :, None] - self._positions
        self.lengths = self.lengths + count
        return slots, distances

    def fork(self, rows: Ids, parents: Ids) -> None:
        by_row = self._positions.reshape(-1, self.capacity)
        by_row[rows] = by_row[parents]

    def keep(self, sources: Ids) -> None:
        self.lengths, self._positions = self.lengths[sources], self._positions[sources]
        # One spare block, so that the next steps do not undo the shrinking.
        end = int(np.flatnonzero(self._used().any(axis=0)).max(initial=0)) + KEY_MULTIPLE
        self._positions = np.ascontiguousarray(self._positions[:, :, : round_up(end, KEY_MULTIPLE)])

    def rewind(self, count: int) -> None:
        self.lengths = self.lengths - count
        self._positions[self._positions >= self.lengths[:, None, None]] = _UNSEEN

    def _used(self) -> NDArray[np.bool_]:
        return np.asarray(self._positions.min(axis=1) < _UNSEEN)

    def _widen(self, needed: int) -> None:
        if needed > self.capacity:
            extra = np.full(
                (*self._positions.shape[:2], round_up(needed, KEY_MULTIPLE) - self.capacity), _UNSEEN
            )
            self._positions = np.concatenate([self._positions, extra], axis=2)

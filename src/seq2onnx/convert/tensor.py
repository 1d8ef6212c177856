"""Defines a weight that is read only when needed, so that models larger than memory can be exported."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_BLOCK_ELEMENTS = 1 << 22


@dataclass(frozen=True, eq=False)
class Tensor:
    """A weight whose rows are read on demand.

    `read_rows(start, stop)` gives float32 rows of the first axis, possibly as a read-only view. Tensors
    compare by identity: a tied weight is one object used in two places.
    """

    shape: tuple[int, ...]
    read_rows: Callable[[int, int], Floats]

    @classmethod
    def of(cls, array: NDArray[np.floating]) -> Tensor:
        """Wrap an array that is already in memory."""
        values = np.asarray(array, np.float32)
        return cls(values.shape, lambda start, stop: values[start:stop])

    def read(self) -> Floats:
        return self.read_rows(0, self.shape[0])

    def blocks(self) -> Iterator[Floats]:
        """Yield all the rows in order, a few megabytes at a time."""
        step = max(1, _BLOCK_ELEMENTS // max(1, prod(self.shape[1:])))
        for start in range(0, self.shape[0], step):
            yield self.read_rows(start, min(start + step, self.shape[0]))

    def take(self, rows: NDArray[np.integer]) -> Floats:
        """Read the rows with these indices, and no others."""
        unique, inverse = np.unique(rows, return_inverse=True)
        found = np.concatenate([self.read_rows(row, row + 1) for row in unique.tolist()])
        return found[inverse.reshape(rows.shape)]

    def equals(self, other: Tensor) -> bool:
        """Return whether two tensors have the same shape and values."""
        if self is other:
            return True
        if self.shape != other.shape:
            return False
        # One row settles most cases without touching the rest of a large file.
        if not np.array_equal(self.read_rows(0, 1), other.read_rows(0, 1)):
            return False
        return all(map(np.array_equal, self.blocks(), other.blocks()))

    def skip(self, rows: int) -> Tensor:
        """Return this tensor without its first `rows` rows."""
        return self.rows(rows, self.shape[0] - rows)

    def rows(self, first: int, count: int) -> Tensor:
        """Return `count` of this tensor's rows, from row `first` on."""
        shape = (count, *self.shape[1:])
        return Tensor(shape, lambda start, stop: self.read_rows(first + start, first + min(stop, count)))

    def times(self, factor: float | Floats) -> Tensor:
        """Return this tensor multiplied by a factor that broadcasts to its shape."""
        factors = np.broadcast_to(np.asarray(factor, np.float32), self.shape)
        return Tensor(self.shape, lambda start, stop: self.read_rows(start, stop) * factors[start:stop])


def stack_rows(parts: list[Tensor]) -> Tensor:
    """Concatenate tensors along their first axis, without reading them."""
    if len(parts) == 1:
        return parts[0]

    def read_rows(start: int, stop: int) -> Floats:
        pieces = []
        for part in parts:
            if start < part.shape[0] and stop > 0:
                pieces.append(part.read_rows(max(start, 0), min(stop, part.shape[0])))
            start, stop = start - part.shape[0], stop - part.shape[0]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    return Tensor((sum(part.shape[0] for part in parts), *parts[0].shape[1:]), read_rows)

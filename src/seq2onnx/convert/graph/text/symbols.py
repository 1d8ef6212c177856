"""A whole batch as one array of symbols, and the edits that tokenizers make to it.

A symbol that is not negative is a code point, or a byte where a function says so. A negative one is a
barrier: no match spans it. ROW stands before and after every text, so there is always a barrier at each end.
A segment is the characters between two barriers.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import and_, or_
from typing import overload

import numpy as np

from seq2onnx.convert.graph.text.arrays import Array, Like, follow, where
from seq2onnx.convert.graph.text.tables import MISSING, look_up

ROW, GAP, MARK = -1, -2, -3  # GAP parts two words. MARK is for one step to set and remove.
FIRST_TOKEN = -4  # a finished token is this less its id
SPACE, MARKER = ord(" "), ord("▁")


@overload
def token(ids: int) -> int: ...
@overload
def token(ids: Array) -> Array: ...
def token(ids: Array | int) -> Array | int:
    """A token id's symbol, and also such a symbol's id."""
    return ids * -1 + FIRST_TOKEN


def from_rows(rows: Array, kept: Array) -> Array:
    """The kept entries of [batch, width]."""
    scope = rows.scope
    ends = rows.indices().column().filled(ROW)
    flat, kept = (scope.join(*pair, axis=1).reshape(-1) for pair in ((rows, ends), (kept, ends < 0)))
    return scope.join([ROW], flat[kept])


def to_rows(symbols: Array, fill: int) -> tuple[Array, Array]:
    """[batch, width], and which of its entries are not padding."""
    bounds = (symbols == ROW).nonzero()
    starts, stops = bounds[:-1] + 1, bounds[1:]
    places = starts.column() + (stops - starts).max().count_to()
    present = places < stops.column()
    return where(present, symbols[where(present, places, 0)], fill), present


def row_numbers(symbols: Array) -> Array:
    """A ROW counts with the text before it, and the first with the first text."""
    return ((symbols == ROW).cumsum(exclusive=1) - 1).at_least(0)


def is_row_start(symbols: Array) -> Array:
    """The ROW before each text."""
    return (symbols == ROW) & (symbols.indices() < symbols.size() - 1)


def is_segment_start(symbols: Array) -> Array:
    return (symbols >= 0) & (symbols.before() < 0)


def is_segment_end(symbols: Array) -> Array:
    return (symbols >= 0) & (symbols.after() < 0)


def is_among(symbols: Array, values: Sequence[int]) -> Array:
    return reduce(or_, (symbols == value for value in values))


def interleave(*columns: tuple[Like, Array | None]) -> Array:
    """For each position in turn, the value of each column whose mask is true or None there."""
    like = next(mask for _, mask in columns if mask is not None)
    values = (like.filled(values).column() for values, _ in columns)
    masks = ((like | ~like if mask is None else mask).column() for _, mask in columns)
    return like.scope.join(*values, axis=1).reshape(-1)[like.scope.join(*masks, axis=1).reshape(-1)]


def insert_before(symbols: Array, mask: Array, inserted: Like) -> Array:
    return interleave((inserted, mask), (symbols, None))


def spread(lengths: Array) -> tuple[Array, Array]:
    """With each position repeated that many times: the position, and the number of the repeat."""
    ends = lengths.cumsum()
    owners = (ends[-1:] + 1).count_to().filled(0).scatter(ends, ends.filled(1), "add").cumsum()[:-1]
    return owners, owners.indices() - (ends - lengths)[owners]


def rewrite(symbols: Array, strings: Sequence[Sequence[int]], chosen: Array, kept: Array) -> Array:
    """Each symbol if it is kept, and then the string that is chosen there, unless that is MISSING."""
    sizes = np.array([*map(len, strings), 0])
    pool = np.array([*(symbol for string in strings for symbol in string), 0])
    own = kept.astype(np.int64)
    owners, repeats = spread(look_up(sizes, chosen) + own)
    offsets = repeats - own[owners]
    spelled = look_up(pool, look_up(np.cumsum(sizes) - sizes, chosen)[owners] + offsets)
    return where(offsets < 0, symbols[owners], spelled)


def insert_after(symbols: Array, mask: Array, inserted: Sequence[int]) -> Array:
    return rewrite(symbols, [inserted], where(mask, 0, MISSING), mask | ~mask) if inserted else symbols


def leading(symbols: Array, mask: Array) -> Array:
    """The characters in the mask that start a segment."""
    return mask & (symbols[(~mask).last_true()] < 0)


def trailing(symbols: Array, mask: Array) -> Array:
    return mask & (symbols[(~mask).next_true()] < 0)


def leftmost(lengths: Array) -> tuple[Array, Array]:
    """Of matches that may overlap, those that a scan from the left takes: their starts and all they cover."""
    positions, last = lengths.indices(), lengths.size() - 1
    next_match = ((lengths > 0) | (positions == last)).next_true()
    starts = follow(next_match[positions + lengths], next_match[:1]) & (lengths > 0)
    return starts, (positions + lengths)[(starts | (positions == 0)).last_true()] > positions


def starts_with(symbols: Array, text: str) -> Array:
    """Whether the text begins at each position."""
    shifted = [symbols]
    for _ in text[1:]:
        shifted.append(shifted[-1].after())
    return reduce(and_, (ahead == ord(character) for ahead, character in zip(shifted, text, strict=True)))


def find(symbols: Array, text: str) -> tuple[Array, Array]:
    """The matches that `str.replace` takes: their starts and all they cover."""
    starts = covered = starts_with(symbols, text)
    if any(text.endswith(text[:size]) for size in range(1, len(text))):
        return leftmost(where(starts, len(text), 0))
    for _ in text[1:]:
        covered = covered | covered.before()
    return starts, covered


def find_runs(mask: Array, shortest: int) -> tuple[Array, Array]:
    """The same for each run of `shortest` or more characters in the mask."""
    covered = mask & ((~mask).next_true() - (~mask).last_true() > shortest)
    return covered & ~covered.before(), covered


def replace(symbols: Array, old: str, new: str) -> Array:
    starts, covered = find(symbols, old)
    return interleave(*((ord(character), starts) for character in new), (symbols, ~covered))

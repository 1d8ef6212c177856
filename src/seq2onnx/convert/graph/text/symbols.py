"""Represents a batch of texts as one array of symbols, and builds the edits that tokenizers make to it.

A symbol that is not negative is a code point, or a byte where a function says so. A negative one is a
barrier: no match spans it. ROW stands before and after every text, so there is always a barrier at each end.
A segment is the characters between two barriers.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import and_, or_
from typing import TypeVar

import numpy as np

from seq2onnx.convert.graph.text.arrays import Array, Like, follow, where
from seq2onnx.convert.graph.text.tables import MISSING, look_up

ROW, GAP, MARK = -1, -2, -3  # GAP parts two words. MARK is for one step to set and remove.
FIRST_TOKEN = -4  # a finished token is this less its id
SPACE, MARKER = ord(" "), ord("▁")
Ids = TypeVar("Ids", int, Array)


def token(ids: Ids) -> Ids:
    """Convert a token id to the negative number that stands for it among code points, or back again."""
    return ids * -1 + FIRST_TOKEN


def from_rows(rows: Array, kept: Array) -> Array:
    """Flatten the `kept` entries of a batch [batch, width] into one array, with ROW around each text."""
    scope = rows.scope
    ends = rows.indices().column().filled(ROW)
    flat, kept = (scope.join(*pair, axis=1).reshape(-1) for pair in ((rows, ends), (kept, ends < 0)))
    return scope.join([ROW], flat[kept])


def to_rows(symbols: Array, fill: int) -> tuple[Array, Array]:
    """Split a flat array of texts into padded rows, [batch, width], and a mask that is false for padding."""
    bounds = (symbols == ROW).nonzero()
    starts, stops = bounds[:-1] + 1, bounds[1:]
    places = starts.column() + (stops - starts).max().count_to()
    present = places < stops.column()
    return where(present, symbols[where(present, places, 0)], fill), present


def row_numbers(symbols: Array) -> Array:
    """Return the index of the text that each element belongs to, in a flat array of several texts.

    A ROW separator counts with the text before it, and the first one with the first text.
    """
    return ((symbols == ROW).cumsum(exclusive=1) - 1).at_least(0)


def is_row_start(symbols: Array) -> Array:
    """Mark the ROW separator that stands before each text, in a flat array of several texts."""
    return (symbols == ROW) & (symbols.indices() < symbols.size() - 1)


def is_segment_start(symbols: Array) -> Array:
    return (symbols >= 0) & (symbols.before() < 0)


def is_among(symbols: Array, values: Sequence[int]) -> Array:
    return reduce(or_, (symbols == value for value in values))


def interleave(*columns: tuple[Like, Array | None]) -> Array:
    """Merge columns of values and masks into one array, position by position.

    Each position gives the value of every column whose mask is true there. A mask of None is always true.
    """
    like = next(mask for _, mask in columns if mask is not None)
    values = (like.filled(values).column() for values, _ in columns)
    masks = ((like | ~like if mask is None else mask).column() for _, mask in columns)
    return like.scope.join(*values, axis=1).reshape(-1)[like.scope.join(*masks, axis=1).reshape(-1)]


def insert_before(symbols: Array, mask: Array, inserted: Like) -> Array:
    """Insert a value before each element of an array that the mask marks."""
    return interleave((inserted, mask), (symbols, None))


def spread(lengths: Array) -> tuple[Array, Array]:
    """Repeat each index i `lengths[i]` times. Return the indices, and each one's repeat number from 0."""
    ends = lengths.cumsum()
    owners = (ends[-1:] + 1).count_to().filled(0).scatter(ends, ends.filled(1), "add").cumsum()[:-1]
    return owners, owners.indices() - (ends - lengths)[owners]


def rewrite(symbols: Array, strings: Sequence[Sequence[int]], chosen: Array, kept: Array) -> Array:
    """Edit an array of characters and tokens: drop those not `kept`, and insert strings after any of them.

    `chosen` gives each position's index into `strings`, or MISSING to insert nothing.
    """
    sizes = np.array([*map(len, strings), 0])
    pool = np.array([*(symbol for string in strings for symbol in string), 0])
    own = kept.astype(np.int64)
    owners, repeats = spread(look_up(sizes, chosen) + own)
    offsets = repeats - own[owners]
    spelled = look_up(pool, look_up(np.cumsum(sizes) - sizes, chosen)[owners] + offsets)
    return where(offsets < 0, symbols[owners], spelled)


def insert_after(symbols: Array, mask: Array, inserted: Sequence[int]) -> Array:
    """Insert a sequence of values after each element of an array that the mask marks."""
    if not inserted:
        return symbols
    chosen = where(mask, 0, MISSING)
    everywhere = mask | ~mask
    return rewrite(symbols, [inserted], chosen, everywhere)


def leading(symbols: Array, mask: Array) -> Array:
    """Keep only the runs of a mask that start a text segment, such as its leading whitespace."""
    return mask & (symbols[(~mask).last_true()] < 0)


def trailing(symbols: Array, mask: Array) -> Array:
    """Keep only the runs of a mask that end a text segment, such as its trailing whitespace."""
    return mask & (symbols[(~mask).next_true()] < 0)


def leftmost(lengths: Array) -> tuple[Array, Array]:
    """Choose among overlapping matches as a scan from the left does, given each position's match length.

    Return a mask of the chosen matches' starts, and a mask of all that they cover.
    """
    positions, last = lengths.indices(), lengths.size() - 1
    next_match = ((lengths > 0) | (positions == last)).next_true()
    starts = follow(next_match[positions + lengths], next_match[:1]) & (lengths > 0)
    return starts, (positions + lengths)[(starts | (positions == 0)).last_true()] > positions


def starts_with(symbols: Array, text: str) -> Array:
    """Mark each position in an array of code points at which the string `text` begins."""
    shifted = [symbols]
    for _ in text[1:]:
        shifted.append(shifted[-1].after())
    return reduce(and_, (ahead == ord(character) for ahead, character in zip(shifted, text, strict=True)))


def find(symbols: Array, text: str) -> tuple[Array, Array]:
    """Find a string's non-overlapping matches in an array of code points, as `str.replace` does.

    Return a mask of the matches' starts, and a mask of all that they cover.
    """
    starts = covered = starts_with(symbols, text)
    if any(text.endswith(text[:size]) for size in range(1, len(text))):
        return leftmost(where(starts, len(text), 0))
    for _ in text[1:]:
        covered = covered | covered.before()
    return starts, covered


def find_runs(mask: Array, shortest: int) -> tuple[Array, Array]:
    """Find a mask's runs of at least `shortest` true values. Return masks of their starts and extents."""
    covered = mask & ((~mask).next_true() - (~mask).last_true() > shortest)
    return covered & ~covered.before(), covered


def replace(symbols: Array, old: str, new: str) -> Array:
    """Replace each occurrence of one text by another, as `str.replace` does."""
    starts, covered = find(symbols, old)
    return interleave(*((ord(character), starts) for character in new), (symbols, ~covered))

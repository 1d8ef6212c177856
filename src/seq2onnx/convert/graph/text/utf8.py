"""Converts between UTF-8 bytes and code points in a graph. Negative values pass through unchanged."""

from __future__ import annotations

from typing import Literal

import numpy as np

from seq2onnx.convert.graph.text.arrays import Array, where
from seq2onnx.convert.graph.text.symbols import interleave
from seq2onnx.convert.graph.text.tables import look_up

# What becomes of bytes that are not UTF-8. "replace" and "ignore" are Python's.
Errors = Literal["fail", "replace", "ignore", "replace each byte", "replace the segment"]

_REPLACEMENT = 0xFFFD


def decode(symbols: Array, errors: Errors) -> Array:
    """Turn UTF-8 bytes into code points. `errors` says what becomes of invalid bytes."""
    points, is_first, is_broken = _read(symbols)
    if errors == "fail":
        return points[is_first].checked(~is_broken.any(), "text is not valid UTF-8")
    if errors == "ignore":
        return points[is_first & ~is_broken]
    if errors == "replace the segment":
        broken_so_far, is_barrier = is_broken.cumsum(), symbols < 0
        is_broken = broken_so_far[is_barrier.next_true()] > broken_so_far[is_barrier.last_true()]
    return where(is_broken, _REPLACEMENT, points)[is_first if errors == "replace" else is_first | is_broken]


def _read(symbols: Array) -> tuple[Array, Array, Array]:
    """Parse UTF-8, and return the code points and two masks.

    The first marks the bytes that start a sequence, valid or not. The second marks all invalid sequences.
    """
    byte = np.arange(256)
    sizes = np.select([byte < 0x80, byte < 0xC2, byte < 0xE0, byte < 0xF0, byte < 0xF5], [1, 0, 2, 3, 4])
    # These limits on the second byte rule out overlong forms, surrogates and numbers past the last plane.
    lowest = np.select([byte == 0xE0, byte == 0xF0], [0xA0, 0x90], 0x80)
    highest = np.select([byte == 0xED, byte == 0xF4], [0x9F, 0x8F], 0xBF)
    lead = symbols.at_least(0)
    needed, ahead = look_up(sizes, lead), symbols.after()
    points = where(needed > 1, lead % look_up(0x80 >> sizes, lead), symbols)
    continues = (ahead >= look_up(lowest, lead)) & (ahead <= look_up(highest, lead))
    found, is_tail = symbols.filled(1), needed < 0
    for count in (1, 2, 3):
        reached = continues = continues & (needed > count)
        points = where(continues, points * 64 + ahead - 0x80, points)
        found = found + continues.astype(np.int64)
        for _ in range(count):
            reached = reached.before()
        is_tail, ahead = is_tail | reached, ahead.after()
        continues = continues & (ahead >= 0x80) & (ahead <= 0xBF)
    return points, ~is_tail, (found != needed)[(~is_tail).last_true()]


def encoded_sizes(symbols: Array) -> Array:
    """Return the number of bytes that each code point takes in UTF-8."""
    more = [(symbols >= limit).astype(np.int64) for limit in (0x80, 0x800, 0x10000)]
    return more[0] + more[1] + more[2] + 1


def encode(symbols: Array) -> Array:
    """Turn code points into UTF-8 bytes."""
    sizes = encoded_sizes(symbols)
    first = symbols // look_up([0, 1, 64, 64**2, 64**3], sizes) + look_up([0, 0, 0xC0, 0xE0, 0xF0], sizes)
    rest = [(symbols // 64**power % 64 + 0x80, sizes > power + 1) for power in (2, 1, 0)]
    return interleave((first, None), *rest)

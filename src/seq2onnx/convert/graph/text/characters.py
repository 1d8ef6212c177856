"""Classifies Unicode characters in a graph, as the `tokenizers` library does."""

from __future__ import annotations

from functools import cache

import numpy as np
import regex
import tokenizers
from numpy.typing import NDArray

from seq2onnx.convert.graph.text.arrays import Array
from seq2onnx.convert.graph.text.symbols import is_among
from seq2onnx.convert.graph.text.tables import CODE_POINTS, classify

WHITESPACE = r"\p{White_Space}"
PYTHON_WHITESPACE = r"[\p{White_Space}\x1c-\x1f]"  # what `str.strip` removes
WORD = r"[\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}]"


def is_in(symbols: Array, pattern: str) -> Array:
    """Mark the characters that match a regular expression for one character."""
    return classify(members(pattern), symbols)


def class_numbers(*patterns: str) -> NDArray[np.int64]:
    """Return for each code point the number, from 1, of the first pattern that it matches, or else 0."""
    return np.select([members(pattern) for pattern in patterns], range(1, len(patterns) + 1))


@cache
def members(pattern: str) -> NDArray[np.bool_]:
    """Return a table that marks the code points which match a regular expression for one character."""
    return _matching(pattern) & ~_too_new()


@cache
def _too_new() -> NDArray[np.bool_]:
    """Mark the code points that the `regex` package has in its Unicode data, but `tokenizers` lacks."""
    assigned = np.flatnonzero(_matching(r"[^\p{Cn}\p{Cs}\p{Co}]"))
    remover = tokenizers.normalizers.Replace(tokenizers.Regex(r"\P{Cn}+"), "")
    unknown = np.zeros(CODE_POINTS, bool)
    unknown[list(map(ord, remover.normalize_str("".join(map(chr, assigned.tolist())))))] = True
    return unknown


def _matching(pattern: str) -> NDArray[np.bool_]:
    found = np.zeros(CODE_POINTS, bool)
    for run in regex.finditer(f"(?:{pattern})+", _every_character()):
        found[run.start() : run.end()] = True
    return found


@cache
def _every_character() -> str:
    return np.arange(CODE_POINTS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def grapheme_starts(symbols: Array) -> Array:
    """Mark where extended grapheme clusters start, by Unicode's annex 29. Each barrier is a cluster.

    A flag's two halves are not joined: with four bytes each, they are beyond what the caller tells apart.
    """
    names = ("CR", "LF", "Control", "Extend", "ZWJ", "SpacingMark", "Prepend", "L", "V", "T", "LV", "LVT")
    classes = classify(class_numbers(*(rf"\p{{GCB={name}}}" for name in names)), symbols)

    def among(*chosen: str) -> Array:
        return is_among(classes, [names.index(name) + 1 for name in chosen])

    def continues(base: Array, between: Array) -> Array:
        """Mark each character that follows a `base` character and any number of `between` ones."""
        return base[(~between).last_true()].before()

    is_alone = among("CR", "LF", "Control") | (symbols < 0)
    is_picture = is_in(symbols, r"\p{Extended_Pictographic}")
    is_consonant, is_linker = is_in(symbols, r"\p{InCB=Consonant}"), is_in(symbols, r"\p{InCB=Linker}")
    is_conjunct_part = is_linker | is_in(symbols, r"\p{InCB=Extend}")
    is_linked = is_linker[(is_linker | ~is_conjunct_part).last_true()].before()
    joins = (
        among("Extend", "ZWJ", "SpacingMark")
        | among("Prepend").before()
        | (among("L").before() & among("L", "V", "LV", "LVT"))
        | (among("LV", "V").before() & among("V", "T"))
        | (among("LVT", "T").before() & among("T"))
        | (is_picture & (among("ZWJ") & continues(is_picture, among("Extend"))).before())
        | (is_consonant & is_linked & continues(is_consonant, is_conjunct_part))
    )
    return ~((joins & ~is_alone & ~is_alone.before()) | (among("CR").before() & among("LF")))

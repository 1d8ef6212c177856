"""Hides protected spans from the model behind stand-ins that it can spell and tends to copy."""

from __future__ import annotations

import itertools
import string
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import regex

from seq2onnx.errors import InputError
from seq2onnx.runtime.steering.glossary import UNSPACED

# Repeats are possessive, so that a failed match never reads its characters again.
_TAG = r"</?[A-Za-z][\w:.-]*+(?:\s[^<>]*+|/)?>|</?\d++/?>"
_PRINTF = r"(?<![\d%])%(?:\(\w++\)|\d++\$)?[-+#0]*+\d*+(?:\.\d++)?(?:ll?)?[sdiufFgGeExXocr@]"
_BRACES = r"\{\{[^{}\n]*+\}\}|[$%#]?\{[^{}\n]*+\}"
_ENTITY = r"&(?:[A-Za-z][A-Za-z0-9]{1,30}|#\d{1,7}|#[xX][0-9A-Fa-f]{1,6});"
# Text in these scripts may follow a URL with no space. Their letters are the URL's own only where they make
# up a whole part of its path or query.
_ATTACHED = rf"{UNSPACED}\uac00-\ud7a3"
_WIDE_MARKS = r"\u3000-\u3004\uff00-\uff65"
_URL_LETTER = rf"[^\s<>\"“”«»(){_WIDE_MARKS}{_ATTACHED}]"
_URL_WORD = rf"(?<=[/=#_+])[{_ATTACHED}]++(?![{_WIDE_MARKS}])"
_URL_PUNCTUATION = r"[.,;:!?'’\]]"
_URL_PART = rf"{_URL_PUNCTUATION}*+(?:{_URL_LETTER}|{_URL_WORD}|\((?:{_URL_LETTER}|[{_ATTACHED}])*+\))"
_URL = rf"(?<![A-Za-z0-9])(?i:(?:https?|ftp)://|www\.|mailto:)(?:{_URL_PART})++"
_BUILT_IN = regex.compile("|".join((_TAG, _URL, _BRACES, _PRINTF, _ENTITY)))
_ONLY_TAGS = regex.compile(rf"(?:(?:{_TAG})\s*+)++")
# Tags must nest, and these placeholders are filled in the order that they stand in.
_ORDERED = regex.compile(rf"{_TAG}|\{{(?:[:!][^{{}}]*+)?\}}|%(?!\(|\d++\$|\{{)")
_ATTACHES = regex.compile(f"[{_ATTACHED}]")
_BEFORE_A_DIGIT = regex.compile(r"(?<![a-z])([a-z]++) ?\d")
_LETTERS = "".join(dict.fromkeys("XZQYKJ" + string.ascii_uppercase))
_SECONDS_FOR_A_PATTERN = 10

_compiled = lru_cache(256)(regex.compile)


class Span(NamedTuple):
    """A part of the input that must come out unchanged."""

    text: str
    is_ordered: bool
    # The letter or digit that touched it on each side, if any. A space parts that from the stand-in.
    left: str
    right: str


class Masked:
    """An input with its spans replaced. The model reads `text`, and `restore` puts the spans in its output.

    No stand-in resembles anything in the input, or in `reserved`, which is other text that the output holds.
    """

    def __init__(self, original: str, patterns: Sequence[bool | str], reserved: str = "") -> None:
        places = _find_spans(original, patterns)
        start, stop = 0, len(original)
        # Tags around the whole text say nothing to the model.
        if places and not original[: places[0][0]].strip() and _ONLY_TAGS.fullmatch(original, *places[0]):
            start = stop - len(original[places.pop(0)[1] :].lstrip())
        if places and not original[places[-1][1] :].strip() and _ONLY_TAGS.fullmatch(original, *places[-1]):
            stop = max(start, len(original[: places.pop()[0]].rstrip()))
        self._opening, self._closing = original[:start], original[stop:]

        # All are as long, so that none begins another.
        stem, width = _unused_stem(f"{original}\n{reserved}"), len(str(len(places)))
        self._stand_in = _compiled(rf"( ?)({stem}[0-9]{{{width}}})")
        self.spans: dict[str, Span] = {}
        parts, unprotected = [], []
        for number, (begin, end) in enumerate(places, 1):
            text, name = original[begin:end], f"{stem}{number:0{width}}"
            left = _if_in_a_word(original[max(start, begin - 1) : begin])
            right = _if_in_a_word(original[end : end + 1])
            self.spans[name] = Span(text, bool(_ORDERED.search(text)), left, right)
            parts += [original[start:begin], left and " ", name, right and " "]
            unprotected.append(original[start:begin])
            start = end
        self.text = "".join([*parts, original[start:stop]])
        has_words = any(map(str.isalpha, "".join([*unprotected, original[start:stop]])))
        # With no word left, a model could only make something up.
        self.is_all_protected = self.text != original and not has_words

    def stand_ins(self, sentence: str) -> list[str]:
        """List the stand-ins in a part of `text`, in order."""
        return [name for _, name in self._stand_in.findall(sentence) if name in self.spans]

    def without_stand_ins(self, sentence: str) -> str:
        """Return a part of `text` with a mark that is no word in place of each stand-in."""
        return str(self._stand_in.sub(" \ufffc", sentence))

    def restore(self, output: str) -> str:
        """Put each span in place of its stand-in. A stand-in that the model wrote again is dropped."""
        first, *pieces = self._stand_in.split(output)
        parts, placed = [first], set()
        for space, name, following in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
            if name not in self.spans:  # the model's own words
                parts += [space, name]
            elif name not in placed:
                placed.add(name)
                span = self.spans[name]
                parts += ["" if _touches(span.left, parts[-1][-1:]) else space, span.text]
                if following[:1] == " " and _touches(span.right, following[1:2]):
                    following = following[1:]
            parts.append(following)
        return "".join([self._opening, *parts, self._closing])


def _if_in_a_word(character: str) -> str:
    return character if character.isalnum() or _ATTACHES.match(character) else ""


def _touches(in_source: str, in_output: str) -> bool:
    """Tell whether a protected span should join the next or previous output character without a space.

    It does if it had no space in the source, unless that was in a script without spaces, such as Chinese, and
    the output's script has them.
    """
    return bool(in_source) and (not _ATTACHES.match(in_source) or bool(_ATTACHES.match(in_output)))


def _find_spans(text: str, patterns: Sequence[bool | str]) -> list[tuple[int, int]]:
    """List what the patterns match, in order. Spans that overlap or touch become one."""
    merged: list[tuple[int, int]] = []
    for begin, end in sorted(span for pattern in patterns for span in _matches(pattern, text)):
        if merged and begin <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((begin, end))
    return merged


def _matches(pattern: bool | str, text: str) -> Iterator[tuple[int, int]]:
    # A caller's own pattern may backtrack without end, so it gets a time limit, and lets other threads run.
    if isinstance(pattern, str):
        found = _compiled(pattern).finditer(text, concurrent=True, timeout=_SECONDS_FOR_A_PATTERN)
    else:
        found = _BUILT_IN.finditer(text)
    try:
        yield from (match.span() for match in found if match.group())
    except TimeoutError:
        raise InputError(
            f"The pattern {pattern!r} took over {_SECONDS_FOR_A_PATTERN} seconds on the input. Write one "
            "without nested or overlapping repeats."
        ) from None


def _unused_stem(text: str) -> str:
    """Choose the shortest run of capitals for numbered placeholders that cannot clash with the text.

    No digit follows it in the text, however a tokenizer normalizes that.
    """
    # One character at a time, because normalizing a run of combining marks takes quadratic time.
    normalized = "".join(unicodedata.normalize("NFKC", character) for character in text)
    words = _BEFORE_A_DIGIT.findall(normalized.casefold())
    for size in itertools.count(1):
        taken = {word[-size:].upper() for word in words}
        for letters in itertools.product(_LETTERS, repeat=size):
            if (stem := "".join(letters)) not in taken:
                return stem
    raise AssertionError

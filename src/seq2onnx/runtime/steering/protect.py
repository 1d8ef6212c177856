"""Hiding protected spans from the model behind stand-ins that it can spell and tends to copy."""

from __future__ import annotations

import itertools
import re
import string
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_TAG = r"</?[A-Za-z][\w:.-]*(?:\s[^<>]*)?/?>|</?\d+/?>"
_PRINTF = r"(?<![\d%])%(?:\(\w+\)|\d+\$)?[-+#0]*\d*(?:\.\d+)?(?:ll?)?[sdiufFgGeExXocr@]"
_BRACES = r"\{\{[^{}\n]*\}\}|[$%#]?\{[^{}\n]*\}"
_ENTITY = r"&(?:[A-Za-z][A-Za-z0-9]{1,30}|#\d{1,7}|#[xX][0-9A-Fa-f]{1,6});"
_URL_PART = r"[^\s<>\"“”«»()\u3000-\u303f\uff00-\uff65]"
_URL = rf"(?:\b(?:https?|ftp)://|\bwww\.|\bmailto:)(?:{_URL_PART}|\({_URL_PART}*\))+(?<![.,;:!?'’\]])"
BUILT_IN = "|".join((_TAG, _URL, _BRACES, _PRINTF, _ENTITY))

_ONLY_TAGS = re.compile(rf"(?:(?:{_TAG})\s*)+")
# Tags must nest, and these placeholders are filled in the order that they stand in.
_ORDERED = re.compile(rf"{_TAG}|\{{(?:[:!][^{{}}]*)?\}}|%(?!\(|\d+\$|\{{)")
_LETTERS = "XZQYKJ" + string.ascii_uppercase


class Span(NamedTuple):
    text: str
    is_ordered: bool
    # Whether a space was put on that side to part the stand-in from a word, and so must go again.
    touches_left: bool
    touches_right: bool


class Masked:
    """`text` is for the model, and `restore` turns its output into the caller's."""

    def __init__(self, original: str, patterns: Sequence[bool | str]) -> None:
        places = _find_spans(original, patterns)
        start, stop = 0, len(original)
        # Tags around the whole text say nothing to the model.
        if places and not original[: places[0][0]].strip() and _ONLY_TAGS.fullmatch(original, *places[0]):
            start = stop - len(original[places.pop(0)[1] :].lstrip())
        if places and not original[places[-1][1] :].strip() and _ONLY_TAGS.fullmatch(original, *places[-1]):
            stop = max(start, len(original[: places.pop()[0]].rstrip()))
        self._opening, self._closing = original[:start], original[stop:]
        self.spans: dict[str, Span] = {}
        parts, rest = [], []
        for (begin, end), name in zip(places, _stand_ins(original, len(places)), strict=False):
            text = original[begin:end]
            touches = begin > start and original[begin - 1].isalnum(), original[end : end + 1].isalnum()
            self.spans[name] = Span(text, bool(_ORDERED.search(text)), *touches)
            parts += [original[start:begin], " " * touches[0], name, " " * touches[1]]
            rest.append(original[start:begin])
            start = end
        self.text = "".join([*parts, original[start:stop]])
        # With no word left, a model could only make something up.
        self.is_all_protected = self.text != original and not any(
            map(str.isalpha, "".join([*rest, original[start:stop]]))
        )
        self._names = re.compile(f"( ?)({'|'.join(self.spans) or '(?!)'})")

    def stand_ins(self, sentence: str) -> list[str]:
        return [name for _, name in self._names.findall(sentence)]

    def restore(self, output: str) -> str:
        """A stand-in that the model spelt a second time, in other tokens, is dropped."""
        first, *pieces = self._names.split(output)
        parts, left = [self._opening, first], dict(self.spans)
        for space, name, following in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
            if span := left.pop(name, None):
                parts += ["" if span.touches_left else space, span.text]
                following = following.removeprefix(" ") if span.touches_right else following
            parts.append(following)
        return "".join([*parts, self._closing])


def _find_spans(text: str, patterns: Sequence[bool | str]) -> list[tuple[int, int]]:
    """Spans that overlap or touch become one."""
    expressions = [pattern if isinstance(pattern, str) else BUILT_IN for pattern in patterns]
    found = sorted(match.span() for each in expressions for match in re.finditer(each, text) if match.group())
    merged: list[tuple[int, int]] = []
    for begin, end in found:
        if merged and begin <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((begin, end))
    return merged


def _stand_ins(text: str, count: int) -> Iterator[str]:
    """Such as X1, with letters that no digit follows in the text. All are as long, so none begins another."""
    taken = set(re.findall(r"(?=([A-Z]\d))", text))
    letters = [letter for letter in _LETTERS if not any(letter + digit in taken for digit in string.digits)]
    stems = itertools.chain(
        letters, (stem for size in itertools.count(2) if (stem := "X" * size) not in text)
    )
    stem, width = next(stems), len(str(count))
    return (f"{stem}{number:0{width}}" for number in range(1, count + 1))

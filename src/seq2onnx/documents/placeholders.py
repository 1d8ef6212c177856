"""Finds the parts of a plain text that are not language, such as URLs and placeholders."""

from __future__ import annotations

import itertools
import string
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache

import regex

from seq2onnx.errors import InputError

# Thai, Lao, Myanmar, Khmer, kana and Han put no spaces between words.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
)

# Repeats are possessive, so that a failed match never reads its characters again.
TAG = r"</?[A-Za-z][\w:.-]*+(?:\s[^<>]*+|/)?>|</?\d++/?>"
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
ICU_CHOICE = r"\{\s*+([^\s{},]++)\s*+,\s*+(plural|selectordinal|select)\s*+,"
_WHOLE_CHOICE = ICU_CHOICE + r"(?:[^{}]++|\{" * 6 + r"[^{}]*+" + r"\})*+" * 6 + r"\}"  # six levels of braces
_BUILT_IN = regex.compile("|".join((TAG, _URL, _WHOLE_CHOICE, _BRACES, _PRINTF, _ENTITY)))
_EMAIL = r"(?<![\w.+-])[A-Za-z0-9._+-]++@[A-Za-z0-9-]++(?:\.[A-Za-z0-9-]++)++"
_PATH = r"(?<![^\s(])(?:\.\.?|~)(?:/\.?[\w-]++(?:\.\w++)*+)++/?"
# Liquid's and Jinja's tags, and the references to another message in i18next and Vue I18n.
_TEMPLATE = r"\{%[^{}]*+\}|\$t\([^()\n]*+\)|(?<!\S)@(?:\.\w++)?:[\w-]++(?:\.[\w-]++)*+"
ADDRESS = regex.compile(f"{_URL}|{_EMAIL}")
# What every format keeps as it is. Tags and entities are the format's own business.
VERBATIM = regex.compile("|".join((_URL, _EMAIL, _PATH, _BRACES, _PRINTF, _TEMPLATE)))
# Tags must nest, and these placeholders are filled in the order that they stand in.
ORDERED = regex.compile(rf"{TAG}|\{{(?:[:!][^{{}}]*+)?\}}|%(?!\(|\d++\$|\{{)")
ATTACHES = regex.compile(f"[{_ATTACHED}]")
_BEFORE_A_DIGIT = regex.compile(r"(?<![a-z])([a-z]++) ?\d")
_LETTERS = "".join(dict.fromkeys("XZQYKJ" + string.ascii_uppercase))
_SECONDS_FOR_A_PATTERN = 10

_compiled = lru_cache(256)(regex.compile)


def find_spans(text: str, patterns: Sequence[bool | str | regex.Pattern[str]]) -> list[tuple[int, int]]:
    """List what the patterns match, in order. Spans that overlap or touch become one."""
    merged: list[tuple[int, int]] = []
    for begin, end in sorted(span for pattern in patterns for span in _matches(pattern, text)):
        if merged and begin <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((begin, end))
    return merged


def _matches(pattern: bool | str | regex.Pattern[str], text: str) -> Iterator[tuple[int, int]]:
    # A caller's own pattern may backtrack without end, so it gets a time limit, and lets other threads run.
    if isinstance(pattern, str):
        found = _compiled(pattern).finditer(text, concurrent=True, timeout=_SECONDS_FOR_A_PATTERN)
    else:
        found = (_BUILT_IN if isinstance(pattern, bool) else pattern).finditer(text)
    try:
        yield from (match.span() for match in found if match.group())
    except TimeoutError:
        raise InputError(
            f"The pattern {pattern!r} took over {_SECONDS_FOR_A_PATTERN} seconds on the input. Write one "
            "without nested or overlapping repeats."
        ) from None


def unused_stem(text: str) -> str:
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

"""Defines the types of value that generation options take, and validates each."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from seq2onnx.caching import cached_property

_LARGEST = 2**63 - 1


@dataclass(frozen=True)
class Kind:
    """A type of option value, with the words that describe it and the function that validates it.

    `convert` returns a value's canonical, hashable form, or raises ValueError.
    """

    name: str  # cli/flags.py says how each is typed
    expected: str
    convert: Callable[[Any], Any]


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _whole(value: Any, low: int = 0, high: int = _LARGEST) -> int:
    _require(isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high)
    return int(value)


def integer(low: int, high: int = _LARGEST) -> Kind:
    """Make an option type that accepts the integers from `low` to `high`."""
    bounds = f"of at least {low}" if high == _LARGEST else f"from {low} to {high}"
    return Kind("integer", f"an integer {bounds}", lambda value: _whole(value, low, high))


def number(low: float, high: float) -> Kind:
    """Make an option type that accepts the real numbers from `low` to `high`."""

    def convert(value: Any) -> float:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        _require(is_number and low <= value <= high)
        return float(value)

    return Kind("number", f"a number from {low:g} to {high:g}", convert)


def _flag(value: Any) -> bool:
    _require(isinstance(value, bool))
    return bool(value)


def _text(value: Any) -> str:
    _require(isinstance(value, str))
    value.encode()  # a lone surrogate raises UnicodeEncodeError, which is a ValueError
    return str(value)


def _tokens(value: Any) -> tuple[int, ...]:
    return tuple(map(_whole, value)) if isinstance(value, list | tuple) else (_whole(value),)


def _phrases(value: Any) -> tuple[tuple[int, ...], ...]:
    _require(all(map(_list, _list(value))))
    return tuple(map(_tokens, value))


class _Checked(tuple[Any, ...]):
    """A tuple of option values that has been validated. It may be long, so it is hashed only once, too."""

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return _Checked, (tuple(self),)  # another process has other hashes

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()


def _list(value: Any) -> list[Any]:
    _require(isinstance(value, list | tuple))
    return list(value)


def _pairs(value: Any) -> list[list[Any]]:
    pairs = list(map(_list, value.items() if isinstance(value, Mapping) else _list(value)))
    _require(all(len(pair) == 2 for pair in pairs))
    return pairs


def _filled(value: Any) -> str:
    _require(bool(_text(value).strip()))
    return str(value)


def _strings(value: Any) -> tuple[str, ...]:
    strings = tuple(map(_text, [value] if isinstance(value, str) else _list(value)))
    _require(all(strings))
    return strings


def _choices(value: Any) -> tuple[str, ...]:
    if isinstance(value, _Checked) and isinstance(value[0], str):
        return value
    if isinstance(value, Set):  # which has no order of its own
        value = sorted(map(_text, value))
    listed = value.tolist() if hasattr(value, "tolist") else value  # from NumPy or pandas
    _require(bool(_list(listed)))
    return _Checked(dict.fromkeys(map(_filled, listed)))


def _glossary(value: Any) -> tuple[tuple[str, str], ...]:
    if isinstance(value, _Checked) and isinstance(value[0], tuple):
        return value
    pairs = [(_filled(source).strip(), _filled(target).strip()) for source, target in _pairs(value)]
    return _Checked(pairs) if pairs else ()


def _patterns(value: Any) -> bool | tuple[bool | str, ...]:
    if isinstance(value, bool):
        return value
    items = [value] if isinstance(value, str | re.Pattern) else _list(value)
    return tuple(item if item is True else _pattern(item) for item in items) or False


def _pattern(value: Any) -> str:
    if isinstance(value, re.Pattern):
        letters = "".join(letter for letter in "aimsx" if value.flags & getattr(re, letter.upper()))
        value = f"(?{letters}){_text(value.pattern)}" if letters else value.pattern
    try:
        _require(re.compile(_text(value)).match("") is None)
    except (re.error, RecursionError, OverflowError):
        raise ValueError from None
    return str(value)


def _alternatives(value: Any) -> tuple[tuple[tuple[int, ...], ...], ...]:
    _require(all(map(_list, _list(value))))
    return tuple(_phrases(word if isinstance(word[0], list | tuple) else [word]) for word in value)


def _biases(value: Any) -> tuple[tuple[tuple[int, ...], float], ...]:
    bias = number(-math.inf, 1e30).convert
    return tuple({_phrases([ids])[0]: bias(amount) for ids, amount in _pairs(value)}.items())


def _decay(value: Any) -> tuple[int, float]:
    [[start, factor]] = _pairs([value])
    return _whole(start), number(0, 1000).convert(factor)


FORMATS = ("text", "html", "markdown", "xml", "icu")


def _format(value: Any) -> str:
    _require(value in FORMATS)
    return str(value)


FORMAT = Kind("format", "text, html, markdown, xml or icu", _format)
FLAG = Kind("flag", "true or false", _flag)
TEXT = Kind("text", "a string of valid Unicode", _text)
TOKEN = Kind("integer", "a token id", _whole)
TOKENS = Kind("tokens", "a token id or a list of token ids", _tokens)
PHRASES = Kind("phrases", "a list of non-empty lists of token ids, such as [[5], [8, 9]]", _phrases)
STOPPING = Kind("stopping", 'true, false or "never"', lambda v: v if v == "never" else _flag(v))
STRINGS = Kind("strings", "a string or a list of strings, none of them empty", _strings)
CHOICES = Kind("strings", "a list of at least one string, none of them blank", _choices)
GLOSSARY = Kind("glossary", "a mapping of source terms to target terms, none of them blank", _glossary)
PATTERNS = Kind(
    "patterns", "true, or a list of regular expressions that cannot match an empty text", _patterns
)
ALTERNATIVES = Kind(
    "json", "a list of lists of token ids, or of alternatives, such as [[5, 8], [[9], [4]]]", _alternatives
)
BIASES = Kind("json", "a list of token ids with their bias, such as [[[5, 8], -2.5]]", _biases)
DECAY = Kind("json", "a start index and a factor, such as [15, 1.6]", _decay)

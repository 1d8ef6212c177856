"""The kinds of value that an option takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

_LARGEST = 2**63 - 1


@dataclass(frozen=True)
class Kind:
    """`convert` returns a value's canonical, hashable form, or raises ValueError."""

    name: str  # flag, integer, number, text, tokens, phrases or stopping
    expected: str
    convert: Callable[[Any], Any]


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _whole(value: Any, low: int = 0, high: int = _LARGEST) -> int:
    _require(isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high)
    return int(value)


def integer(low: int, high: int = _LARGEST) -> Kind:
    bounds = f"of at least {low}" if high == _LARGEST else f"from {low} to {high}"
    return Kind("integer", f"an integer {bounds}", lambda value: _whole(value, low, high))


def number(low: float, high: float) -> Kind:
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
    _require(isinstance(value, list | tuple))
    _require(all(isinstance(phrase, list | tuple) and phrase for phrase in value))
    return tuple(map(_tokens, value))


FLAG = Kind("flag", "true or false", _flag)
TEXT = Kind("text", "a string of valid Unicode", _text)
TOKEN = Kind("integer", "a token id", _whole)
TOKENS = Kind("tokens", "a token id or a list of token ids", _tokens)
PHRASES = Kind("phrases", "a list of non-empty lists of token ids, such as [[5], [8, 9]]", _phrases)
STOPPING = Kind("stopping", 'true, false or "never"', lambda v: v if v == "never" else _flag(v))

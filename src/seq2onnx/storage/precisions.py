"""Precision names as users give them."""

from __future__ import annotations

from collections.abc import Sequence

from seq2onnx.errors import OptionError
from seq2onnx.storage.manifest import PRECISIONS


def parse_precision(name: object) -> str:
    precision = name.strip().lower() if isinstance(name, str) else None
    if precision is None or precision not in PRECISIONS:
        raise OptionError(f"There is no precision {name!r}. Choose from {', '.join(PRECISIONS)}.")
    return precision


def parse_precisions(names: str | Sequence[str]) -> list[str]:
    """In the order given, without repeats."""
    listed = [names] if isinstance(names, str) or not isinstance(names, Sequence) else names
    if not listed:
        raise OptionError(f"Name at least one precision: {', '.join(PRECISIONS)}.")
    return list(dict.fromkeys(map(parse_precision, listed)))

"""Finds text inside nested values, by a path with dots such as translation.en or messages.0.content."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from seq2onnx.errors import OptionError
from seq2onnx.jobs.rows import fold, listing

# Opens one level of a format's value: a dict for a container, a string for text, and None for null.
Unwrap = Callable[[Any], object]

# The texts that a message offers are looked for among this many rows, and this many values of each.
_SAMPLE_ROWS, _SAMPLE_VALUES = 100, 1000


def first_step(names: Iterable[str], path: str) -> tuple[str, str] | None:
    """Split a dotted path into the field name that it starts with and the rest, or return None.

    A name may hold dots itself, so the longest wins. Letter case and spacing only break ties.
    """
    folded = fold(path) + "."
    fitting = [name for name in names if folded.startswith(fold(name) + ".")]
    if not fitting:
        return None
    name = max(fitting, key=lambda name: (len(fold(name)), (path + ".").startswith(name + ".")))
    return name, ".".join(path.split(".")[name.count(".") + 1 :])


def follow(row: object, path: str, unwrap: Unwrap) -> tuple[object, str]:
    """Follow a dotted path into a nested row. Return the value reached, and any unmatched end of the path."""
    value = unwrap(row)
    while isinstance(value, dict):
        step = (path, "") if path in value else first_step(value, path)
        if step is None:
            break
        value, path = unwrap(value[step[0]]), step[1]
        if not path:
            break
    return value, path


def text_at(row: object, path: str, unwrap: Unwrap) -> tuple[str, str | None]:
    """Return the text at a dotted path in a nested row, and why if there is none. A null is empty text."""
    value, rest = follow(row, path, unwrap)
    if value is None:
        return "", None
    if rest:
        return "", f"It has no field {path!r}. Add one."
    if not isinstance(value, str):
        return "", f"Its field {path!r} is not text. Make it a string."
    return value, None


def check_path(rows: Iterable[object], path: str, unwrap: Unwrap, file: Path) -> None:
    """Refuse a dotted field path at which no row has text, and name the paths that do.

    Each row need hold only the field that the path starts with.
    """
    offered: dict[str, None] = {}
    has_null = False
    for number, row in enumerate(rows):
        value, rest = follow(row, path, unwrap)
        if isinstance(value, str) and not rest:
            return
        has_null |= value is None and not rest
        if number < _SAMPLE_ROWS:
            offered.update(dict.fromkeys(_text_paths(row, unwrap)))
    is_inside = any(fold(each).startswith(fold(path) + ".") for each in offered)
    if offered and (is_inside or not has_null):
        raise OptionError(
            f"{file} has no text in {path!r}. Pass one of {listing(list(offered))} as --column."
        )


def _text_paths(row: object, unwrap: Unwrap) -> Iterator[str]:
    waiting: deque[tuple[tuple[str, ...], object]] = deque([((), row)])
    room = _SAMPLE_VALUES
    while waiting:
        names, wrapped = waiting.popleft()
        if isinstance(value := unwrap(wrapped), str):
            yield ".".join(names)
        elif isinstance(value, dict):
            waiting.extend(((*names, name), each) for name, each in islice(value.items(), room))
            room = max(0, room - len(value))

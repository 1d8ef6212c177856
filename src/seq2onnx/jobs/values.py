"""Converts typed cells, as in Parquet, workbooks and JSON, for an output in another format."""

from __future__ import annotations

import base64
import datetime
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal

from seq2onnx.jobs.json_lines import cells_of
from seq2onnx.jobs.rows import Row


def as_text(value: object) -> str:
    """Write a typed value as the text of a table's cell."""
    if value is None:
        return ""
    if isinstance(value, bool | dict | list | tuple):
        return json.dumps(as_json(value), ensure_ascii=False)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Decimal):
        return f"{value:f}"
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def as_json(value: object) -> object:
    """Convert a value for JSON. Whatever JSON has no type for becomes text."""
    if isinstance(value, dict):
        return {key: as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    is_plain = value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else as_text(value)


def texts_of(row: Row, names: Sequence[str]) -> list[str]:
    """Return a row's cells as text, one for each of the column names."""
    if row.json is None:
        return row.cells
    fields = cells_of(row.json)
    return [fields.get(name, "") for name in names]


def values_of(row: Row, names: Sequence[str]) -> Sequence[object]:
    """Return a row's cells with their types. The cells of a CSV or TSV stay text."""
    if row.json is None:
        return row.cells if row.values is None else row.values
    fields = json.loads(row.json, parse_int=_integer, parse_float=_real)
    return [fields.get(name) for name in names]


def _integer(typed: str) -> int | str:
    return int(typed) if len(typed) <= len(str(-(2**63))) else typed


def _real(typed: str) -> float | str:
    """Parse a JSON number as a float, or leave it as text if a float would lose digits."""
    with suppress(ArithmeticError):  # an exponent too large even for a Decimal
        if Decimal(repr(float(typed))) == Decimal(typed):
            return float(typed)
    return typed

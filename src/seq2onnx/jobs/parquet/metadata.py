"""Reads and updates the schemas that pandas, Spark and others keep in a Parquet file's metadata.

Each program trusts its own schema over the file's, so a new column must be listed there too.
"""

from __future__ import annotations

import ast
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from seq2onnx.errors import notify

Metadata = dict[bytes, bytes]

# What reading another program's JSON can raise. Such an entry is passed on as it is.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError)
_TEXT_LEVELS = ("unicode", "string", "bytes", "mixed", "empty")


def pandas_labels(metadata: Metadata) -> dict[str, tuple[str, ...]]:
    """Map each field to its label, if pandas saved the table with several levels of column names."""
    with suppress(*_MALFORMED):
        saved = json.loads(metadata[b"pandas"])
        if len(saved["column_indexes"]) > 1:
            fields = (column["field_name"] for column in saved["columns"])
            labelled = (name for name in fields if name not in saved["index_columns"])
            return {name: tuple(map(str, ast.literal_eval(name))) for name in labelled}
    return {}


def pandas_categoricals(metadata: Metadata) -> list[str]:
    """Name the fields that pandas saved as categories."""
    with suppress(*_MALFORMED):
        columns = json.loads(metadata[b"pandas"])["columns"]
        return [column["field_name"] for column in columns if column["pandas_type"] == "categorical"]
    return []


def add_column(metadata: Metadata, name: str) -> tuple[str, Metadata]:
    """Return the field name for a new column of strings, and the metadata with that column listed."""
    labels = pandas_labels(metadata)
    # pandas itself pads a label with empty levels, so that table[name] gives the column.
    field = str((name, *[""] * (len(next(iter(labels.values()))) - 1))) if labels else name
    updated = dict(metadata)
    for key in metadata.keys() & _ADDERS.keys():
        with suppress(*_MALFORMED):
            saved = json.loads(metadata[key])
            _ADDERS[key](saved, field)
            updated[key] = json.dumps(saved).encode()
    if not (field.isascii() and field.isidentifier()):
        # Avro forbids such a name. Without this entry, its readers use the file's own schema.
        updated = {key: value for key, value in updated.items() if _ADDERS.get(key) is not _add_to_avro}
    return field, updated


def _add_to_pandas(saved: Any, name: str) -> None:
    text = {"pandas_type": "unicode", "numpy_type": "object", "metadata": None}
    # Stored index columns come last.
    position = sum(column.get("field_name") not in saved["index_columns"] for column in saved["columns"])
    saved["columns"].insert(position, {"name": name, "field_name": name, **text})
    for level in saved.get("column_indexes", []):
        if not level["pandas_type"].startswith(_TEXT_LEVELS):
            notify(
                f"pandas will read the output's column names as text, not as {level['numpy_type']}, because "
                "the new column's name is text."
            )
            level.update(text)


def _add_to_spark(saved: Any, name: str) -> None:
    saved["fields"].append({"name": name, "type": "string", "nullable": True, "metadata": {}})


def _add_to_avro(saved: Any, name: str) -> None:
    saved["fields"].append({"name": name, "type": ["null", "string"], "default": None})


def _add_to_datasets(saved: Any, name: str) -> None:
    saved["info"]["features"][name] = {"dtype": "string", "_type": "Value"}


_ADDERS: dict[bytes, Callable[[Any, str], None]] = {
    b"pandas": _add_to_pandas,
    b"org.apache.spark.sql.parquet.row.metadata": _add_to_spark,
    b"parquet.avro.schema": _add_to_avro,
    b"avro.schema": _add_to_avro,
    b"huggingface": _add_to_datasets,
}

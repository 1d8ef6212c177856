"""Writes Parquet in bounded memory, and makes a new table from the rows of another format.

pandas, Spark and others keep schemas of their own in a file's metadata. Each trusts its own over the file's,
so a new column must be listed there too.
"""

from __future__ import annotations

import ast
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from seq2onnx.errors import notify
from seq2onnx.jobs.rows import Results, Row, Sheet, distinct
from seq2onnx.jobs.values import texts_of, values_of

BATCH_ROWS = 256

# A row group is held in memory until it is written.
_GROUP_ROWS, _GROUP_BYTES = 8192, 1 << 25

Metadata = dict[bytes, bytes]

# What reading another program's JSON can raise. Such an entry is passed on as it is.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError)
_TEXT_LEVELS = ("unicode", "string", "bytes", "mixed", "empty")


def write_parquet(sheet: Sheet, result_name: str, results: Results, file: BinaryIO) -> None:
    """Write another format's rows and their results as Parquet. A column of mixed types becomes text."""
    seen: list[dict[type, object]] = [{} for _ in sheet.names]
    for row in sheet.rows():
        for examples, value in zip(seen, values_of(row, sheet.names), strict=True):
            examples.update(dict.fromkeys(_python_types(value), value))
    kinds = [*map(_arrow_type, seen), pa.string()]
    result_key, *keys = distinct([result_name, *sheet.names])
    schema = pa.schema(zip([*keys, result_key], kinds, strict=True))

    def cells(row: Row) -> list[object]:
        pairs = zip(values_of(row, sheet.names), texts_of(row, sheet.names), kinds, strict=False)
        typed = (text if kind == pa.string() and value is not None else value for value, text, kind in pairs)
        return list(map(_storable, [*typed, next(results)]))

    def batches() -> Iterator[Any]:
        rows = map(cells, sheet.rows())
        while part := list(islice(rows, BATCH_ROWS)):
            yield pa.record_batch(list(zip(*part, strict=True)), schema=schema)

    with pq.ParquetWriter(file, schema) as writer:
        write_groups(writer, batches())


def write_groups(writer: Any, batches: Iterable[Any]) -> None:
    """Write Arrow record batches to a Parquet file, gathered into row groups of bounded size."""
    group, rows, size = [], 0, 0
    for batch in batches:
        group.append(batch)
        rows, size = rows + len(batch), size + batch.get_total_buffer_size()
        if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
            writer.write_table(pa.Table.from_batches(group))
            group, rows, size = [], 0, 0
    if group:
        writer.write_table(pa.Table.from_batches(group))


def _python_types(value: object) -> list[type]:
    """List the Python types a column needs to hold a value. `object` marks an int that floats round."""
    if type(value) is int and abs(value) > 2**53:
        return [int, object] if -(2**63) <= value < 2**63 else [str]
    return [] if value is None else [type(value)]


def _arrow_type(examples: dict[type, object]) -> Any:
    """Choose a column's Arrow type, given one example value for each Python type that it must hold."""
    types = set(examples)
    is_uniform = len(types) == 1 or types in ({int, object}, {int, float})
    if is_uniform and types.isdisjoint((str, list, dict)):
        return pa.infer_type(list(examples.values()))
    return pa.string()


def _storable(value: object) -> object:
    # JSON can spell a lone surrogate.
    return value.encode(errors="backslashreplace") if isinstance(value, str) else value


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

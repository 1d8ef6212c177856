"""Writes Parquet in bounded memory, and makes a new table from the rows of another format."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from seq2onnx.jobs.rows import Results, Row, Sheet, distinct
from seq2onnx.jobs.values import texts_of, values_of

BATCH_ROWS = 256

# A row group is held in memory until it is written.
_GROUP_ROWS, _GROUP_BYTES = 8192, 1 << 25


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

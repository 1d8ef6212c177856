"""Parquet files, read and written a batch at a time. They need the `tables` extra."""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from seq2onnx.errors import InputError
from seq2onnx.jobs.rows import Results, Row, Sheet, distinct, find_column
from seq2onnx.jobs.values import as_text, texts_of, values_of

_BATCH_ROWS, _BATCH_BYTES = 256, 1 << 22
# A row group is held in memory until it is written.
_GROUP_ROWS, _GROUP_BYTES = 8192, 1 << 25
_READ_BUFFER = 1 << 16
_CODECS = {"UNCOMPRESSED": "none", "GZIP": "gzip", "BROTLI": "brotli", "ZSTD": "zstd", "LZ4": "lz4"}
_TYPES = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    datetime.datetime: pa.timestamp("us"),
    datetime.date: pa.date32(),
    datetime.time: pa.time64("us"),
    datetime.timedelta: pa.duration("us"),
}
_NANOSECOND_RANGE = 2**63 // 1000  # in microseconds


def read_parquet(path: Path, column: str | None, with_cells: bool) -> Sheet:
    """Reads every page once, so that damage is found before any work. `with_cells` converts other columns."""
    table = _Table(path)
    names = table.schema.names
    index = find_column(names, column, path)
    if not _is_text(kind := table.schema.types[index]):
        raise InputError(
            f"The column {names[index]!r} of {path} holds {kind}, not text. Pick another with --column, or "
            "convert it to strings."
        )
    count = sum(map(len, table.batches()))

    def rows() -> Iterator[Row]:
        done = 0
        for batch in table.batches():
            columns = list(map(_python_values, batch.columns if with_cells else []))
            for position, data in enumerate(_as_bytes(batch.column(index))):
                values = [each[position] for each in columns]
                yield Row(done + position + 1, list(map(as_text, values)), *_decode(data), values=values)
            done += len(batch)

    return Sheet(names, names[index], rows, last_row=count, copy_with=table.copy_with)


def write_parquet(sheet: Sheet, result_name: str, results: Results, file: BinaryIO) -> None:
    """A new table from another format. A column whose values are of several types becomes text."""
    seen: list[set[type]] = [set() for _ in sheet.names]
    for row in sheet.rows():
        for types, value in zip(seen, values_of(row, sheet.names), strict=True):
            types.update(_python_types(value))
    kinds = [*map(_arrow_type, seen), pa.string()]
    result_key, *keys = distinct([result_name, *sheet.names])
    schema = pa.schema(zip([*keys, result_key], kinds, strict=True))

    def cells(row: Row) -> list[object]:
        pairs = zip(values_of(row, sheet.names), texts_of(row, sheet.names), kinds, strict=False)
        typed = (text if kind == pa.string() and value is not None else value for value, text, kind in pairs)
        return list(map(_storable, [*typed, next(results)]))

    def batches() -> Iterator[Any]:
        rows = map(cells, sheet.rows())
        while part := list(islice(rows, _BATCH_ROWS)):
            yield pa.record_batch(list(zip(*part, strict=True)), schema=schema)

    _write(file, schema, batches())


class _Table:
    def __init__(self, path: Path) -> None:
        self._path, self._int96_unit = path, "us"
        with self._open() as file:
            self._metadata = file.metadata
            self._has_int96 = any(column.physical_type == "INT96" for column in file.schema)
        # Spark's old timestamps hold nanoseconds and any year, and Arrow's hold only one of the two.
        if not (self._has_int96 and any(map(_has_distant_times, self.batches()))):
            self._int96_unit = "ns"
        with self._open() as file:
            self.schema = file.schema_arrow

    def batches(self) -> Iterator[Any]:
        with self._open() as file:
            for index in range(file.num_row_groups):
                group = self._metadata.row_group(index)
                rows = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
                yield from file.iter_batches(max(1, min(rows, _BATCH_ROWS)), [index], use_threads=False)

    def copy_with(self, result_name: str, results: Results, file: BinaryIO) -> None:
        schema = self.schema.append(pa.field(result_name, pa.string()))
        batches = (
            pa.record_batch(
                [*batch.columns, pa.array(islice(results, len(batch)), pa.string())], schema=schema
            )
            for batch in self.batches()
        )
        codec = self._metadata.num_row_groups and self._metadata.row_group(0).column(0).compression
        compression = _CODECS.get(codec, "snappy")
        _write(
            file, schema, batches, compression=compression, use_deprecated_int96_timestamps=self._has_int96
        )

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with self._path.open("rb") as file:
                yield pq.ParquetFile(
                    file,
                    # Otherwise a whole row group is read at once, and that may be the whole file.
                    pre_buffer=False,
                    buffer_size=_READ_BUFFER,
                    coerce_int96_timestamp_unit=self._int96_unit,
                    page_checksum_verification=True,
                )
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, UnicodeError) as error:
            cause = " ".join(str(error).split())[:200]
            if "crypt" in cause.lower():
                raise InputError(f"{self._path} is encrypted. Save a copy without encryption.") from error
            raise InputError(
                f"{self._path} is damaged, or is not Parquet ({cause}). Copy or save it again."
            ) from error


def _write(file: BinaryIO, schema: Any, batches: Iterable[Any], **options: object) -> None:
    with pq.ParquetWriter(file, schema, **options) as writer:
        group, rows, size = [], 0, 0
        for batch in batches:
            group.append(batch)
            rows, size = rows + len(batch), size + batch.get_total_buffer_size()
            if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, rows, size = [], 0, 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _is_text(kind: Any) -> bool:
    if pa.types.is_dictionary(kind):
        return _is_text(kind.value_type)
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null())


def _as_bytes(column: Any) -> list[bytes | None]:
    """Parquet's writers do not all check that a string is UTF-8."""
    plain = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    return list(plain.cast(pa.large_binary()).to_pylist())


def _decode(data: bytes | None) -> tuple[str, str | None]:
    try:
        return (data or b"").decode(), None
    except UnicodeDecodeError:
        return "", "It holds bytes that are not UTF-8 text. Mend them."


def _python_values(column: Any) -> list[object]:
    if _is_text(column.type):
        return [None if data is None else data.decode(errors="replace") for data in _as_bytes(column)]
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):  # Python's times lack nanoseconds, and years after 9999
        try:
            return list(column.cast(pa.string()).to_pylist())
        except pa.ArrowException as error:
            raise InputError(
                f"A column of type {column.type} holds values that only Parquet can keep. "
                "Give --output a name that ends in .parquet."
            ) from error


def _has_distant_times(batch: Any) -> bool:
    times = (column.cast(pa.int64()) for column in batch.columns if column.type == pa.timestamp("us"))
    return any(abs(time or 0) > _NANOSECOND_RANGE for column in times for time in column.to_pylist())


def _python_types(value: object) -> list[type]:
    """`object` marks an integer that a float would round."""
    if type(value) is int and abs(value) > 2**53:
        return [int, object] if -(2**63) <= value < 2**63 else [str]
    return [] if value is None else [type(value)]


def _arrow_type(types: set[type]) -> Any:
    if types == {int, object}:
        return pa.int64()
    if types == {int, float}:
        return pa.float64()
    return _TYPES.get(next(iter(types)), pa.string()) if len(types) == 1 else pa.string()


def _storable(value: object) -> object:
    # JSON can spell a lone surrogate.
    return value.encode(errors="backslashreplace") if isinstance(value, str) else value

"""Reads a Parquet file as rows, and copies it with a column of results."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from seq2onnx.errors import InputError, notify
from seq2onnx.jobs.nested import check_path, first_step, text_at
from seq2onnx.jobs.parquet.arrays import is_text, leaves, python_values, unwrap
from seq2onnx.jobs.parquet.metadata import add_column, pandas_categoricals, pandas_labels
from seq2onnx.jobs.parquet.writing import BATCH_ROWS, write_groups
from seq2onnx.jobs.rows import Results, Row, Sheet, find_column, fold
from seq2onnx.jobs.values import as_text

_BATCH_BYTES = 1 << 22
_READ_BUFFER = 1 << 16
_CODECS = {"UNCOMPRESSED": "none", "GZIP": "gzip", "BROTLI": "brotli", "ZSTD": "zstd", "LZ4": "lz4"}
_NANOSECOND_RANGE = 2**63 // 1000  # in microseconds
_READ_AS_BYTES = ("INTERVAL", "ENUM", "BSON")  # Parquet's types that Arrow lacks
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_parquet(path: Path, column: str | None, with_cells: bool) -> Sheet:
    """Open a Parquet file. `with_cells` converts its other columns too, for an output in another format.

    Every page is read once, so that damage is found before any work.
    """
    table = _Table(path)
    names, labels = table.schema.names, pandas_labels(table.metadata)
    index, chosen = _choose_column(table.schema, labels, column, path)

    def holders(batch: Any) -> Iterator[dict[str, object]]:
        return ({names[index]: value} for value in batch.column(index))

    if pa.types.is_nested(table.schema.types[index]):
        check_path(chain.from_iterable(map(holders, table.batches())), chosen, unwrap, path)
    count = sum(map(len, table.batches()))
    if with_cells:
        _tell_of_periods(table.schema, path)

    def rows() -> Iterator[Row]:
        done = 0
        for batch in table.batches():
            columns = list(map(python_values, batch.columns, names)) if with_cells else []
            for position, holder in enumerate(holders(batch)):
                text, problem = text_at(holder, chosen, unwrap)
                if _UNDECODED.search(text):
                    text, problem = "", "It holds bytes that are not UTF-8 text. Mend them."
                values = [each[position] for each in columns]
                yield Row(done + position + 1, list(map(as_text, values)), text, problem, values=values)
            done += len(batch)

    groups = [label[0] for label in labels.values()]
    return Sheet(names, chosen, rows, last_row=count, copy_with=table.copy_with, group_names=groups)


def _choose_column(
    schema: Any, labels: dict[str, tuple[str, ...]], wanted: str | None, path: Path
) -> tuple[int, str]:
    """Return the index of the field that holds the text, and the path to the text from the row."""
    names, rest = schema.names, ""
    if wanted is not None and fold(wanted) not in map(fold, names):
        nested = (field.name for field in schema if pa.types.is_nested(field.type))
        wanted, rest = first_step(nested, wanted) or (wanted, "")
    if wanted not in names:  # pandas' label ("review", "text") is called review.text
        names = [".".join(filter(None, labels[name])) if name in labels else name for name in names]
    field = schema.field(index := find_column(names, wanted, path))
    if not any(map(is_text, (leaf.type for leaf in leaves(pa.nulls(0, field.type))))):
        raise InputError(
            f"The column {field.name!r} of {path} holds {field.type}, not text. Pick another with --column, "
            "or convert it to strings."
        )
    return index, f"{field.name}.{rest}" if rest else field.name


def _tell_of_periods(schema: Any, path: Path) -> None:
    for field in schema:
        # The type is known by its name only once pandas has been imported.
        saved = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
        if getattr(field.type, "extension_name", saved) == "pandas.period":
            notify(
                f"The column {field.name!r} of {path} holds pandas periods, which are written as their "
                "ordinal numbers. To keep them, give --output a name that ends in .parquet."
            )


class _Table:
    """A Parquet file that is read in batches, with the settings that keep its types intact."""

    def __init__(self, path: Path) -> None:
        self._path, self._int96_unit = path, "us"
        self._categoricals: list[str] = []
        with self._open() as file:
            self._footer = file.metadata
            self._has_int96 = any(column.physical_type == "INT96" for column in file.schema)
            self._unwritable = [each for each in file.schema if each.converted_type in _READ_AS_BYTES]
            strings = {field.name for field in file.schema_arrow if field.type == pa.string()}
        # fastparquet stores no Arrow schema, so its categories would be read as strings and lose their order.
        saved = self._footer.metadata or {}
        self._categoricals = [name for name in pandas_categoricals(saved) if name in strings]
        # Spark's old timestamps hold nanoseconds and any year, and Arrow's hold only one of the two.
        if not (self._has_int96 and any(map(_has_distant_times, self.batches()))):
            self._int96_unit = "ns"
        with self._open() as file:
            self.schema = file.schema_arrow
        # Arrow's schema lacks the entries that were added after it was stored.
        self.metadata = saved | (self.schema.metadata or {})
        self.metadata.pop(b"ARROW:schema", None)

    def batches(self) -> Iterator[Any]:
        """Read the file's record batches from the start."""
        return chain.from_iterable(self._groups())

    def copy_with(self, result_name: str, results: Results, file: BinaryIO) -> None:
        """Write a copy of the table to `file`, with the results as a new last column."""
        for column in self._unwritable:
            notify(
                f"The column {column.path!r} keeps its bytes but loses its type, {column.converted_type}, "
                "which pyarrow cannot write."
            )
        field_name, metadata = add_column(self.metadata, result_name)
        schema = self.schema.append(pa.field(field_name, pa.string())).with_metadata(metadata)

        def with_results(batch: Any) -> Any:
            texts = pa.array(islice(results, len(batch)), pa.string())
            return pa.record_batch([*batch.columns, texts], schema=schema)

        codec = self._footer.num_row_groups and self._footer.row_group(0).column(0).compression
        with pq.ParquetWriter(
            file,
            schema,
            compression=_CODECS.get(codec, "snappy"),
            use_deprecated_int96_timestamps=self._has_int96,
        ) as writer:
            # Row groups are never joined: each has its own categories, and the union may outgrow their type.
            for batches in self._groups():
                write_groups(writer, map(with_results, batches))

    def _groups(self) -> Iterator[Iterator[Any]]:
        with self._open() as file:
            for index in range(file.num_row_groups):
                yield self._batches_of(file, index)

    def _batches_of(self, file: Any, index: int) -> Iterator[Any]:
        group = self._footer.row_group(index)
        rows = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
        with _explained(self._path):
            yield from file.iter_batches(max(1, min(rows, BATCH_ROWS)), [index], use_threads=False)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with _explained(self._path), self._path.open("rb") as file:
            yield pq.ParquetFile(
                file,
                read_dictionary=self._categoricals,
                # Otherwise a whole row group is read at once, and that may be the whole file.
                pre_buffer=False,
                buffer_size=_READ_BUFFER,
                coerce_int96_timestamp_unit=self._int96_unit,
                page_checksum_verification=True,
            )


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        cause = " ".join(str(error).split())[:200]
        if "crypt" in cause.lower():
            raise InputError(f"{path} is encrypted. Save a copy without encryption.") from error
        raise InputError(f"{path} is damaged, or is not Parquet ({cause}). Copy or save it again.") from error


def _has_distant_times(batch: Any) -> bool:
    flat = chain.from_iterable(map(leaves, batch.columns))
    times = (leaf.cast(pa.int64()) for leaf in flat if leaf.type == pa.timestamp("us"))
    return any(abs(time or 0) > _NANOSECOND_RANGE for column in times for time in column.to_pylist())

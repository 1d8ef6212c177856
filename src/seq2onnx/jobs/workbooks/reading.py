"""The sheet of a workbook that holds the column, read as its CSV would be."""

from __future__ import annotations

import functools
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl

from seq2onnx.errors import InputError, OptionError, Seq2OnnxError, notify
from seq2onnx.jobs.lines import Line
from seq2onnx.jobs.rows import Row, Sheet, find_column, fold
from seq2onnx.jobs.tables.header import SAMPLE_LINES, Header, choose_header, header_candidates
from seq2onnx.jobs.tables.records import Record
from seq2onnx.jobs.values import as_text
from seq2onnx.jobs.workbooks.sheet_xml import Extent, measure, unescape_controls
from seq2onnx.jobs.workbooks.writing import MAX_COLUMNS, MAX_ROWS, copy_workbook

MAX_UNPACKED_BYTES = 500_000_000

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # the container of encrypted workbooks, and of .xls


def read_workbook(path: Path, column: str | None, wanted_sheet: str | None) -> Sheet:
    _check_archive(path)
    with _opened(path) as book:
        title, header = _choose_sheet(book, path, column, wanted_sheet)
        part = book[title]._worksheet_path  # openpyxl has no public name for it
    line, index = header.record.line, find_column(header.record.cells, column, path)
    name = header.record.cells[index]
    with _explained(path), zipfile.ZipFile(path) as archive, archive.open(part) as xml:
        extent = measure(xml, line, index + 1)
    if extent.columns >= MAX_COLUMNS or extent.rows > MAX_ROWS:
        raise InputError(f"The sheet {title!r} of {path} has no room for results. Delete its farthest cells.")

    def rows() -> Iterator[Row]:
        with _opened(path) as book:
            cells = (
                book[title].iter_rows(line + 1, extent.rows, 1, extent.columns) if extent.rows > line else ()
            )
            yield from (_row(number, row, index, extent) for number, row in enumerate(cells, line + 1))

    kinds = {type(row.values[index]) for row in rows() if row.values and row.text.strip()}
    if kinds and str not in kinds:
        raise InputError(
            f"The column {name!r} of {path} holds numbers, dates or truth values, and no text. "
            "Pick another with --column."
        )
    if header.rows_above:
        notify(f"The header of {path} is on row {line}. The rows above it get no result.")
    elif column is None:
        notify(
            f"{name[:40]!r} on row {line} of {path} is taken for the header. If it is, pass it as --column."
        )
    names = (header.record.cells + [""] * extent.columns)[: extent.columns]
    copy_with = functools.partial(copy_workbook, path, part, extent, line, index + 1)
    return Sheet(names, name, rows, last_row=extent.rows, copy_with=copy_with)


def _check_archive(path: Path) -> None:
    with _explained(path), path.open("rb") as file:
        if file.read(len(_COMPOUND_FILE)) == _COMPOUND_FILE:
            raise InputError(
                f"{path} is encrypted, or is an old .xls file. Save it as .xlsx, without a password."
            )
        with zipfile.ZipFile(file) as archive:
            if any(part.flag_bits & 1 for part in archive.infolist()):
                raise InputError(f"{path} is encrypted. Save it without a password.")
            # zipfile never gives more of a part than its stated size.
            if (size := sum(part.file_size for part in archive.infolist())) > MAX_UNPACKED_BYTES:
                raise InputError(
                    f"{path} unpacks to {size / 1e6:,.0f} MB, and the limit is "
                    f"{MAX_UNPACKED_BYTES / 1e6:,.0f} MB. Split it, or save the sheet as CSV."
                )
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    # These tell of what openpyxl would lose by saving the workbook, which it is never asked to do.
    warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")
    with (
        _explained(path),
        path.open("rb") as file,
        closing(openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)) as book,
    ):
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs state them wrongly
        yield book


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (Seq2OnnxError, MemoryError):
        raise
    except Exception as error:  # zipfile, zlib, the XML parsers and openpyxl share no error type
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"{path} is damaged, or is not an .xlsx workbook ({cause}). Open it and save it again as .xlsx."
        ) from error


def _choose_sheet(book: Any, path: Path, column: str | None, wanted: str | None) -> tuple[str, Header]:
    sheets = [sheet for sheet in book.worksheets if wanted is None or fold(sheet.title) == fold(wanted)]
    if wanted is not None and not sheets:
        titles = ", ".join(repr(sheet.title) for sheet in book.worksheets)
        raise OptionError(f"{path} has no sheet {wanted!r}. Pass one of {titles} as --sheet.")
    headers = {sheet.title: choose_header(rows, column) for sheet in sheets if (rows := _candidates(sheet))}
    if not headers:
        raise InputError(f"{path} is empty. A table needs a header row that names its columns.")
    holding = [
        title
        for title, header in headers.items()
        if column is None or fold(column) in map(fold, header.record.cells)
    ]
    if len(holding) > 1:
        subject = "several sheets" + ("" if column is None else f" with a column {column!r}")
        raise OptionError(f"{path} has {subject}: {', '.join(map(repr, holding))}. Pick one with --sheet.")
    title = next(iter(holding or headers))
    return title, headers[title]


def _candidates(sheet: Any) -> list[Header]:
    sample = [[as_text(_value(cell)) for cell in row] for row in islice(sheet.iter_rows(), SAMPLE_LINES)]
    records = [Record([Line(number, "", None)], cells) for number, cells in enumerate(sample, 1)]
    width = max((record.filled for record in records), default=0)
    padded = (Record(record.lines, (record.cells + [""] * width)[:width]) for record in records)
    return list(header_candidates(padded, ""))


def _row(number: int, cells: tuple[Any, ...], column: int, extent: Extent) -> Row:
    values = list(map(_value, cells))
    texts, problem = list(map(as_text, values)), None
    if cells[column].data_type == "e":
        problem = f"Its cell holds the error {texts[column]}. Mend it."
    elif values[column] is None and number in extent.formulas:
        problem = (
            "Its cell is a formula with no stored value. Open the workbook in a spreadsheet and save it."
        )
    return Row(number, texts, texts[column], problem, values=values)


def _value(cell: Any) -> object:
    return unescape_controls(cell.value) if isinstance(cell.value, str) else cell.value

"""Finds the sheet of a workbook that holds the column, and reads it as its CSV would be read."""

from __future__ import annotations

import functools
import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils import get_column_letter

from seq2onnx.errors import InputError, OptionError, Seq2OnnxError, notify
from seq2onnx.formats.zip_files import check_compression
from seq2onnx.jobs.lines import Line
from seq2onnx.jobs.rows import Row, Sheet, find_column, fold
from seq2onnx.jobs.tables.header import SAMPLE_LINES, Header, choose_header, header_candidates
from seq2onnx.jobs.tables.records import Record
from seq2onnx.jobs.workbooks.cells import read_cell
from seq2onnx.jobs.workbooks.sheet_xml import Extent, has_placeholders, measure
from seq2onnx.jobs.workbooks.writing import MAX_COLUMNS, MAX_ROWS, copy_workbook

MAX_UNPACKED_BYTES = 500_000_000

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # the container of encrypted workbooks, and of .xls
_CALCULATE = "Open the workbook in a spreadsheet, recalculate it and save it."


def read_workbook(path: Path, column: str | None, wanted_sheet: str | None, with_cells: bool) -> Sheet:
    """Open the sheet that holds the column. `with_cells` says that other cells go to another format too."""
    _check_archive(path)
    with _opened(path) as book:
        title, header = _choose_sheet(book, path, column, wanted_sheet)
        line, index = header.record.line, find_column(header.record.cells, column, path)
        part, extent = _part(book[title]), _measure(book[title], line)
    name = header.record.cells[index]
    if extent.columns >= MAX_COLUMNS or extent.rows > MAX_ROWS:
        raise InputError(f"The sheet {title!r} of {path} has no room for results. Delete its farthest cells.")

    def rows() -> Iterator[Row]:
        with _opened(path) as book:
            for row, problems in _rows(book[title], line + 1, extent):
                row.text, row.problem = row.cells[index], problems.get(index)
                yield row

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
    if hidden := [str(row) for row in extent.hidden_rows if line < row <= extent.rows]:
        notify(f"{path} has hidden rows ({len(hidden):,}, from row {hidden[0]}). They get results too.")
    if with_cells:
        _tell_of_uncalculated(extent, line, index + 1, path)
    names = (header.record.cells + [""] * extent.columns)[: extent.columns]
    copy_with = functools.partial(copy_workbook, path, part, extent, line, index + 1)
    return Sheet(names, name, rows, last_row=extent.rows, copy_with=copy_with)


def read_first_table(path: Path) -> list[tuple[Row, dict[int, str]]]:
    """Read all of the first visible sheet that has several columns, with the problems of each row's cells."""
    _check_archive(path)
    with _opened(path) as book:
        sheets = _visible([sheet for sheet in book.worksheets if _has_columns(sheet)])
        if len(sheets) > 1:
            notify(f"{path} has several sheets. Only {sheets[0].title!r} is read.")
        rows = _rows(sheets[0], 1, _measure(sheets[0], MAX_ROWS + 1)) if sheets else ()
        return [(row, problems) for row, problems in rows if problems or any(row.cells)]


def _tell_of_uncalculated(extent: Extent, header_row: int, text_column: int, path: Path) -> None:
    cells = [
        f"{get_column_letter(column)}{row}"
        for row, columns in extent.uncalculated.items()
        for column in sorted(columns - {text_column})
        if row > header_row
    ]
    if cells:
        notify(
            f"{path} has formulas with no stored value ({len(cells):,}, from cell {cells[0]}), which are "
            f"left empty. {_CALCULATE}"
        )


def _check_archive(path: Path) -> None:
    with _explained(path), path.open("rb") as file:
        if file.read(len(_COMPOUND_FILE)) == _COMPOUND_FILE:
            raise InputError(
                f"{path} is encrypted, or is an old .xls file. Save it as .xlsx, without a password."
            )
        with zipfile.ZipFile(file) as archive:
            if any(part.flag_bits & 1 for part in archive.infolist()):
                raise InputError(f"{path} is encrypted. Save it without a password.")
            check_compression(archive.infolist())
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
        # Otherwise openpyxl converts dates itself, and turns a number that is no date into an error.
        book._date_formats = set()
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
        book[title]
        for title, header in headers.items()
        if column is None or fold(column) in map(fold, header.record.cells)
    ]
    found = [sheet.title for sheet in _visible(holding)]
    if len(found) > 1:
        subject = "several sheets" + ("" if column is None else f" with a column {column!r}")
        raise OptionError(f"{path} has {subject}: {', '.join(map(repr, found))}. Pick one with --sheet.")
    title = next(iter(found or headers))
    if found and wanted is None and book[title].sheet_state != "visible":
        notify(f"The column is on the hidden sheet {title!r} of {path}.")
    return title, headers[title]


def _visible(sheets: list[Any]) -> list[Any]:
    """Leave out the hidden sheets, unless there are no others."""
    return [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets


def _has_columns(sheet: Any) -> bool:
    return any(sum(map(bool, header.record.cells)) > 1 for header in _candidates(sheet))


def _candidates(sheet: Any) -> list[Header]:
    epoch = sheet.parent.epoch
    sample = [[read_cell(cell, epoch)[1] for cell in row] for row in islice(sheet.iter_rows(), SAMPLE_LINES)]
    records = [Record([Line(number, "", None)], cells) for number, cells in enumerate(sample, 1)]
    width = max((record.filled for record in records), default=0)
    padded = (Record(record.lines, (record.cells + [""] * width)[:width]) for record in records)
    return list(header_candidates(padded, ""))


def _part(sheet: Any) -> str:
    """Name the sheet's file inside the archive. openpyxl has no public name for it."""
    return str(sheet._worksheet_path)


def _measure(sheet: Any, header_row: int) -> Extent:
    archive = sheet.parent._archive
    # openpyxl's own record of how to calculate fills in defaults that are not the format's.
    books = (name for name in archive.namelist() if name.rpartition("/")[2] == "workbook.xml")
    placeholders = any(has_placeholders(io.BytesIO(archive.read(name))) for name in books)
    with archive.open(_part(sheet)) as xml:
        return measure(xml, header_row, placeholders)


def _rows(sheet: Any, first: int, extent: Extent) -> Iterator[tuple[Row, dict[int, str]]]:
    """Yield each worksheet row, with a message for each cell that is an error or an uncalculated formula."""
    found = sheet.iter_rows(first, extent.rows, 1, extent.columns) if extent.rows >= first else ()
    for number, cells in enumerate(found, first):
        values, texts = map(list, zip(*(read_cell(cell, sheet.parent.epoch) for cell in cells), strict=True))
        problems = {
            index: f"Its cell holds the error {texts[index]}. Mend it."
            for index, cell in enumerate(cells)
            if cell.data_type == "e"
        }
        for column in extent.uncalculated.get(number, ()):
            if column <= extent.columns:
                values[column - 1], texts[column - 1] = None, ""
                problems[column - 1] = f"Its cell is a formula with no stored value. {_CALCULATE}"
        yield Row(number, texts, values=values), problems

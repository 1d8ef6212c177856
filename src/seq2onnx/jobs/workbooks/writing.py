"""Writes a workbook with results: a copy of the input's, or a new one from another format."""

from __future__ import annotations

import datetime
import shutil
import sys
import zipfile
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from seq2onnx.errors import InputError
from seq2onnx.jobs.rows import Results, Sheet
from seq2onnx.jobs.values import texts_of, values_of
from seq2onnx.jobs.workbooks.sheet_xml import Extent, copy_spliced, escape_controls, new_column

MAX_ROWS, MAX_COLUMNS, MAX_CELL_CHARACTERS = 1_048_576, 16_384, 32_767

_LARGEST_EXACT = 10**15 - 1  # Excel keeps 15 digits
_FLOAT_LIMIT = 1e308  # Excel has no larger numbers, and no subnormal ones
_FIRST_YEAR = 1900


def copy_workbook(
    path: Path,
    part: str,
    extent: Extent,
    header_row: int,
    text_column: int,
    result_name: str,
    results: Results,
    file: BinaryIO,
) -> None:
    """Copy a workbook to `file`, with a column of results added to one sheet.

    `part` names that sheet's file inside the archive.
    """
    texts = ((row, text) for row, text in enumerate(chain([result_name], results), header_row) if text)
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(file, "w") as target:
        for entry in source.infolist():
            copy = zipfile.ZipInfo(entry.filename, entry.date_time)
            copy.compress_type = zipfile.ZIP_DEFLATED
            with source.open(entry) as original, target.open(copy, "w") as written:
                if entry.filename == part:
                    with source.open(entry) as parsed:
                        copy_spliced(original, new_column(parsed, extent, text_column, texts), written)
                else:
                    shutil.copyfileobj(original, written)


def check_fits(sheet: Sheet, path: Path) -> None:
    """Refuse an input that has more rows or columns, or longer cells, than a workbook can hold."""
    remedy = "Give --output a name that ends in .csv or .parquet."
    if len(sheet.names) >= MAX_COLUMNS:
        raise InputError(f"{path} has more columns than a sheet's {MAX_COLUMNS:,} leave room for. {remedy}")
    for count, row in enumerate(sheet.rows(), 2):
        if count > MAX_ROWS:
            raise InputError(f"{path} has more rows than a sheet's {MAX_ROWS:,}. {remedy}")
        if any(map(is_too_long, texts_of(row, sheet.names))):
            raise InputError(
                f"Line {row.line} of {path} has a cell of over {MAX_CELL_CHARACTERS:,} characters, which a "
                f"workbook cannot hold. {remedy}"
            )


def is_too_long(text: str) -> bool:
    """Tell whether a text is too long for a cell. Excel counts in UTF-16, and openpyxl counts escapes too."""
    return len(escape_controls(text).encode("utf-16-le")) > 2 * MAX_CELL_CHARACTERS


def write_workbook(sheet: Sheet, result_name: str, results: Results, file: BinaryIO) -> None:
    """Write another format's rows and their results as a new workbook."""
    book = Workbook(write_only=True)
    page = book.create_sheet()

    def text_cell(text: str | None) -> Any:
        if not text:
            return None
        cell = WriteOnlyCell(page, escape_controls(text))
        cell.data_type = "s"  # openpyxl takes what starts with "=" for a formula
        return cell

    def value_cell(value: object) -> Any:
        if not isinstance(value, float):
            return value
        # openpyxl would write 16 digits, and a float may need 17.
        cell = WriteOnlyCell(page, repr(float(value)).removesuffix(".0"))
        cell.data_type = "n"
        return cell

    page.append(list(map(text_cell, [*sheet.names, result_name])))
    for row, result in zip(sheet.rows(), results, strict=True):
        pairs = zip(values_of(row, sheet.names), texts_of(row, sheet.names), strict=True)
        cells = [value_cell(value) if _is_kept(value) else text_cell(text) for value, text in pairs]
        page.append([*cells, text_cell(result)])
    book.save(file)


def _is_kept(value: object) -> bool:
    """Tell whether a cell can hold this value with its type. Any other goes in as text."""
    if isinstance(value, datetime.date | datetime.time):
        # A spreadsheet's times have no zone, and nothing finer than a millisecond.
        is_finer = getattr(value, "microsecond", 0) % 1000 or getattr(value, "nanosecond", 0)
        has_zone = getattr(value, "tzinfo", None) is not None
        return not (is_finer or has_zone) and getattr(value, "year", _FIRST_YEAR) >= _FIRST_YEAR
    if isinstance(value, int):
        return abs(value) <= _LARGEST_EXACT
    return isinstance(value, float) and (value == 0 or sys.float_info.min <= abs(value) < _FLOAT_LIMIT)

"""Writes rows and their results in the output's format."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import BinaryIO

from seq2onnx.errors import OptionError
from seq2onnx.jobs.lines import BYTE_ORDER_MARK, InputFile
from seq2onnx.jobs.rows import BINARY_FORMATS, Format, Row, Sheet, distinct, fold, format_of
from seq2onnx.jobs.values import as_json, texts_of

# Everything that some reader takes for the end of a line.
_BREAKS = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]+")
_BREAKS_IN_JSON = re.compile("[\x85\u2028\u2029]")
_FORMULA = re.compile("\\A[\t\r]|\\A[\\s\0-\x1f]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"[-+]\d+([.,]\d+)*")
_NEEDS_QUOTES = {"csv": re.compile('[",;\t\r\n]'), "tsv": re.compile('^"|[\t\r\n]')}


class Writer:
    """Turns each input row and its result into the text that is appended to a job's output.

    This class writes plain text, with each result alone on one line. Its subclasses write the other formats.
    """

    header = ""

    def row(self, row: Row, result: str | None) -> str:
        """Return the output's text for one row. `result` is None for a row that failed."""
        return _BREAKS.sub(" ", result or "") + "\n"

    def refusal(self, result: str) -> str | None:
        """Say why the output's format cannot hold a result, or return None if it can."""
        return None


def choose_writer(kind: Format, file: InputFile, sheet: Sheet, result_name: str) -> Writer:
    """Make the writer for an output format, and refuse a result column whose name is taken."""
    if kind == "text":
        return Writer()
    if not result_name.strip():
        raise OptionError("--output-column is empty. Give the new column a name.")
    if fold(result_name) in map(fold, [*sheet.names, *sheet.group_names]):
        raise OptionError(
            f"{file.path} already has a column {result_name!r}. Name the new one with --output-column."
        )
    if kind in BINARY_FORMATS:
        return ResultList(kind, file.path, sheet, result_name)
    if kind == "jsonl":
        return _JsonWriter(sheet, result_name)
    return _TableWriter(kind, file, sheet, result_name)


class ResultList(Writer):
    """Saves only the results, one JSON value on each line, and builds the output from them at the end.

    It is for Parquet files and workbooks, which cannot grow row by row.
    """

    def __init__(self, kind: Format, source: Path, sheet: Sheet, result_name: str) -> None:
        self._kind, self._result_name = kind, result_name
        if sheet.copy_with and format_of(source) == kind:
            self._write = sheet.copy_with
        elif kind == "parquet":
            from seq2onnx.jobs.parquet.writing import write_parquet

            self._write = partial(write_parquet, sheet)
        else:
            from seq2onnx.jobs.workbooks.writing import check_fits, write_workbook

            check_fits(sheet, source)
            self._write = partial(write_workbook, sheet)

    def refusal(self, result: str) -> str | None:
        if self._kind == "xlsx":
            from seq2onnx.jobs.workbooks.writing import MAX_CELL_CHARACTERS, is_too_long

            if is_too_long(result):
                return f"Its result is over a cell's {MAX_CELL_CHARACTERS:,} characters. Split the text."
        return None

    def row(self, row: Row, result: str | None) -> str:
        return json.dumps(result) + "\n"

    def assemble(self, lines: Iterable[bytes], file: BinaryIO) -> None:
        """Write the whole output to `file`, from the input's rows and the saved lines of results."""
        self._write(self._result_name, map(json.loads, lines), file)


class _JsonWriter(Writer):
    """Writes each row as a JSON object on one line, with the result as its last field."""

    def __init__(self, sheet: Sheet, result_name: str) -> None:
        self._result_key, *self._keys = distinct([result_name, *sheet.names])

    def row(self, row: Row, result: str | None) -> str:
        cells = row.cells if row.values is None else list(map(as_json, row.values))
        typed = row.json or _to_json(dict(zip(self._keys, cells, strict=True)))
        # The result is spliced in before the closing brace, so that the other fields stay as typed.
        opening, result_field = typed[:-1].rstrip(), _to_json({self._result_key: result})[1:-1]
        separator = "" if opening == "{" else ", "
        return f"{opening}{separator}{result_field}}}\n"


class _TableWriter(Writer):
    """Writes each row as CSV or TSV in the input's style, with the result as its last cell."""

    def __init__(self, kind: Format, file: InputFile, sheet: Sheet, result_name: str) -> None:
        self._names, self._is_tsv = sheet.names, kind == "tsv"
        # A TSV goes back quoted as it came, so that its rows stay the same byte for byte.
        stays_tsv = self._is_tsv and sheet.delimiter == "\t"
        self._is_unquoted = stays_tsv and sheet.is_unquoted
        self._needs_quotes = (stays_tsv and sheet.needs_quotes) or _NEEDS_QUOTES[kind]
        self._delimiter = "\t" if self._is_tsv else ";" if sheet.delimiter == ";" else ","
        self._ending = "\r\n" if file.has_crlf else "\n"
        # Such an input probably came from Excel, which reads UTF-8 only after a byte order mark.
        mark = "" if file.is_plain_utf8 else BYTE_ORDER_MARK
        self.header = mark + self._line([*sheet.names, result_name])

    def row(self, row: Row, result: str | None) -> str:
        cells, text = texts_of(row, self._names), result or ""
        if self._is_tsv:  # `cut` and `awk` know nothing of quotes
            text = _BREAKS.sub(" ", text).replace("\t", " ")
        # A spreadsheet takes the quotes off an unquoted table's cell, and then reads what is left.
        if _FORMULA.match(text.lstrip('"') if self._is_unquoted else text) and not _NUMBER.fullmatch(text):
            text = "'" + text
        return self._line([*cells, text])

    def _line(self, cells: list[str]) -> str:
        if self._is_unquoted:
            # A row with too many cells keeps its surplus out of the result's column.
            last, *surplus = cells[-2].split("\t")
            return "\t".join([*cells[:-2], last, cells[-1], *surplus]) + self._ending
        # csv.writer would leave a semicolon unquoted, and half the world's spreadsheets split there.
        quoted = (_in_quotes(cell) if self._needs_quotes.search(cell) else cell for cell in cells)
        return self._delimiter.join(quoted) + self._ending


def _in_quotes(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _to_json(fields: object) -> str:
    text = json.dumps(fields, ensure_ascii=False)
    return _BREAKS_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text)

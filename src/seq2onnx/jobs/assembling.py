"""Writes Parquet files and workbooks, which cannot grow row by row, from results collected on the way."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from seq2onnx.jobs.rows import Format, Results, Row, Sheet, format_of


class ResultList:
    """A writer that saves only the results, one JSON value on each line, and builds the output at the end."""

    header = ""

    def __init__(self, kind: Format, source: Path, sheet: Sheet, result_name: str) -> None:
        self._kind, self._result_name = kind, result_name
        self._write: Callable[[str, Results, BinaryIO], None]
        if sheet.copy_with and format_of(source) == kind:
            self._write = sheet.copy_with
        elif kind == "parquet":
            from seq2onnx.jobs.parquet.writing import write_parquet

            self._write = functools.partial(write_parquet, sheet)
        else:
            from seq2onnx.jobs.workbooks.writing import check_fits, write_workbook

            check_fits(sheet, source)
            self._write = functools.partial(write_workbook, sheet)

    def refusal(self, result: str) -> str | None:
        """Say why the output's format cannot hold a result, or return None if it can."""
        if self._kind == "xlsx":
            from seq2onnx.jobs.workbooks.writing import MAX_CELL_CHARACTERS, is_too_long

            if is_too_long(result):
                return f"Its result is over a cell's {MAX_CELL_CHARACTERS:,} characters. Split the text."
        return None

    def row(self, row: Row, result: str | None) -> str:
        """Return the line that saves one row's result."""
        return json.dumps(result) + "\n"

    def assemble(self, lines: Iterable[bytes], file: BinaryIO) -> None:
        """Write the whole output to `file`, from the input's rows and the saved lines of results."""
        self._write(self._result_name, map(json.loads, lines), file)

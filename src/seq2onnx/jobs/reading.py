"""Chooses the reader for an input file's format."""

from __future__ import annotations

from seq2onnx.errors import OptionError
from seq2onnx.jobs.json_lines import read_json_lines
from seq2onnx.jobs.lines import InputFile, Line
from seq2onnx.jobs.rows import Format, Row, Sheet, format_of
from seq2onnx.jobs.tables.reader import read_table

_TEXT_COLUMN = "input"
_IS_CSV = {None: None, "csv": True, "none": False}


def read_sheet(
    file: InputFile, column: str | None, quoting: str | None, sheet: str | None, output: Format
) -> Sheet:
    """Open an input file of any format as a table of rows, and refuse flags that do not fit that format."""
    kind = format_of(file.path)
    if quoting not in _IS_CSV:
        raise OptionError(f"--quoting takes csv or none, not {quoting!r}.")
    if sheet is not None and kind != "xlsx":
        raise OptionError(f"--sheet applies to workbooks, and {file.path} is not one. Leave it out.")
    # Excel's "Unicode Text" is a table with tabs in a .txt file.
    if kind in ("csv", "tsv") or (kind == "text" and column is not None):
        return read_table(file, column, "," if kind == "csv" else "\t", _IS_CSV[quoting])
    if quoting:
        raise OptionError(f"--quoting applies to CSV and TSV, and {file.path} is neither. Leave it out.")
    with_cells = output not in (kind, "text")
    if kind == "parquet":
        from seq2onnx.jobs.parquet.reading import read_parquet

        return read_parquet(file.path, column, with_cells)
    if kind == "xlsx":
        from seq2onnx.jobs.workbooks.reading import read_workbook

        return read_workbook(file.path, column, sheet, with_cells)
    if kind == "jsonl":
        return read_json_lines(file, column)
    return Sheet([_TEXT_COLUMN], _TEXT_COLUMN, lambda: map(_text_row, file.lines()))


def _text_row(line: Line) -> Row:
    return Row(line.number, [line.content], line.content, line.problem)

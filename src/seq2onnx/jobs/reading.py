"""Choosing how an input file is read."""

from __future__ import annotations

from seq2onnx.jobs.json_lines import read_json_lines
from seq2onnx.jobs.lines import InputFile, Line
from seq2onnx.jobs.rows import Row, Sheet, format_of
from seq2onnx.jobs.tables import read_table

_TEXT_COLUMN = "input"


def read_sheet(file: InputFile, column: str | None) -> Sheet:
    kind = format_of(file.path)
    if kind == "jsonl":
        return read_json_lines(file, column)
    if kind == "text" and column is None:
        return Sheet([_TEXT_COLUMN], _TEXT_COLUMN, lambda: map(_text_row, file.lines()))
    # Excel's "Unicode Text" is a table with tabs in a .txt file.
    return read_table(file, column, "," if kind == "csv" else "\t")


def _text_row(line: Line) -> Row:
    text = line.text.rstrip("\r\n")
    return Row(line.number, [text], text, line.problem)

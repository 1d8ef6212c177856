"""Reads a CSV or TSV file as rows of the header's width. A row that does not fit fails alone."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile

from seq2onnx.errors import OptionError, notify
from seq2onnx.jobs.lines import BYTE_ORDER_MARK, InputFile, Line
from seq2onnx.jobs.rows import Row, Sheet, find_column
from seq2onnx.jobs.tables.header import Header, find_header
from seq2onnx.jobs.tables.quoting import Quoting, decide_quoting
from seq2onnx.jobs.tables.records import Record, csv_records, join_stray_returns, plain_records

_NO_HEADER = "If there is no header, rename the file to end in .txt."


def read_table(
    file: InputFile, column: str | None, usual_delimiter: str, is_csv: bool | None = None
) -> Sheet:
    """Open a CSV or TSV file as a job's input, after finding its delimiter, header and quoting.

    `is_csv` says whether its quotes are CSV's. By default the file's own use of quotes decides.
    """
    header = find_header(file, column, usual_delimiter)
    names, line = header.record.cells, header.record.line
    if column is None and header.record.filled > 1 and not header.reads_as_names:
        raise OptionError(
            f"Line {line} of {file.path} is {header.record.typed[:80]!r}. If that is a header, pick one of "
            f"its columns with --column. {_NO_HEADER}"
        )
    index = find_column(names, column, file.path)
    if header.rows_above:
        notify(f"The header of {file.path} is on line {line}. The lines above it are left out.")
    elif column is None:
        notify(
            f"{names[index][:40]!r} on line {line} of {file.path} is taken for the header. If it is, pass it "
            f"as --column. {_NO_HEADER}"
        )
    quoting = _choose_quoting(file, header) if is_csv is None else Quoting(is_csv)
    split, shaper = csv_records if quoting.is_csv else plain_records, _Shaper(header, index, quoting.is_csv)

    def rows() -> Iterator[Row]:
        return map(shaper.row, split(_body(file, header), header.delimiter))

    return Sheet(names, names[index], rows, header.delimiter, not quoting.is_csv, quoting.needs_quotes)


def _body(file: InputFile, header: Header) -> Iterator[Line]:
    last = header.record.lines[-1]
    lines = dropwhile(lambda line: line.number <= last.number, file.lines())
    if header.delimiter == "\t" and header.width > 1 and last.text.endswith("\n"):
        return join_stray_returns(lines, header.delimiter, header.width)
    return lines


def _choose_quoting(file: InputFile, header: Header) -> Quoting:
    rows = csv_records(_body(file, header), header.delimiter)
    quoting = decide_quoting(header.record, rows, header.delimiter)
    if quoting.doubtful_line:
        chosen, other = ("CSV's", "none") if quoting.is_csv else ("part of the text", "csv")
        notify(
            f"The quotes in {file.path}, as on line {quoting.doubtful_line}, could be CSV's or part of the "
            f"text. They are read as {chosen}. If that is wrong, pass --quoting {other}."
        )
    return quoting


class _Shaper:
    """Fits each record to the header's width, and finds what is wrong with one that does not fit."""

    def __init__(self, header: Header, column: int, is_csv: bool) -> None:
        self._width, self._column, self._delimiter = header.width, column, header.delimiter
        self._is_csv = is_csv
        self._is_spaced = self._width > 1 and all(name.startswith(" ") for name in header.record.cells[1:])
        # Some programs end every row with a delimiter, though not the header.
        self._usual_cells = min((len(row.cells) for row in header.below), default=0)

    def row(self, record: Record) -> Row:
        """Fit a CSV record's cells to the header's width, and return them as a row with any problem noted."""
        width, problem = self._width, record.problem
        if width == 1 and self._delimiter != "\t" and (len(record.cells) > 1 or record.breaks_quoting):
            record = Record(record.lines, [record.typed])  # one column has nothing to delimit
        elif self._is_csv:
            record = self._without_spaces(record)
        cells = record.cells
        if record.breaks_quoting and not all(map(_holds_quotes_as_text, cells)):
            problem = problem or (
                'A quote is never closed, or text follows it. Put the cell in quotes, and write "" for a '
                "quote inside it."
            )
        if len(cells) > width and not self._is_padded(record):
            remedy = "Put quotes around a cell that holds" if self._is_csv else "Remove the extra"
            problem = problem or (
                f"It has {len(cells)} cells and the header has {width}. {remedy} {self._delimiter!r}."
            )
            cells = [*cells[: width - 1], self._delimiter.join(cells[width - 1 :])]
        elif len(cells) <= self._column and record.filled:
            problem = problem or f"It has {len(cells)} of the header's {width} cells. Add the missing ones."
        cells = cells[:width] + [""] * (width - len(cells))
        return Row(record.line, cells, cells[self._column].lstrip(BYTE_ORDER_MARK), problem)

    def _is_padded(self, record: Record) -> bool:
        """Tell whether the cells beyond the header come from spare delimiters, not from commas in text."""
        if record.filled > self._width:
            return False
        splits_prose = self._delimiter != "\t" and not self._is_spaced
        if splits_prose and any(cell.startswith(" ") for cell in record.cells[1 : record.filled]):
            return False
        return len(record.cells) <= self._usual_cells or record.filled <= self._column + 1

    def _without_spaces(self, record: Record) -> Record:
        """Split a record again if a space after each delimiter hid its quotes from `csv.reader`."""
        cells = record.cells
        is_hidden = any(cell.startswith(" ") and cell.lstrip(" ").startswith('"') for cell in cells[1:])
        if is_hidden and (self._is_spaced or (len(cells) > self._width and cells[1].startswith(" "))):
            reader = csv.reader([record.typed], delimiter=self._delimiter, skipinitialspace=True, strict=True)
            with suppress(csv.Error):
                return Record(record.lines, next(reader))
        return record


def _holds_quotes_as_text(cell: str) -> bool:
    """Tell whether a cell's quotes read as prose, as in `"No" he said`: in pairs, and not around it all."""
    return cell.count('"') % 2 == 0 and not (cell.startswith('"') and cell.endswith('"'))

"""CSV and TSV as spreadsheets save them: finding the delimiter and the header, and surviving bad rows."""

from __future__ import annotations

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from seq2onnx.errors import InputError, notify
from seq2onnx.jobs.lines import MAX_ROW_CHARACTERS, InputFile, Line
from seq2onnx.jobs.rows import Row, Sheet, find_column, fold

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30  # rows that are not blank
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 300, 1 << 20


@dataclass(frozen=True)
class _Record:
    line: int
    cells: list[str]
    typed: str
    problem: str | None

    @property
    def is_blank(self) -> bool:
        return not any(cell.strip() for cell in self.cells)


@dataclass(frozen=True)
class _Header:
    record: _Record
    delimiter: str
    rows_above: int
    heads_table: bool  # it has several columns, and most rows below it have as many


def read_table(file: InputFile, column: str | None, usual_delimiter: str) -> Sheet:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    header = _find_header(file, column, usual_delimiter)
    names, line = header.record.cells, header.record.line
    index = find_column(names, column, file.path)
    if header.rows_above:
        notify(f"The header of {file.path} is on line {line}. The lines above it are left out.")
    elif column is None:
        notify(
            f"{names[index][:40]!r} on line {line} of {file.path} is taken for the header. If it is, pass it "
            "as --column. If there is no header, rename the file to end in .txt."
        )

    def rows() -> Iterator[Row]:
        for record in _records(file.lines(), header.delimiter):
            if record.line > line:
                yield _row(record, len(names), index, header.delimiter)

    return Sheet(names, names[index], rows, header.delimiter)


def _find_header(file: InputFile, column: str | None, usual_delimiter: str) -> _Header:
    sample = list(_sample(file))
    delimiters = dict.fromkeys(usual_delimiter + _DELIMITERS)
    headers = [header for delimiter in delimiters for header in _possible_headers(sample, delimiter)]
    if not headers:
        raise InputError(f"{file.path} is empty. A table needs a header row that names its columns.")
    if column is not None:
        headers = [header for header in headers if fold(column) in map(fold, header.record.cells)] or headers
    # A title may repeat a column's name, but it does not have the shape of the rows below it.
    return min(headers, key=lambda header: (not header.heads_table, header.record.line))


def _sample(file: InputFile) -> Iterator[Line]:
    size = 0
    for line in islice(file.lines(), _SAMPLE_LINES):
        yield line
        size += len(line.text)
        if size > _SAMPLE_CHARACTERS:
            return


def _possible_headers(sample: list[Line], delimiter: str) -> Iterator[_Header]:
    records = [record for record in _records(sample, delimiter) if not record.is_blank]
    for position, record in enumerate(records[:_HEADER_WITHIN]):
        width, below = len(record.cells), records[position + 1 :]
        alike = sum(len(other.cells) == width or _filled(other.cells) == width for other in below)
        is_backed = 2 * alike >= len(below) and (bool(below) or not position)
        yield _Header(record, delimiter, position, _filled(record.cells) > 1 and is_backed)


def _filled(cells: list[str]) -> int:
    """How many cells there are without the blank ones at the end."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)


def _records(lines: Iterable[Line], delimiter: str) -> Iterator[_Record]:
    """Unlike `csv.reader` alone, this does not let a stray quote swallow the rows after it."""
    source, again = iter(lines), deque[Line]()
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        size = 0
        while size < MAX_ROW_CHARACTERS and (line := again.popleft() if again else next(source, None)):
            taken.append(line)
            size += len(line.text)
            yield line.text

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(feed(), delimiter=delimiter, strict=True), None)
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            yield _unquoted(taken[0], delimiter)
            continue
        if cells is None:
            return
        problem = next((line.problem for line in taken if line.problem), None)
        yield _Record(taken[0].number, cells, "".join(line.text for line in taken).rstrip("\r\n"), problem)


def _unquoted(line: Line, delimiter: str) -> _Record:
    """A line whose quotes break the rules. Many TSV writers never quote, so there they are plain text."""
    typed, problem = line.text.rstrip("\r\n"), line.problem
    if delimiter != "\t" and typed.count('"') % 2:
        problem = problem or 'A quote is never closed. Close it, and write a quote inside a cell as "".'
    return _Record(line.number, typed.split(delimiter), typed, problem)


def _row(record: _Record, width: int, column: int, delimiter: str) -> Row:
    cells, problem = record.cells, record.problem
    if _filled(cells) > width:
        # One column has nothing to delimit. Otherwise, a space before a quote may have hidden the quote.
        spaced = csv.reader(record.typed.splitlines(True), delimiter=delimiter, skipinitialspace=True)
        retried = [record.typed] if width == 1 else next(spaced)
        if _filled(retried) <= width:
            cells = retried
        else:
            problem = problem or (
                f"It has {_filled(cells)} cells and the header has {width}. "
                f"Put quotes around a cell that holds {delimiter!r}."
            )
            cells = [*cells[: width - 1], delimiter.join(cells[width - 1 :])]
    elif len(cells) <= column and not record.is_blank:
        problem = problem or f"It has {len(cells)} of the header's {width} cells. Add the missing ones."
    cells = cells[:width] + [""] * (width - len(cells))
    return Row(record.line, cells, cells[column], problem)

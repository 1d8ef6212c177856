"""Finds a table's delimiter and its header, which may stand below a title."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from seq2onnx.errors import InputError
from seq2onnx.jobs.lines import InputFile, Line
from seq2onnx.jobs.rows import fold
from seq2onnx.jobs.tables.records import Record, csv_records

HEADER_WITHIN = 30  # rows that are not blank
SAMPLE_LINES = 300

DELIMITERS = ",;\t|"
EXCELS_HINT = re.compile(r"sep=.\r?\n?")
_SAMPLE_CHARACTERS = 1 << 20
# A number, what follows a comma in a sentence, or a sentence's end.
_NOT_A_NAME = re.compile(r"\A[-+]?[\d.,]+\Z|\A \S|\w\w[.!?]\Z")


@dataclass(frozen=True)
class Header:
    """A row that may be a table's header, as one delimiter splits it, with the rows below it."""

    record: Record
    delimiter: str
    rows_above: int
    below: list[Record]  # the next few rows that are not blank

    @property
    def width(self) -> int:
        """The number of columns in a candidate header row."""
        return len(self.record.cells)

    @property
    def holds_rows(self) -> bool:
        """Whether a candidate header has several columns, and most rows below it have no more cells.

        Rows may have fewer, since some programs omit empty last cells.
        """
        return self._is_backed(sum(row.filled <= self.width for row in self.below))

    @property
    def matches_rows(self) -> bool:
        """Whether a candidate header has several columns, and most rows below it have just as many."""
        return self._is_backed(sum(self.width in (len(row.cells), row.filled) for row in self.below))

    @property
    def reads_as_names(self) -> bool:
        """Whether a row's cells look like column names, and not like numbers, prose or repeated values."""
        cells = self.record.cells
        # Joining files repeats the whole header. Otherwise, what recurs in a column is a value.
        others = (row.cells for row in self.below if row.cells != cells)
        recurs = any(name and name == cell for row in others for name, cell in zip(cells, row, strict=False))
        return not recurs and not any(map(_NOT_A_NAME.search, cells))

    def _is_backed(self, rows: int) -> bool:
        has_support = 2 * rows >= len(self.below) if self.below else not self.rows_above
        return self.record.filled > 1 and has_support


def find_header(file: InputFile, column: str | None, usual_delimiter: str) -> Header:
    """Find a text table's header and delimiter, by trying each delimiter on the first lines."""
    sample = list(_sample(file))
    rows: list[Header] = []
    for delimiter in dict.fromkeys(usual_delimiter + DELIMITERS):
        rows += header_candidates(csv_records(sample, delimiter), delimiter)
    if not rows:
        raise InputError(f"{file.path} is empty. A table needs a header row that names its columns.")
    return choose_header(sorted(rows, key=lambda row: row.record.line), column)


def choose_header(rows: list[Header], column: str | None) -> Header:
    """Choose the first row that names `column`, or else the row whose names the user should be shown."""
    named = [row for row in rows if column is not None and fold(column) in map(fold, row.record.cells)]
    if not named:
        return _likeliest(rows)
    first = next((row for row in named if row.record.line == named[0].record.line and row.holds_rows), None)
    if first is None:
        # A title may repeat a column's name, but it does not have the shape of the rows below it.
        return next((row for row in named if row.matches_rows and row.reads_as_names), named[0])
    if first.reads_as_names:
        return first
    # The name may be a value, in a table that has no such column.
    above = (row for row in rows if row.delimiter == first.delimiter and row.rows_above < first.rows_above)
    return next((row for row in above if row.record.filled >= first.width and row.reads_as_names), first)


def _likeliest(rows: list[Header]) -> Header:
    """Choose the row that looks most like a header. Sentences that commas split do not count as names."""
    top = [row for row in rows if row.record.line == rows[0].record.line]
    tables = [row for row in top if row.holds_rows and row.reads_as_names]
    tables += [row for row in rows if row.matches_rows and row.reads_as_names]
    tables += [row for row in top if row.matches_rows]
    return tables[0] if tables else top[0]


def _sample(file: InputFile) -> Iterator[Line]:
    size = 0
    for line in islice(file.lines(), SAMPLE_LINES):
        if line.number > 1 or not EXCELS_HINT.fullmatch(line.text):
            yield line
        size += len(line.text)
        if size > _SAMPLE_CHARACTERS:
            return


def header_candidates(sample: Iterable[Record], delimiter: str) -> Iterator[Header]:
    """Yield each of the first filled rows as a possible header."""
    records = [record for record in sample if record.filled]
    for position, record in enumerate(records[:HEADER_WITHIN]):
        yield Header(record, delimiter, position, records[position + 1 :])

"""Decides, once for a file, whether its quotes are CSV's or part of the text.

A corpus is joined with tabs and never quotes, while a spreadsheet quotes by rule. So the question is whether
any such rule explains every quote in the file.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from seq2onnx.jobs.tables.header import DELIMITERS
from seq2onnx.jobs.tables.records import Record, without_break

# Writers of these always quote by CSV's rules, unless there is one column and so nothing to delimit.
_CSV_DELIMITERS = ",;"
# The cells that writers quote: Python's and pandas', Excel's in each locale, and our own TSV's. The key is
# the delimiter and whether there is only one column, in which an empty cell is quoted too.
_RULES = {
    (delimiter, is_single): [
        re.compile(f"{more}|[{delimiter}\r\n]" + (r"|\A\Z" if is_single else ""))
        for more in ('"', '[",]', '[";]', '[",;]', r'\A"')
    ]
    for delimiter in DELIMITERS
    for is_single in (False, True)
}


class Quoting(NamedTuple):
    """The verdict on whether a table's quotes are CSV's or part of its text."""

    is_csv: bool
    needs_quotes: re.Pattern[str] | None = None  # the rule that the file follows, if it shows one
    doubtful_line: int | None = None  # a row that reads well the other way too


def decide_quoting(header: Record, rows: Iterable[Record], delimiter: str) -> Quoting:
    """Decide how a table uses quotes, from its records as CSV's rules read them."""
    width = len(header.cells)
    if width > 1 and delimiter in _CSV_DELIMITERS:
        return Quoting(True)
    rules = _RULES[delimiter, width == 1]
    if not header.breaks_quoting and any(_quoted(header)):
        return Quoting(True, rules[0])
    evidence = _Evidence(delimiter, width, rules, _line_break(header.lines[0].text))
    for row in chain([header], rows):
        evidence.add(row)
    return evidence.verdict()


@dataclass
class _Evidence:
    """Counts the signs for and against CSV quoting in a table's rows."""

    delimiter: str
    width: int
    rules: list[re.Pattern[str]]  # those that explain every row so far
    line_break: str
    first_quoted: int | None = None
    quoted: int = 0  # cells in quotes
    doubled: int = 0  # of those, the ones with words and a doubled quote
    needed: int = 0  # rows that make sense only as CSV
    spanning: int = 0  # rows whose lines would each be a row too
    broken: int = 0  # rows that make no sense as CSV
    bare: int = 0  # cells that hold a quote and are not in quotes

    def add(self, row: Record) -> None:
        """Count one row's evidence for and against CSV quoting, and drop the quoting rules it contradicts."""
        if row.breaks_quoting:
            self.broken += 1
            self.rules = []
            return
        if '"' not in (text := row.lines[0].text):
            for mark in _CSV_DELIMITERS:
                if mark in text:
                    self.rules = [rule for rule in self.rules if not rule.search(mark)]
            return
        flags = list(_quoted(row))
        for cell, is_quoted in zip(row.cells, flags, strict=True):
            # A stray CR is left bare by some writers, and by a plain join.
            if is_quoted or "\r" not in cell:
                self.rules = [rule for rule in self.rules if bool(rule.search(cell)) == is_quoted]
            self.quoted += is_quoted
            self.doubled += is_quoted and '"' in cell and any(map(str.isalnum, cell))
            self.bare += not is_quoted and '"' in cell
        if any(flags):
            self.first_quoted = self.first_quoted or row.line
            self._add_shape(row)

    def _add_shape(self, row: Record) -> None:
        lines = [line.text for line in row.lines if without_break(line.text)]
        fits_as_text = all(line.count(self.delimiter) == self.width - 1 for line in lines) and all(
            _line_break(line.text) == self.line_break for line in row.lines[:-1]
        )
        if len(row.cells) == self.width:
            self.needed += not fits_as_text
            self.spanning += fits_as_text and len(row.lines) > 1
        elif fits_as_text:
            self.broken += 1
            self.rules = []

    def verdict(self) -> Quoting:
        """Decide from the counted evidence whether a table's quotes are CSV quoting or literal text."""
        against, support = self.broken + self.bare, self.needed + self.doubled
        if not self.quoted:
            return Quoting(is_csv=not against)
        if self.delimiter in _CSV_DELIMITERS:
            is_csv = self.quoted >= against
            is_clear = not against if is_csv else not support
        elif not self.rules:  # typed by hand, or edited since it was saved
            is_csv = support > against and bool(self.needed or not against)
            is_clear = not is_csv and (not support or support < against)
        elif support:
            is_csv, is_clear = True, bool(self.needed or not self.bare)
        elif self.spanning:
            is_csv, is_clear = self.width == 1, False
        else:
            # Excel alone quotes a cell for its commas, and it ends no line with a bare LF.
            only_excel = all(rule.search(_CSV_DELIMITERS) for rule in self.rules)
            is_csv, is_clear = not only_excel or self.line_break != "\n", False
        rule = (self.rules or _RULES[self.delimiter, self.width == 1])[0]
        return Quoting(is_csv, rule if is_csv else None, None if is_clear else self.first_quoted)


def _quoted(record: Record) -> Iterator[bool]:
    """Yield whether each of a record's cells was in quotes, which `csv.reader` does not tell."""
    typed, position = record.typed, 0
    for cell in record.cells:
        is_quoted = typed.startswith('"', position)
        position += len(cell) + 1 + (2 + cell.count('"') if is_quoted else 0)
        yield is_quoted


def _line_break(text: str) -> str:
    return text[len(without_break(text)) :]

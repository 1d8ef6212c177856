"""Reads a glossary from a table of source terms and target terms."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from seq2onnx.errors import InputError, OptionError, notify
from seq2onnx.formats.textfiles import read_lines
from seq2onnx.jobs.glossary_header import Header
from seq2onnx.jobs.lines import Line
from seq2onnx.jobs.rows import format_of, listing
from seq2onnx.jobs.tables.header import EXCELS_HINT, HEADER_WITHIN
from seq2onnx.jobs.tables.records import Record, csv_records

_DELIMITERS = "\t;|,"  # where several fit, the one that terms are least likely to hold comes first


class _Row(NamedTuple):
    """One row of a glossary file."""

    line: int
    cells: list[str]
    problems: Mapping[int, str]  # by column index

    @property
    def filled(self) -> list[int]:
        return [index for index, cell in enumerate(self.cells) if cell.strip() or index in self.problems]

    def cell(self, index: int) -> str:
        return self.cells[index].strip() if index < len(self.cells) else ""


def read_glossary(
    path: Path, src_lang: str | None = None, tgt_lang: str | None = None
) -> list[tuple[str, str]]:
    """Read the pairs of source and target terms. The languages choose among the columns of a header."""
    rows, delimiter = _read_rows(path)
    first = next((row for row in rows if len(row.filled) > 1), None)
    if first is None:
        raise InputError(
            f"{path} has no row of two columns. Give each row a source term and its target term."
        )
    if found := _find_header(rows, first, (src_lang, tgt_lang), path):
        first, header = found
        notify(f"Line {first.line} of {path} is taken for the header. The terms begin below it.")
        columns, rows = header.columns(path), [row for row in rows if row.line > first.line]
        named = set(first.filled)
    else:
        source, target, *_ = sorted({index for row in rows for index in row.filled})
        columns, named = (source, target), {source, target}
    if wider := [row for row in rows if not named.issuperset(row.filled)]:
        if delimiter not in (None, "\t"):
            _refuse_split_terms(wider, path)
        notify(
            f"{path} has more than two columns, as on line {wider[0].line}. Terms are read from column "
            f"{columns[0] + 1} and their targets from column {columns[1] + 1}."
        )
    if not (pairs := _pairs(rows, columns, len(named) > 2, path)):
        raise InputError(f"{path} has a header and no terms. Add some below it.")
    return pairs


def _read_rows(path: Path) -> tuple[list[_Row], str | None]:
    """Return the rows that are not blank, and the delimiter of a text file."""
    try:
        kind = format_of(path)
    except OptionError:
        kind = None
    if kind in (None, "jsonl", "parquet"):
        raise OptionError(f"{path} is a {path.suffix} file. Save the glossary as .csv, .tsv or .xlsx.")
    if kind == "xlsx":
        from seq2onnx.jobs.workbooks.reading import read_first_table

        rows = [_Row(row.line, row.cells, problems) for row, problems in read_first_table(path)]
        return [row for row in rows if row.filled], None
    numbered = enumerate(read_lines(path), 1)
    lines = [Line(number, text + "\n", None) for number, text in numbered if not EXCELS_HINT.fullmatch(text)]
    readings = {each: [row for row in csv_records(lines, each) if row.filled] for each in _DELIMITERS}
    delimiter = max(readings, key=lambda each: _fit(readings[each]))
    return [_Row(record.line, record.cells, {}) for record in readings[delimiter]], delimiter


def _fit(records: list[Record]) -> tuple[int, int]:
    """Score a candidate delimiter by how many rows it splits, and lower if spaces follow it as in prose."""
    split = [record for record in records if record.filled > 1]
    return len(split), -sum(record.cells[1].startswith(" ") for record in split)


def _find_header(
    rows: list[_Row], first: _Row, languages: tuple[str | None, str | None], path: Path
) -> tuple[_Row, Header] | None:
    """Find the header: the first row of several cells, or a later one that a blank row parts from a title."""
    top = rows[:HEADER_WITHIN]
    after_gap = next((row for above, row in pairwise(top) if row.line > above.line + 1), first)
    for row in (first, after_gap):
        if (header := Header(row.cells, *languages)).is_likely:
            return row, header
    if Header(first.cells, *languages).is_possible:
        notify(
            f"Line {first.line} of {path} is taken for a term, though it could be a header. To leave no "
            "doubt, make the first row source,target."
        )
    return None


def _refuse_split_terms(rows: list[_Row], path: Path) -> None:
    """Refuse a row such as `bridge,Brücke, steinern`, whose last cell is no note but the rest of a term."""
    for row in rows:
        spaced = [row.cells[index].startswith(" ") for index in row.filled[1:]]
        if any(spaced) and not all(spaced):
            raise InputError(
                f"Line {row.line} of {path} has the cells {listing(row.cells)}. If the separator is part of "
                "a term, put that term in quotes. If not, remove the space after it."
            )


def _pairs(
    rows: list[_Row], columns: tuple[int, int], allows_gaps: bool, path: Path
) -> list[tuple[str, str]]:
    """Return each glossary row's source and target term. With `allows_gaps`, incomplete rows are skipped."""
    pairs, gaps = [], []
    for row in rows:
        if problem := next((row.problems[index] for index in columns if index in row.problems), None):
            raise InputError(f"Line {row.line} of {path} cannot be read. {problem}")
        source, target = map(row.cell, columns)
        if source and target:
            pairs.append((source, target))
        elif allows_gaps:
            gaps.append(row.line)
        else:
            raise InputError(
                f"Line {row.line} of {path} is {', '.join(map(row.cell, row.filled))[:80]!r}, not a source "
                "term and a target term. Mend or remove it."
            )
    if gaps:
        notify(
            f"{path} has rows that lack a term or its target ({len(gaps):,}, from line {gaps[0]}). "
            "They are left out."
        )
    return pairs

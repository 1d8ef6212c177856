"""Splits lines into cells, with quotes read either as CSV's or as text."""

from __future__ import annotations

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from seq2onnx.jobs.lines import MAX_ROW_CHARACTERS, Line


@dataclass(frozen=True, slots=True)
class Record:
    """One row of the file, which a quoted cell may spread over several lines."""

    lines: list[Line]
    cells: list[str]
    breaks_quoting: bool = False  # then the cells are as typed

    @property
    def line(self) -> int:
        """The number of the record's first line."""
        return self.lines[0].number

    @property
    def typed(self) -> str:
        """The record's text as it stands in the file, without the last line ending."""
        return without_break("".join(line.text for line in self.lines))

    @property
    def problem(self) -> str | None:
        """The error message for a CSV record's first damaged line, or None if no line is damaged."""
        return next((line.problem for line in self.lines if line.problem), None)

    @property
    def filled(self) -> int:
        """The number of cells, without the blank ones at the end."""
        count = len(self.cells)
        while count and not self.cells[count - 1].strip():
            count -= 1
        return count


def without_break(text: str) -> str:
    """Remove one line ending from the end of a text."""
    return text.removesuffix("\n").removesuffix("\r")


def plain_records(lines: Iterable[Line], delimiter: str) -> Iterator[Record]:
    """Split each line at every delimiter, and treat quotes as text."""
    return (Record([line], without_break(line.text).split(delimiter)) for line in lines)


def csv_records(lines: Iterable[Line], delimiter: str) -> Iterator[Record]:
    """Split lines by CSV's rules. Unlike `csv.reader` alone, a stray quote does not swallow later rows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    source, again = iter(lines), deque[Line]()

    def feed(taken: list[Line]) -> Iterator[str]:
        size = 0
        while size < MAX_ROW_CHARACTERS and (line := again.popleft() if again else next(source, None)):
            taken.append(line)
            size += len(line.text)
            yield line.text
            if again:  # a quote left open here has failed on the next lines already, so retrying is wasted
                return

    while True:
        taken: list[Line] = []
        try:
            cells = next(csv.reader(feed(taken), delimiter=delimiter, strict=True), None)
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            typed = without_break(taken[0].text)
            yield Record(taken[:1], typed.split(delimiter), breaks_quoting='"' in typed)
            continue
        if cells is None:
            return
        yield Record(taken, cells)


def join_stray_returns(lines: Iterable[Line], delimiter: str, width: int) -> Iterator[Line]:
    """Rejoin the lines that a lone CR split, where the parts together have the width of one row."""
    parts: list[Line] = []
    delimiters = size = 0
    for line in lines:
        parts.append(line)
        delimiters, size = delimiters + line.text.count(delimiter), size + len(line.text)
        if line.text.endswith("\r") and delimiters < width and size < MAX_ROW_CHARACTERS:
            continue
        if len(parts) > 1 and delimiters == width - 1:
            whole = Record(parts, [])
            parts = [Line(whole.line, "".join(part.text for part in parts), whole.problem)]
        yield from parts
        parts, delimiters, size = [], 0, 0
    yield from parts

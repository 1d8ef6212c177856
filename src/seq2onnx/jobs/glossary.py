"""Reading a glossary from a table of two columns: source terms and target terms."""

from __future__ import annotations

import re
from pathlib import Path

from seq2onnx.errors import InputError, notify
from seq2onnx.jobs.lines import Line, open_input
from seq2onnx.jobs.rows import fold
from seq2onnx.jobs.tables.header import DELIMITERS, EXCELS_HINT
from seq2onnx.jobs.tables.records import Record, csv_records

# A glossary often has no header, so its first row is taken for one only if both cells read as one of these.
_HEADING = re.compile(
    r"(source|target|src|tgt|from|to|term|original|translat\w+)([ _-]?(term|text|language|word))?s?"
    r"|[a-z]{2}([-_][a-z]{2,4})?|[a-z]{3}_[a-z]{4}|eng|deu|fra|spa"
    r"|english|german|deutsch|french|français|spanish|español|italian|portuguese|dutch|polish|romanian|russian"
    r"|ukrainian|turkish|arabic|hindi|chinese|japanese|korean"
)
_TARGET_HEADINGS = ("target", "tgt", "to", "translat")


def read_glossary(path: Path) -> list[tuple[str, str]]:
    lines = [line for line in open_input(path, None).lines() if not EXCELS_HINT.fullmatch(line.text)]
    delimiter = max("\t" + DELIMITERS, key=lambda each: sum(row.filled == 2 for row in _rows(lines, each)))
    rows = _rows(lines, delimiter)
    header = next((at for at, row in enumerate(rows) if row.filled > 1), None)
    if header is None:
        raise InputError(
            f"{path} has no row of two columns. Give each row a source term and its target term."
        )
    is_reversed = False
    if all(_HEADING.fullmatch(fold(cell)) for cell in rows[header].cells[:2]):
        notify(f"Line {rows[header].line} of {path} is taken for the header. The terms begin below it.")
        is_reversed = fold(rows[header].cells[0]).startswith(_TARGET_HEADINGS)
        rows = rows[header + 1 :]
    if not rows:
        raise InputError(f"{path} has a header and no terms. Add some below it.")
    pairs = [_pair(row, path) for row in rows]
    return [(source, target) for target, source in pairs] if is_reversed else pairs


def _rows(lines: list[Line], delimiter: str) -> list[Record]:
    return [row for row in csv_records(lines, delimiter) if row.filled]


def _pair(row: Record, path: Path) -> tuple[str, str]:
    if row.problem:
        raise InputError(f"Line {row.line} of {path} cannot be read. {row.problem}")
    if row.filled != 2 or not row.cells[0].strip():
        raise InputError(
            f"Line {row.line} of {path} is {row.typed[:80]!r}, not a source term and a target term. "
            "Mend or remove it, and quote a term that holds the separator."
        )
    return row.cells[0], row.cells[1]

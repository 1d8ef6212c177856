"""Makes a resumed job read its input as the stopped job did, so that no row is repeated or left out."""

from __future__ import annotations

from itertools import islice
from pathlib import Path

from seq2onnx.errors import notify
from seq2onnx.formats.encodings import is_certain
from seq2onnx.jobs.output import record_of
from seq2onnx.jobs.rows import Sheet, fold
from seq2onnx.jobs.tables.header import HEADER_WITHIN


def recorded_encoding(output: Path) -> str | None:
    """Return the encoding that a stopped job read its input in, since another release may guess otherwise."""
    record = record_of(output)
    if record is None or not isinstance(encoding := record.job.options.get("encoding"), str):
        return None
    if not is_certain(encoding) and not record.done.finished:
        notify(
            f"The job goes on reading its input as {encoding}. If that is wrong, pass --encoding, and "
            "--overwrite instead of --resume."
        )
    return encoding


def version_1_misread(sheet: Sheet, rows_done: int) -> bool:
    """Tell whether a release that wrote format version 1 may have split or counted these rows wrongly.

    They took any quote for CSV's, any CR for a line's end, and a short row with the column's name for the
    header.
    """
    if sheet.delimiter is None:
        return False
    for number, row in enumerate(islice(sheet.rows(), max(rows_done, HEADER_WITHIN))):
        if number < HEADER_WITHIN and not row.cells[-1] and fold(sheet.column) in map(fold, row.cells):
            return True
        for cell in row.cells if number < rows_done else ():
            has_stray_return = sheet.delimiter == "\t" and "\r" in cell and "\r\n" not in cell
            if has_stray_return or (sheet.is_unquoted and cell.startswith('"')):
                return True
    return False

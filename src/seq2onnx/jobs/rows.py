"""Defines the rows and sheets that every input format is read into, and finds a column by name."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO, Literal

from seq2onnx.errors import OptionError, Seq2OnnxError

Format = Literal["text", "csv", "tsv", "jsonl", "parquet", "xlsx"]
Results = Iterator[str | None]  # one for each row, and None for a row that failed

# The formats that are not text, with the library that each needs.
BINARY_FORMATS = {"parquet": "pyarrow", "xlsx": "openpyxl"}

_FORMATS: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".xlsx": "xlsx",
}
# Any other extension means text, because corpora are named like news.en and news.de.
_NOT_TEXT = {".xls", ".xlsm", ".xlsb", ".ods", ".docx", ".pdf", ".gz", ".bz2", ".xz", ".zip", ".json"}
_NAMES_LISTED = 20


@dataclass(slots=True)
class Row:
    """One row of a job's input, with the text to generate from or the reason that it has none."""

    line: int  # where it starts in the file, from 1
    cells: list[str]  # as typed, one for each of the sheet's names
    text: str = ""
    problem: str | None = None
    json: str | None = None  # a JSON Lines row as typed, which stands in for `cells`
    values: Sequence[object] | None = None  # the cells with their types, in a format that has types


@dataclass(frozen=True)
class Sheet:
    """An opened input of any format: its column names, the column to read, and a source of its rows."""

    names: list[str]
    column: str
    rows: Callable[[], Iterator[Row]]
    delimiter: str | None = None
    is_unquoted: bool = False  # a table whose quotes are part of its text
    needs_quotes: re.Pattern[str] | None = None  # the cells that a quoted table's writer quoted, if it shows
    last_row: int | None = None  # in a format that has rows and no lines
    # Writes the input again in its own format, with a new column of this name.
    copy_with: Callable[[str, Results, BinaryIO], None] | None = None
    group_names: Sequence[str] = ()  # the top level of column names that have several levels


def format_of(path: Path) -> Format:
    """Return the format that a file's extension names, and refuse one that jobs cannot use."""
    suffix = path.suffix.lower()
    if suffix in _NOT_TEXT:
        document = f" To translate it as a document, make both files {suffix}, without --column or --format."
        hint = document if suffix in (".docx", ".json") else ""
        raise OptionError(
            f"{path} is a {suffix} file. File jobs read and write .csv, .tsv, .xlsx, .parquet, .jsonl (a "
            f"JSON object on each line) and plain text, so use one of those.{hint}"
        )
    kind = _FORMATS.get(suffix, "text")
    if kind in BINARY_FORMATS and not find_spec(BINARY_FORMATS[kind]):
        raise Seq2OnnxError(f"{path} needs {BINARY_FORMATS[kind]}. Run: pip install 'seq2onnx[tables]'")
    return kind


def is_table(path: Path) -> bool:
    """Tell whether a file's extension names a format that has columns."""
    return path.suffix.lower() in _FORMATS


def distinct(names: list[str]) -> list[str]:
    """Add a number to each repeated name, since a table may repeat a name and a JSON object cannot."""
    keys: dict[str, None] = {}
    copies: dict[str, int] = {}
    for name in names:
        key = name
        while key in keys:
            copies[name] = copies.get(name, 1) + 1
            key = f"{name}_{copies[name]}"
        keys[key] = None
    return list(keys)


def fold(name: str) -> str:
    """Normalize a column's name for comparison, by removing its letter case and stray spaces."""
    visible = unicodedata.normalize("NFKC", name).replace("\u200b", "").replace("\ufeff", "")
    return " ".join(visible.split()).casefold()


def listing(names: Sequence[str]) -> str:
    """Join the first few column names, quoted, for an error message."""
    more = ", ..." if len(names) > _NAMES_LISTED else ""
    return ", ".join(repr(name[:60]) for name in names[:_NAMES_LISTED]) + more


def find_column(names: Sequence[str], wanted: str | None, path: Path) -> int:
    """Return the index of the wanted column, or of the only named column if none is wanted."""
    if wanted is None:
        named = [index for index, name in enumerate(names) if name.strip()]
        if len(named) != 1:
            raise OptionError(f"{path} has several columns: {listing(names)}. Pick one with --column.")
        return named[0]
    found = [index for index, name in enumerate(names) if fold(name) == fold(wanted)]
    if len(found) > 1:
        exact = [index for index in found if names[index] == wanted]
        if len(exact) != 1:
            raise OptionError(f"{path} has {len(found)} columns named {wanted!r}. Rename all but one.")
        return exact[0]
    if not found:
        nearest = difflib.get_close_matches(fold(wanted), [fold(name) for name in names], n=1)
        remedy = f"Did you mean {nearest[0]!r}?" if nearest else "Pick one of them with --column."
        raise OptionError(f"{path} has no column {wanted!r}. Its columns are {listing(names)}. {remedy}")
    return found[0]

"""A worksheet's XML, into which a column is spliced with every other byte kept.

Saving through openpyxl would drop charts, shapes and the stored value of every formula.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple
from xml.parsers import expat
from xml.sax.saxutils import escape

from openpyxl.utils import column_index_from_string, get_column_letter, range_boundaries

_BLOCK = 1 << 16
# What XML cannot hold or would change, and text that would be taken for the escape of such a character.
_NEEDS_ESCAPE = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_ESCAPED = re.compile("_x(00[01][0-9A-Fa-f]|005[Ff])_")


class _Tag(NamedTuple):
    name: str  # a closing tag's starts with a slash
    prefix: str
    attributes: dict[str, str]
    offset: int
    row: int  # this and the column are those of the last cell or row that began, from 1
    column: int


class Splice(NamedTuple):
    start: int
    end: int
    text: str


@dataclass
class Extent:
    """The cells that hold something. Those that only have a format do not count."""

    rows: int = 0
    columns: int = 0
    formulas: set[int] = field(default_factory=set)  # the rows whose input is a formula with no stored string


def measure(xml: IO[bytes], header_row: int, text_column: int) -> Extent:
    extent, is_string = Extent(), False
    for tag in _tags(xml):
        if tag.name in ("f", "v", "is"):
            extent.rows, extent.columns = max(extent.rows, tag.row), max(extent.columns, tag.column)
            if tag.name == "f" and tag.column == text_column and not is_string:
                extent.formulas.add(tag.row)
        elif tag.name == "c":
            is_string = tag.attributes.get("t") == "str"
        elif tag.name == "mergeCell":
            _, _, last_column, last_row = range_boundaries(tag.attributes["ref"])
            if last_row >= header_row:  # a merged cell would hide a result
                extent.columns = max(extent.columns, last_column)
    return extent


def new_column(
    xml: IO[bytes], extent: Extent, text_column: int, texts: Iterator[tuple[int, str]]
) -> Iterator[Splice]:
    """The edits that put each text after the last column, in its row and in the style of its input."""
    column, letter = extent.columns + 1, get_column_letter(extent.columns + 1)
    row, text = next(texts, (0, ""))
    style, start, dimension = "0", None, None
    for tag in _tags(xml):
        if dimension and tag.name != "/dimension":
            reference = f"A1:{letter}{extent.rows}"
            yield Splice(dimension.offset, tag.offset, f'<{dimension.prefix}dimension ref="{reference}"/>')
            dimension = None
        if tag.name == "dimension":
            dimension = tag
        elif tag.row != row:
            continue
        elif tag.name == "c" and tag.column == text_column:
            style = str(int(tag.attributes.get("s", 0)))
        elif tag.name == "c" and tag.column == column:  # an empty cell with a format, which is replaced
            start, style = tag.offset, str(int(tag.attributes.get("s", style)))
        elif tag.name == "/row" or (tag.name == "c" and tag.column > column):
            yield Splice(start or tag.offset, tag.offset, _cell(tag.prefix, f"{letter}{row}", style, text))
            (row, text), style, start = next(texts, (0, "")), "0", None


def copy_spliced(xml: IO[bytes], splices: Iterator[Splice], target: IO[bytes]) -> None:
    position = 0
    for start, end, text in splices:
        while position < start and (block := xml.read(min(_BLOCK, start - position))):
            position += target.write(block)
        position += len(xml.read(end - start))
        target.write(text.encode("ascii", "xmlcharrefreplace"))
    while block := xml.read(_BLOCK):
        target.write(block)


def escape_controls(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def unescape_controls(text: str) -> str:
    """Only controls, because openpyxl makes a shared string's literal _x0041_ look like an escape."""
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), text)


def _cell(prefix: str, reference: str, style: str, text: str) -> str:
    """An inline string is never a formula."""
    content = escape(escape_controls(text))
    string = f'<{prefix}is><{prefix}t xml:space="preserve">{content}</{prefix}t></{prefix}is>'
    return f'<{prefix}c r="{reference}" s="{style}" t="inlineStr">{string}</{prefix}c>'


def _tags(xml: IO[bytes]) -> Iterator[_Tag]:
    """The sheet's own elements, without the extensions that may reuse their names."""
    parser, found = expat.ParserCreate(), list[_Tag]()
    row = column = extensions = 0

    def add(qualified: str, attributes: dict[str, str] | None = None) -> None:
        nonlocal row, column, extensions
        name = qualified.rpartition(":")[2]
        if name in ("extLst", "AlternateContent", "oleObjects", "controls"):
            extensions += -1 if attributes is None else 1
        if extensions:
            return
        if attributes is not None and name == "row":
            previous, row, column = row, int(float(attributes.get("r", row + 1))), 0
            if row <= previous:
                raise ValueError(f"row {row} is out of order")
        elif attributes is not None and name == "c":
            letters = attributes.get("r", "").rstrip("0123456789")
            column = column_index_from_string(letters) if letters else column + 1
        prefix, name = qualified.removesuffix(name), f"/{name}" if attributes is None else name
        found.append(_Tag(name, prefix, attributes or {}, parser.CurrentByteIndex, row, column))

    parser.StartElementHandler = parser.EndElementHandler = add
    while block := xml.read(_BLOCK):
        if b"\0" in block:
            raise ValueError("a sheet is not UTF-8")
        parser.Parse(block)
        yield from found
        found.clear()
    parser.Parse(b"", True)
    yield from found

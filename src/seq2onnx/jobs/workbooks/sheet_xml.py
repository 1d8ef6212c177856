"""Measures a worksheet's XML, and splices a column into it while keeping every other byte.

Saving through openpyxl would drop charts, shapes and the stored value of every formula.
"""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import IO, NamedTuple
from xml.parsers import expat
from xml.sax.saxutils import escape, quoteattr

from openpyxl.utils import column_index_from_string, get_column_letter, range_boundaries

_BLOCK = 1 << 16
_TRUE = ("1", "true")
_XLSXWRITER = "124519"  # the version of Excel's calculation engine that XlsxWriter claims
_NARROWEST_WIDTH, _SHOWN_WIDTH = 2, "40"  # in characters
# What XML cannot hold or would change, and text that would be taken for the escape of such a character.
_NEEDS_ESCAPE = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_ESCAPED = re.compile("_x(00[01][0-9A-Fa-f]|005[Ff])_")


class _Tag(NamedTuple):
    """An opening or closing XML tag, with its place in the file and in the sheet."""

    name: str  # a closing tag's starts with a slash
    prefix: str
    attributes: dict[str, str]
    offset: int
    row: int  # this and the column are those of the last cell or row that began, from 1
    column: int
    text: str  # what stands between the previous tag and this one


class Splice(NamedTuple):
    """An edit that replaces a range of a file's bytes with new text."""

    start: int
    end: int
    text: str


@dataclass
class Extent:
    """The size of the part of a sheet that holds values, with its hidden rows and uncalculated formulas.

    Cells that only have a format do not count.
    """

    rows: int = 0
    columns: int = 0
    hidden_rows: list[int] = field(default_factory=list)
    # For each row that has formulas with no stored value, their columns.
    uncalculated: dict[int, set[int]] = field(default_factory=dict)


def has_placeholders(workbook_xml: IO[bytes]) -> bool:
    """Tell whether a workbook's writer calculated nothing, and stored a placeholder for each formula."""
    found = next((tag.attributes for tag in _tags(workbook_xml) if tag.name == "calcPr"), {})
    is_manual = found.get("calcId") == _XLSXWRITER and found.get("calcOnSave") == "0"
    return found.get("fullCalcOnLoad") in _TRUE or is_manual


def measure(xml: IO[bytes], header_row: int, placeholders: bool) -> Extent:
    """Find how many rows and columns of a worksheet hold values, by scanning its XML.

    With `placeholders`, a formula's stored 0 or empty string is no value.
    """
    extent = Extent()
    is_string, is_formula, value = False, False, None
    # By column, the last row of an array formula, which only its first cell holds.
    array_ends: dict[int, int] = {}
    for tag in _tags(xml):
        if tag.name in ("f", "v", "is"):
            extent.rows, extent.columns = max(extent.rows, tag.row), max(extent.columns, tag.column)
        if tag.name == "c":
            is_string, value = tag.attributes.get("t") == "str", None
            is_formula = tag.row <= array_ends.get(tag.column, 0)
        elif tag.name == "f":
            is_formula = True
            if tag.attributes.get("t") == "array" and "ref" in tag.attributes:
                first_column, _, last_column, last_row = range_boundaries(tag.attributes["ref"])
                array_ends.update(dict.fromkeys(range(first_column, last_column + 1), last_row))
        elif tag.name in ("/v", "/t"):
            value = tag.text
        elif tag.name == "/c" and is_formula:
            is_stored = value not in (None, "", "0") if placeholders else bool(value) or is_string
            if not is_stored:
                extent.uncalculated.setdefault(tag.row, set()).add(tag.column)
        elif tag.name == "row" and tag.attributes.get("hidden") in _TRUE:
            extent.hidden_rows.append(tag.row)
        elif tag.name == "mergeCell":
            _, _, last_column, last_row = range_boundaries(tag.attributes["ref"])
            if last_row >= header_row:  # a merged cell would hide a result
                extent.columns = max(extent.columns, last_column)
    return extent


def new_column(
    xml: IO[bytes], extent: Extent, text_column: int, texts: Iterator[tuple[int, str]]
) -> Iterator[Splice]:
    """Yield the XML edits that add a column of results to a worksheet, styled like the input column."""
    column, letter, tags = extent.columns + 1, get_column_letter(extent.columns + 1), _tags(xml)
    yield from _edit_head(tags, column, f"A1:{letter}{extent.rows}")
    row, text = next(texts, (0, ""))
    style, start = "0", None
    for tag in tags:
        if tag.row != row:
            continue
        if tag.name == "c" and tag.column == text_column:
            style = str(int(tag.attributes.get("s", 0)))
        elif tag.name == "c" and tag.column == column:  # an empty cell with a format, which is replaced
            start, style = tag.offset, str(int(tag.attributes.get("s", style)))
        elif tag.name == "/row" or (tag.name == "c" and tag.column > column):
            yield Splice(start or tag.offset, tag.offset, _cell(tag.prefix, f"{letter}{row}", style, text))
            (row, text), style, start = next(texts, (0, "")), "0", None


def copy_spliced(xml: IO[bytes], splices: Iterator[Splice], target: IO[bytes]) -> None:
    """Copy XML to `target`, and apply the edits, which come in order, on the way."""
    position = 0
    for start, end, text in splices:
        while position < start and (block := xml.read(min(_BLOCK, start - position))):
            position += target.write(block)
        position += len(xml.read(end - start))
        target.write(text.encode("ascii", "xmlcharrefreplace"))
    shutil.copyfileobj(xml, target)


def escape_controls(text: str) -> str:
    """Write the characters that XML cannot hold in Excel's escapes, such as _x0001_."""
    return _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def unescape_controls(text: str) -> str:
    """Turn Excel's escapes of control characters back into those characters.

    Other escapes stay, because openpyxl makes a shared string's literal _x0041_ look like one.
    """
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), text)


def _edit_head(tags: Iterator[_Tag], column: int, dimension: str) -> Iterator[Splice]:
    """Yield the XML edits that update a worksheet's declared size and make its new column visible."""
    head = []
    for tag in tags:
        head.append(tag)
        if tag.name == "sheetData":
            break
    sheet_format = next((tag.attributes for tag in head if tag.name == "sheetFormatPr"), {})
    default_width = sheet_format.get("defaultColWidth")
    needs_width = _is_too_narrow(default_width)
    shown = {"min": str(column), "max": str(column), "width": _SHOWN_WIDTH, "customWidth": "1"}
    # An element without children ends where the next one after its closing tag begins.
    for tag, following in pairwise(tag for tag in head if tag.name not in ("/dimension", "/col")):
        given, prefix = tag.attributes, tag.prefix
        if tag.name == "dimension":
            yield Splice(tag.offset, following.offset, _element(prefix, "dimension", {"ref": dimension}))
        elif tag.name == "col" and int(given["min"]) <= column <= int(given["max"]):
            needs_width = False
            if given.get("hidden") in _TRUE or _is_too_narrow(given.get("width", default_width)):
                ranges = [given | {"max": str(column - 1)}, shown, given | {"min": str(column + 1)}]
                kept = (each for each in ranges if int(each["min"]) <= int(each["max"]))
                elements = "".join(_element(prefix, "col", each) for each in kept)
                yield Splice(tag.offset, following.offset, elements)
        elif needs_width and (tag.name == "/cols" or (tag.name == "col" and int(given["min"]) > column)):
            needs_width = False
            yield Splice(tag.offset, tag.offset, _element(prefix, "col", shown))
    if needs_width:
        prefix, offset = head[-1].prefix, head[-1].offset
        yield Splice(offset, offset, f"<{prefix}cols>{_element(prefix, 'col', shown)}</{prefix}cols>")


def _is_too_narrow(width: str | None) -> bool:
    return width is not None and float(width) < _NARROWEST_WIDTH


def _element(prefix: str, name: str, attributes: dict[str, str]) -> str:
    listed = " ".join(f"{key}={quoteattr(value)}" for key, value in attributes.items())
    return f"<{prefix}{name} {listed}/>"


def _cell(prefix: str, reference: str, style: str, text: str) -> str:
    """Write the XML of a cell that holds an inline string, which is never taken for a formula."""
    content = escape(escape_controls(text))
    string = f'<{prefix}is><{prefix}t xml:space="preserve">{content}</{prefix}t></{prefix}is>'
    return f'<{prefix}c r="{reference}" s="{style}" t="inlineStr">{string}</{prefix}c>'


def _tags(xml: IO[bytes]) -> Iterator[_Tag]:
    """Yield the tags of a sheet's own elements, without those of extensions that may reuse their names."""
    parser, found, pieces = expat.ParserCreate(), list[_Tag](), list[str]()
    row = column = extensions = 0

    def add(qualified: str, attributes: dict[str, str] | None = None) -> None:
        nonlocal row, column, extensions
        name, text = qualified.rpartition(":")[2], "".join(pieces)
        pieces.clear()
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
        found.append(_Tag(name, prefix, attributes or {}, parser.CurrentByteIndex, row, column, text))

    parser.StartElementHandler = parser.EndElementHandler = add
    parser.CharacterDataHandler = pieces.append
    while block := xml.read(_BLOCK):
        if b"\0" in block:
            raise ValueError("a sheet is not UTF-8")
        parser.Parse(block)
        yield from found
        found.clear()
    parser.Parse(b"", True)
    yield from found

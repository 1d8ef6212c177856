"""Reads the paragraphs of a Word document. Every other part of its archive is copied as it is."""

import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import copy
from typing import NamedTuple

from seq2onnx.documents import xml
from seq2onnx.documents.segments import (
    MAX_CHARACTERS,
    Document,
    Kind,
    Mark,
    Piece,
    Quoted,
    Segment,
    Template,
    Text,
    Translations,
    joined,
    written,
)
from seq2onnx.documents.xml import Element
from seq2onnx.errors import InputError
from seq2onnx.formats.zip_files import check_compression

MAX_UNPACKED_BYTES = 200_000_000

_TEXT_PART = re.compile(r"word/(?:document|header|footer|footnotes|endnotes)\d*\.xml")
_WRAPPERS = {"w:hyperlink", "w:ins", "w:moveTo", "w:smartTag", "w:customXml", "w:sdt", "w:dir", "w:bdo"}
_WORDS = {"w:fldSimple", "w:sym", "w:ruby", "m:oMath"}
_BREAKS = {"w:br", "w:cr", "w:tab", "w:ptab"}
# These are written as text. Word works the empty ones out again, and they would not fit the new words.
_CHARACTERS = {
    "w:noBreakHyphen": "\u2011",
    "w:softHyphen": "",
    "w:proofErr": "",
    "w:lastRenderedPageBreak": "",
}
# Word cuts runs where these properties change, though the text looks the same.
_INVISIBLE = re.compile(r'<w:(?:lang|noProof)\b[^<>]*/>|<w:rFonts w:hint="\w+"/>|</?w:rPr/?>')
_MAIN_SHARE = 0.2  # of a paragraph's text, which its main format must have


class WordFile:
    """A .docx file's body, headers, footers, footnotes and endnotes."""

    def __init__(self, data: bytes) -> None:
        self._entries = _unpack(data)
        texts = {entry: part for entry, part in self._entries.items() if _TEXT_PART.fullmatch(entry.filename)}
        if not texts:
            raise InputError("It is an archive with no Word document inside. Save it as .docx.")
        if sum(map(len, texts.values())) > MAX_CHARACTERS:
            raise InputError(f"Its text unpacks to over {MAX_CHARACTERS / 1e6:.0f} MB of XML. Split it.")
        self._parts = {entry: _read_part(entry.filename, part) for entry, part in texts.items()}
        self.segments = Template(self._parts.values()).segments

    def write(self, translations: Translations) -> bytes:
        parts = {entry: part.write(translations).encode() for entry, part in self._parts.items()}
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            for entry, data in (self._entries | parts).items():
                archive.writestr(copy(entry), data)
        return file.getvalue()


def _unpack(data: bytes) -> dict[zipfile.ZipInfo, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = archive.infolist()
            if sum(entry.file_size for entry in entries) > MAX_UNPACKED_BYTES:
                raise InputError(f"It unpacks to over {MAX_UNPACKED_BYTES / 1e6:.0f} MB. Split it.")
            check_compression(entries)
            # Only with a size to read does zipfile stop unpacking at an entry's stated size.
            return {entry: archive.open(entry).read(entry.file_size + 1) for entry in entries}
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise InputError(
            f"It is damaged, encrypted or an old .doc file ({error}). Save it as .docx, without a password."
        ) from error


def _read_part(name: str, data: bytes) -> Template:
    try:
        if b"xmlns:w=" not in data:
            raise InputError("It is not XML as Word writes it. Open the document and save it again.")
        return _paragraphs(xml.parse(data.decode("utf-8-sig")))
    except (InputError, UnicodeError) as error:
        raise InputError(f"Its part {name} cannot be read. {error}") from error


def _paragraphs(element: Element) -> Template:
    """Make a document of an element, in which each paragraph is a segment."""

    def paragraph(each: Element) -> Document[str] | None:
        return Quoted(_Paragraph(each), each.source, str) if each.name == "w:p" else None

    return Template(element.parts(paragraph))


class _Item(NamedTuple):
    """An element among a paragraph's content, taken out of its run if it had one."""

    element: Element
    properties: str | None  # the run's, as XML


class _Span(NamedTuple):
    """Some of a paragraph's pieces, with their run properties if they are visible text."""

    pieces: Sequence[Piece]
    properties: str | None = None


class _Paragraph:
    """A paragraph as one segment, whose runs are made again around the translated words.

    A mark's source is its XML, and the run properties that an OPEN gives to the text after it.
    """

    def __init__(self, element: Element) -> None:
        self._opening, *pieces, self._closing = _wrapped(element)
        self._segment = Segment(joined(pieces))
        text_boxes = Template(piece.source[0] for piece in pieces if isinstance(piece, Mark))
        self.segments = [self._segment, *text_boxes.segments]

    def write(self, translations: Translations) -> str:
        pieces = translations.get(self._segment, self._segment.pieces)
        parts, formats = list[str](), list[str]()
        for piece in joined([self._opening, *pieces, self._closing]):
            if isinstance(piece, str):
                parts.append(f'<w:r>{formats[-1]}<w:t xml:space="preserve">{xml.escape(piece)}</w:t></w:r>')
                continue
            markup, properties = piece.source
            parts.append(written(markup, translations))
            if piece.kind is Kind.OPEN:
                formats.append(properties)
            elif piece.kind is Kind.CLOSE:
                formats.pop()
        return "".join(parts)


def _mark(kind: Kind, markup: str | Document[str] = "", properties: str = "", reads: str = "") -> Mark:
    return Mark(kind, (markup, properties), reads, is_ordered=kind is Kind.POINT)


def _wrapped(element: Element) -> list[Piece]:
    """Read a paragraph, or a link or other element that holds runs, as its content between two marks."""
    opening, closing, children = element.opening, element.closing, element.elements
    opening += "".join(child.source for child in children if child.name.endswith("Pr"))
    if content := element.find("w:sdtContent"):
        opening, closing, children = opening + content.opening, content.closing + closing, content.elements
    items = []
    for child in children:
        if child.name == "w:r":
            properties = found.source if (found := child.find("w:rPr")) else ""
            items += [_Item(each, properties) for each in child.elements if each.name != "w:rPr"]
        elif not child.name.endswith("Pr"):
            items.append(_Item(child, None))
    return _formatted(opening, list(_spans(items)), closing)


def _spans(items: Sequence[_Item]) -> Iterator[_Span]:
    """Read a paragraph's items. A field is a word, such as a page number, unless it is a link."""
    parts = [item.element.attributes.get("w:fldCharType") for item in items]
    ends, begun = {}, []
    for index, part in enumerate(parts):
        if part == "begin":
            begun.append(index)
        elif part == "end" and begun:  # a table of contents began in an earlier paragraph
            ends[begun.pop()] = index
    at = 0
    while at < len(items):
        end = ends.get(at, at)
        field, code = items[at : end + 1], parts[at : end + 1]
        is_link = "HYPERLINK" in _text(field, "w:instrText")
        if end == at:
            yield _span(items[at])
        elif is_link and list(filter(None, code)) == ["begin", "separate", "end"]:
            shown = code.index("separate") + 1
            yield _Span(_formatted(_runs(field[:shown]), list(_spans(field[shown:-1])), _runs(field[-1:])))
        else:
            yield _Span([_mark(Kind.WORD, _runs(field))])
        at = end + 1


def _text(items: Sequence[_Item], name: str) -> str:
    """Join the text inside those of the items that have this name."""
    children = (child for item in items if item.element.name == name for child in item.element.children)
    return "".join(child.plain for child in children if isinstance(child, Text))


def _span(item: _Item) -> _Span:
    element, name = item.element, item.element.name
    if name == "w:t" or name in _CHARACTERS:
        text = _CHARACTERS.get(name, _text([item], name).replace("\n", " "))
        return _Span([text], None if text in ("", " ") else item.properties)
    if name in _WRAPPERS or "HYPERLINK" in element.attributes.get("w:instr", ""):
        return _Span(_wrapped(element))
    kind = Kind.WORD if name in _WORDS else Kind.POINT
    return _Span([_mark(kind, _runs([item]), reads="\n" * (name in _BREAKS))])


def _runs(items: Sequence[_Item]) -> Template:
    """Put items back into runs. A drawing among them may hold a text box, which has paragraphs of its own."""
    parts: list[str | Document[str]] = []
    for element, properties in items:
        content = _paragraphs(element)
        parts += [content] if properties is None else [f"<w:r>{properties}", content, "</w:r>"]
    return Template(parts)


def _formatted(opening: str | Template, spans: Sequence[_Span], closing: str | Template) -> list[Piece]:
    """Put spans between two marks that give them their main format, and each other format in a pair."""
    lengths, spellings = Counter[str](), dict[str, str]()
    for pieces, properties in spans:
        if properties is not None:
            lengths[look := _INVISIBLE.sub("", properties)] += len(str(pieces[0]))
            spellings.setdefault(look, properties)
    least = _MAIN_SHARE * lengths.total()
    usual = [look for look, length in lengths.most_common() if length >= least]
    current = main = min(usual or lengths, key=lambda look: look.count("<"), default="")
    found: list[Piece] = [_mark(Kind.OPEN, opening, spellings.get(main, ""))]
    between: list[Piece] = []
    for pieces, properties in [*spans, _Span([], main)]:
        if properties is None:
            between += pieces
            continue
        if (look := _INVISIBLE.sub("", properties)) != current:
            found += [] if current == main else [_mark(Kind.CLOSE)]
            between += [] if look == main else [_mark(Kind.OPEN, properties=spellings[look])]
        found += [*between, *pieces]
        current, between = look, []
    return [*found, _mark(Kind.CLOSE, closing)]

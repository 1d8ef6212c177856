"""Reads XML into a tree that keeps its spelling. No entity is ever expanded or fetched."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from xml.parsers import expat

import regex

from seq2onnx.documents import html as html_format
from seq2onnx.documents.inline import (
    Item,
    Tag,
    attributes,
    kept,
    settled,
    text_items,
    translates,
    with_attributes,
)
from seq2onnx.documents.placeholders import TAG
from seq2onnx.documents.segments import Document, Kind, Mark, Quoted, Slot, Template, Text, check_depth
from seq2onnx.errors import InputError

_ENTITY = regex.compile(r"(&(?!(?:amp|lt|gt|quot|apos);)[^\W\d][\w.:-]*+;)")
_PROLOG = regex.compile(r"(?s)<\?xml\s|(?>\s++|<!--.*?-->|<\?.*?\?>)*+<!DOCTYPE")
_NAME = regex.compile(r"<([^\s/>!?]++)")
_BLANK_LINE_OR_ENTITY = regex.compile(rf"(\r?\n[ \t\r]*+\n[ \t\r\n]*+|{_ENTITY.pattern[1:-1]})")
_CDATA, _CDATA_END = "<![CDATA[", "]]>"

escape = html_format.escape


@dataclass(eq=False)
class Element:
    """An element as it was written. A child that is a string is a comment, a CDATA section or the like."""

    name: str
    opening: str
    line: int
    closing: str = ""  # none for <empty/>
    children: list[Element | Text | str] = field(default_factory=list)

    @property
    def attributes(self) -> dict[str, str]:
        return attributes(self.opening)

    @property
    def source(self) -> str:
        inner = (child if isinstance(child, str) else child.source for child in self.children)
        return "".join([self.opening, *inner, self.closing])

    @property
    def elements(self) -> list[Element]:
        return [child for child in self.children if isinstance(child, Element)]

    def find(self, name: str) -> Element | None:
        return next((child for child in self.elements if child.name == name), None)

    def parts(self, read: Callable[[Element], Document[str] | None]) -> Iterator[str | Document[str]]:
        """Yield the element's source, with a document in place of each element that `read` makes one of."""
        if document := read(self):
            yield document
            return
        yield self.opening
        for child in self.children:
            if isinstance(child, Element):
                yield from child.parts(read)
            else:
                yield child if isinstance(child, str) else child.source
        yield self.closing


# Tells what part an element plays in its sentence if it stays as it is, or None if its text is translated.
Atoms = Callable[[Element], Kind | None]


def parse(text: str) -> Element:
    """Parse a document or a fragment into a nameless element that opens with the prolog."""
    prolog, *tokens = _tokens(text)
    stack, line = [Element("", prolog, 1)], 1 + prolog.count("\n")
    for token in tokens:
        if token.startswith("</"):
            stack.pop().closing = token
        elif found := _NAME.match(token):
            stack[-1].children.append(element := Element(found[1], token, line))
            stack += [] if token.endswith("/>") else [element]
            check_depth(len(stack) - 1, line)
        elif token.startswith("<"):
            stack[-1].children.append(token)
        else:
            parts = enumerate(_ENTITY.split(token))
            stack[-1].children += [
                part if at % 2 else Text(html.unescape(part), part) for at, part in parts if part
            ]
        line += token.count("\n")
    return stack[0]


def _tokens(text: str) -> list[str]:
    """Check that a text is well formed, and cut it into its prolog, its markup and the text between."""
    opening, closing = ("", "") if _PROLOG.match(text) else ("<_>", "</_>")
    parser, tokens = expat.ParserCreate("utf-8"), list[str]()
    parser.DefaultHandler = tokens.append
    # The parser is shown no reference to an entity, so it can neither expand one nor miss its declaration.
    shown = _ENTITY.sub(lambda found: "_" * len(found[0]), text)
    try:
        parser.Parse((opening + shown + closing).encode(errors="surrogatepass"), True)
    except expat.ExpatError as error:
        reason = expat.ErrorString(error.code)
        raise InputError(f"Line {error.lineno}: the XML is not well formed: {reason}. Correct it.") from None
    cuts, at, in_section = list[int](), -len(opening), False
    for token in tokens:
        if token == (_CDATA_END if in_section else _CDATA):
            cuts.append(at + len(token) * in_section)
            in_section = not in_section
        elif not in_section and token.startswith("<") and (cuts or _NAME.match(token)):
            cuts += [at, at + len(token)]
        at += len(token)
    edges = sorted({len(text), *(cut for cut in cuts if 0 <= cut <= len(text))})
    return [text[start:end] for start, end in pairwise([0, *edges])]


def read(text: str) -> Document[str]:
    """Read any XML. An element that holds text is a segment, and the elements among that text are inline."""
    return Template(_blocks(parse(text), True))


def inline(element: Element, atoms: Atoms) -> Slot:
    """Make one segment of an element's content."""
    return _slot(element, atoms, True)


def fragment_items(source: str, atoms: Atoms) -> Iterator[Item | Tag]:
    """Read a fragment of XML as a run of text and tags."""
    return _run(parse(source), atoms, True)


def _blocks(element: Element, inherited: bool) -> Iterator[str | Document[str]]:
    opening, is_translated = _opening(element, inherited)
    yield opening
    if any(isinstance(child, Text) and child.plain.strip() for child in element.children):
        yield _slot(element, lambda _: None, is_translated)
    else:
        for child in element.children:
            if isinstance(child, Element):
                yield from _blocks(child, is_translated)
            else:
                yield child.source if isinstance(child, Text) else _section(child, element, is_translated)
    yield element.closing


def _opening(element: Element, inherited: bool) -> tuple[str | Document[str], bool]:
    """Return an element's start tag, and whether its content is translated."""
    values, tag = element.attributes, element.opening
    if not element.name:
        return tag, inherited
    has_text = translates("", values, inherited)
    opening = with_attributes(tag, element.line, _text_items, escape) if has_text else tag
    return opening, translates(element.name, values, inherited)


def _slot(element: Element, atoms: Atoms, is_translated: bool) -> Slot:
    return Slot(settled(list(_run(element, atoms, is_translated)), element.line), escape, element.line)


def _run(element: Element, atoms: Atoms, is_translated: bool) -> Iterator[Item | Tag]:
    for child in element.children:
        if isinstance(child, str):
            kind = Kind.WORD if child.startswith(("&", _CDATA)) else Kind.POINT
            yield Mark(kind, _section(child, element, is_translated))
        elif isinstance(child, Text):
            yield from _text_items(child.source) if is_translated else [kept(child)]
        elif atom := atoms(child):
            yield Tag(atom, "", child.source)
        else:
            opening, is_inner_translated = _opening(child, is_translated)
            yield Tag(Kind.OPEN if child.closing else Kind.WORD, child.name, opening)
            yield from _run(child, atoms, is_inner_translated)
            yield from [Tag(Kind.CLOSE, child.name, child.closing)] if child.closing else []


def _text_items(source: str) -> list[Item]:
    """Read text in which a blank line ends a sentence, and a reference to an entity stands for words."""
    items: list[Item] = []
    for index, part in enumerate(_BLANK_LINE_OR_ENTITY.split(source)):
        if index % 2:
            items.append(Mark(Kind.WORD, part) if part[0] == "&" else Mark(Kind.POINT, part, "\n\n"))
        else:
            items += text_items(part)
    return items


def _section(source: str, parent: Element, is_translated: bool) -> str | Document[str]:
    """Make a document of a CDATA section, which holds HTML or plain text. Leave other markup as it is."""
    if not is_translated or not source.startswith(_CDATA):
        return source
    content = source[len(_CDATA) : -len(_CDATA_END)]
    inner: Document[str] = Slot(settled(text_items(content, str), parent.line), str, parent.line)
    if regex.search(TAG, content):
        inner = html_format.read(content, parent.line)
    return Quoted(
        inner, source, lambda text: _CDATA + text.replace(_CDATA_END, "]]]]><![CDATA[>") + _CDATA_END
    )

"""Reads CommonMark with GitHub's extensions, and keeps the spelling of all that is not translated."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import regex
from markdown_it import MarkdownIt, rules_inline
from markdown_it.common.utils import unescapeAll
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from seq2onnx.documents.html import Reader
from seq2onnx.documents.inline import Tag, settled, text_items
from seq2onnx.documents.segments import (
    MAX_DEPTH,
    Document,
    Kind,
    Mark,
    Piece,
    Quoted,
    Segment,
    Slot,
    Template,
    Translations,
    check_depth,
    joined,
    written,
)
from seq2onnx.errors import notify

_LINE = regex.compile(r"[^\r\n]*+(?:\r\n|[\r\n]|\Z)")
_FRONT_MATTER = regex.compile(
    r"(?s)(---|\+\+\+)[ \t]*+\r?\n(?=[^\n:=]*+[:=]|#).*?\n(?:\1|\.\.\.)[ \t]*+(?=\r?\n|\Z)"
)
# Syntax that GitHub and the common site generators add: first what stands between words, and then for them.
_EXTENSION = regex.compile(
    r"""(?P<point> \[\^[^\s\[\]]++\](?::[ ]*+|(?![(\[])) | \A\[(?:[ xX]|![A-Za-z]++)\](?:\s++|\Z)
        | \{[\#:][^{}]*+\}\Z | (?<!\w):[a-z][a-z0-9_+-]*+:(?!\w)
        | (?:\A|\n|(?<=\n))(?::::[^\n]*+|!!![ ]?[\w-]*+(?:[ ]"[^\n]*+)?)\s*+ )
    | \$\$[^$]++\$\$ | (?<!\w)\$(?!\s)[^$\n`]++(?<!\s)\$(?!\w) | \{\{[^{}]*+\}\} | \{%[^{}]*+\}""",
    regex.VERBOSE,
)
_TITLE = regex.compile(
    r"""(?rs)[ \t\n](?:"(?P<title>.*?)(?<!\\)"|'(?P<title>.*?)'|\((?P<title>.*?)\))\s*\)"""
)
_SYNTAX = regex.compile(
    r"[\\`*\[\]<~$]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w++;)|!\Z|#(?=\s*+\Z)|\{(?=[{%#:])|:(?=//|[a-z][\w+-]*+:)|(?<=www)\."
)
_BLOCK_SYNTAX = regex.compile(r"\A(?|()([-+#>=:])|(\d{1,9}+)([.)]))")
# A cell's pipes are escaped later. Above a line of dashes, even an escaped one would start a table.
_PIPES = {"th": "|", "td": "|", "-": "&#124;"}
_AS_HTML = {"*": "em", "_": "em", "**": "strong", "__": "strong", "~~": "del"}

_Rule = Callable[[StateInline, bool], bool]


def _extension(state: StateInline, silent: bool) -> bool:
    found = _EXTENSION.match(state.src, state.pos, state.posMax)
    if found and not silent:
        state.push("point" if found["point"] else "word", "", 0).meta["source"] = found[0]
    state.pos = found.end() if found else state.pos
    return bool(found)


def _keeping_source(rule: _Rule) -> _Rule:
    """Have an inline rule note how its last token was spelled, and where a link's text ends."""

    def keeping(state: StateInline, silent: bool) -> bool:
        start, count = state.pos, len(state.tokens)
        if (matched := rule(state, silent)) and len(state.tokens) > count:
            meta = state.tokens[-1].meta
            meta["source"] = state.src[start : state.pos]
            if rule in (rules_inline.link, rules_inline.image):
                meta["text_end"] = state.md.helpers.parseLinkLabel(state, state.src.index("[", start)) - start
        return matched

    return keeping


_PARSER = MarkdownIt("commonmark", {"maxNesting": MAX_DEPTH + 3}).enable(["table", "strikethrough"])
_PARSER.disable(["inline", "text_join"])  # blocks are parsed one by one, and escapes stay apart
_PARSER.inline.ruler.before("newline", "extension", _extension)
for _name in ("link", "image", "autolink", "backticks"):
    _PARSER.inline.ruler.at(_name, _keeping_source(getattr(rules_inline, _name.removesuffix("s"))))


def read(text: str) -> Document[str]:
    """Read a Markdown text. Every text is valid."""
    front_matter = found[0] if (found := _FRONT_MATTER.match(text)) else ""
    shown = regex.sub(r"[^\r\n]", " ", front_matter) + text[len(front_matter) :].replace("\0", "\ufffd")
    lines, references = _LINE.findall(shown), dict[str, Any]()
    starts = [0, *accumulate(map(len, lines))]
    parts: list[str | Document[str]] = []
    blocks, end = Reader(_escape_html), 0
    for opening, token in pairwise([Token("", "", 0), *_PARSER.parse(shown, references)]):
        first = token.map[0] if token.map else 0
        check_depth(token.level, first + 1)
        if token.type not in ("inline", "html_block") or not (content := token.content.strip(" \t\n")):
            continue
        own = [line.strip(" \t") for line in content.split("\n")]
        if opening.type in ("th_open", "td_open"):
            start = shown.index(cell := _in_cell(content), max(end, starts[first]))
            stop, quote = start + len(cell), _in_cell
        else:
            margins = [
                line[: line.rindex(each)]
                for line, each in zip(lines[first : first + len(own)], own, strict=True)
            ]
            start, stop = (
                starts[first] + len(margins[0]),
                starts[first + len(own) - 1] + len(margins[-1]) + len(own[-1]),
            )
            quote = partial(_indented, _new_line(lines[first : first + len(own)], content))
        if token.type == "html_block":
            blocks.feed(content, first + 1)
            inner = blocks.document()
        else:
            inner = _Paragraph(
                content,
                references,
                first + 1,
                blocks.is_translated,
                _PIPES.get(opening.markup or opening.tag, "\\|"),
            )
        parts += [text[end:start], Quoted(inner, text[start:stop], quote)]
        end = stop
    return Template([*parts, text[end:]])


def _in_cell(text: str) -> str:
    return text.replace("|", "\\|")


def _new_line(lines: Sequence[str], content: str) -> str:
    """Return what starts a new line of a block: the line ending, and the margin of its quote or list."""
    pairs = zip(lines[1:], content.split("\n")[1:], strict=True)
    margin = max((line.rstrip("\r\n")[: -len(own) or None] for line, own in pairs), key=len, default="")
    return lines[0][len(lines[0].rstrip("\r\n")) :] + margin.removesuffix(margin.lstrip(" \t>"))


def _indented(new_line: str, text: str) -> str:
    return text.replace("\n", new_line)


def _escape(text: str) -> str:
    return str(_SYNTAX.sub(r"\\\g<0>", text)).replace("\n", "&#10;").replace("\r", "&#13;")


def _escape_html(text: str) -> str:
    """Escape text for a block of HTML, which Markdown may read as a paragraph once its lines have changed."""
    return str(
        regex.sub(r"[\\`*\[\]_~|]", lambda found: f"&#{ord(found[0])};", html.escape(text, quote=False))
    )


class _Paragraph:
    """The inline content of a paragraph, a heading or a table's cell."""

    def __init__(
        self, content: str, references: dict[str, Any], line: int, is_translated: bool, pipe: str
    ) -> None:
        self._content, self._references, self._line, self._pipe = content, references, line, pipe
        self._tokens = self._parse(content)
        reader = Reader(_escape_html, is_translated)
        _feed(reader, self._tokens, line)
        slots = [Slot(items, _escape, line) for items, _ in reader.runs()]
        self._runs: list[Segment] = [slot.segment for slot in slots]
        self.segments = Template(slots).segments

    def write(self, translations: Translations) -> str:
        """Write the translation. Where Markdown would misread its emphasis, as in `**a:**b`, that is HTML."""
        pieces = joined(piece for run in self._runs for piece in translations.get(run, run.pieces))
        for as_html in (False, True):
            text = "".join(self._spelled(pieces, translations, as_html))
            if self._is_intact(text, as_html):
                return text
        notify(f"Line {self._line} stays in the source language, as Markdown would misread its translation.")
        return self._content

    def _spelled(self, pieces: Sequence[Piece], translations: Translations, as_html: bool) -> Iterator[str]:
        text = "\n"
        for piece in pieces:
            if isinstance(piece, str):
                starts_line, text = text.endswith("\n"), _escape(piece).replace("|", self._pipe)
                if starts_line and self._pipe != "|":
                    text = _BLOCK_SYNTAX.sub(r"\1\\\2", text.lstrip(" \t"))
            else:
                text = written(piece.source, translations)
                if as_html and piece.kind in (Kind.OPEN, Kind.CLOSE) and text in _AS_HTML:
                    text = f"<{'/' * (piece.kind is Kind.CLOSE)}{_AS_HTML[text]}>"
                elif as_html and text in ("  \n", "\\\n"):
                    text = "<br>"
            yield text

    def _parse(self, content: str) -> list[Token]:
        return _PARSER.inline.parse(content, _PARSER, self._references, [])

    def _is_intact(self, text: str, as_html: bool) -> bool:
        """Tell whether a translation is read with the same markup as its source."""
        is_one_block = ("\n" not in text and text[:1] != "<") or len(_PARSER.parse(text)) == len(
            _PARSER.parse(self._content)
        )
        return is_one_block and _markup(self._parse(text.strip(" \n")), as_html) == _markup(
            self._tokens, as_html
        )


def _markup(tokens: Sequence[Token], as_html: bool) -> list[tuple[str, ...]]:
    """List what inline markup there is, each piece with the pairs around it."""
    ignored = ("text", "softbreak", *(("em", "strong", "s_", "hardbreak", "html") if as_html else ()))
    found, around = [], list[str]()
    for token in (each for each in tokens if not each.type.startswith(ignored)):
        found.append((*around, token.type, str(token.attrGet("href"))))
        around = [*around, token.type] if token.nesting > 0 else around[: token.nesting or None]
    return sorted(found)


def _feed(reader: Reader, tokens: Sequence[Token], line: int) -> None:
    """Give inline tokens to a reader of HTML, which pairs Markdown's own marks with any tags among them."""
    run: list[str] = []
    in_autolink = False
    for token in tokens:
        source = token.meta.get("source", token.markup)
        if token.markup == "autolink":
            in_autolink = token.nesting > 0
        if in_autolink:
            continue
        if token.type in ("text", "text_special", "softbreak"):
            run.append(
                " "
                if token.type == "softbreak"
                else token.markup
                if token.type == "text_special"
                else token.content
            )
            continue
        reader.add(text_items("".join(run), unescapeAll))
        run = []
        if token.type == "html_inline" and token.content[1] in "!?":
            reader.add([Mark(Kind.POINT, token.content)])
        elif token.type == "html_inline":
            reader.feed(token.content, line)
        elif token.type == "hardbreak":
            reader.add([Mark(Kind.POINT, "  \n", "\n")])
        elif token.type == "point":
            reader.add([Mark(Kind.POINT, source, "\n" if source != source.strip() else "")])
        elif token.type == "image":
            reader.add([Tag(Kind.WORD, "img", _image(token, line, reader.is_translated))])
        elif token.type == "link_open":
            reader.add([Tag(Kind.OPEN, "a", "[")])
        elif "text_end" in token.meta:
            reader.add([Tag(Kind.CLOSE, "a", _destination(token, line, reader.is_translated))])
        elif token.nesting and token.markup != "autolink":
            reader.add([Tag(Kind.OPEN if token.nesting > 0 else Kind.CLOSE, token.markup, token.markup)])
        else:
            reader.add([Mark(Kind.WORD, source)])
    reader.add(text_items("".join(run), unescapeAll))


def _image(token: Token, line: int, is_translated: bool) -> Document[str]:
    reader = Reader(_escape_html, is_translated)
    _feed(reader, token.children or [], line)
    description = (Slot(items, _escape, line) for items, _ in reader.runs())
    return Template(["![", *description, _destination(token, line, is_translated)])


def _destination(token: Token, line: int, is_translated: bool) -> str | Document[str]:
    """Return what follows the text of a link or an image. A reference gets its label spelled out."""
    source: str = token.meta["source"]
    text, rest = source[: token.meta["text_end"]].partition("[")[2], source[token.meta["text_end"] :]
    if rest in ("]", "][]"):
        return f"][{text}]"
    if not is_translated or not (found := _TITLE.match(rest)):
        return rest
    start, end = found.span("title")
    escape = partial(regex.sub, r"""[\\"'()&]""", r"\\\g<0>")
    return Template(
        [rest[:start], Slot(settled(text_items(found["title"], unescapeAll), line), escape, line), rest[end:]]
    )

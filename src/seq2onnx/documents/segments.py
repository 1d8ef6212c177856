"""Defines the interface of every document format: segments out, translations in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby
from typing import Any, NamedTuple, Protocol, TypeVar

from seq2onnx.errors import InputError

T_co = TypeVar("T_co", covariant=True)

MAX_CHARACTERS = 20_000_000
MAX_DEPTH = 100


class Kind(Enum):
    """The part that a piece of inline markup plays in its sentence."""

    OPEN = auto()  # with its CLOSE, it goes around the words that translate those between them
    CLOSE = auto()
    WORD = auto()  # it stands for words, as code and placeholders do, so the model reads a stand-in
    POINT = auto()  # it stands between words, as a line break or a footnote's mark does


@dataclass(frozen=True, eq=False)
class Mark:
    """A piece of inline markup. A translation holds each mark of its segment exactly once."""

    kind: Kind
    source: Any  # whatever the format needs to write it again
    # What the model reads in its place. For a POINT that is nothing, a space, or a newline, which may end a
    # sentence. For a WORD it is a sample number, or by default a name such as X1.
    reads: str = ""
    is_ordered: bool = (
        False  # such WORDs keep their order, and so do such POINTs, even from one pair to another
    )


Piece = str | Mark


@dataclass(frozen=True, eq=False)
class Segment:
    """A paragraph, heading, cell or message, as plain text and marks. OPEN and CLOSE marks must nest."""

    pieces: Sequence[Piece]
    line: int = 0  # where it starts in its file, if that is known
    error: InputError | None = None  # why it cannot be translated, if its reader already knows

    @property
    def text(self) -> str:
        """The segment's text, without its marks."""
        return "".join(piece for piece in self.pieces if isinstance(piece, str))


# A segment that is not among the keys stays as it is.
Translations = Mapping[Segment, Sequence[Piece]]


class Document(Protocol[T_co]):
    """A parsed file or text, or a part of one."""

    @property
    def segments(self) -> Sequence[Segment]:
        """The segments to translate, in reading order."""

    def write(self, translations: Translations) -> T_co:
        """Return the document with each translation, escaped, in place of its segment."""


class Template:
    """A text document that consists of fixed text and smaller documents."""

    def __init__(self, parts: Iterable[str | Document[str]]) -> None:
        self._parts = list(parts)
        self.segments = [each for part in self._parts if not isinstance(part, str) for each in part.segments]

    def write(self, translations: Translations) -> str:
        return "".join(written(part, translations) for part in self._parts)


class Text(NamedTuple):
    """A run of text as a reader sees it, and as its file spells it."""

    plain: str
    source: str


class Slot:
    """A text document of one segment. Unless its translation differs, it is written exactly as it was read.

    Each mark's `source` is a string, or a document if it holds text of its own, as an image's `alt` does.
    """

    def __init__(self, items: Sequence[Text | Mark], escape: Callable[[str], str], line: int = 0) -> None:
        self._escape = escape
        self._original = Template(item.source for item in items)
        self.segment = Segment(joined(item.plain if isinstance(item, Text) else item for item in items), line)
        self.segments = [self.segment, *self._original.segments]

    def write(self, translations: Translations) -> str:
        pieces = joined(translations.get(self.segment, self.segment.pieces))
        if pieces == self.segment.pieces:
            return self._original.write(translations)
        return "".join(
            self._escape(piece) if isinstance(piece, str) else written(piece.source, translations)
            for piece in pieces
        )


class Quoted:
    """A text document that needs quoting or indenting to stand in its file, where it was read as `source`."""

    def __init__(self, inner: Document[str], source: str, quote: Callable[[str], str]) -> None:
        self._inner, self._source, self._quote = inner, source, quote
        self.segments = inner.segments

    def write(self, translations: Translations) -> str:
        if all(joined(translations.get(each, each.pieces)) == each.pieces for each in self.segments):
            return self._source
        return self._quote(self._inner.write(translations))


def failed(text: str, error: InputError) -> Document[str]:
    """Make a document of a text that cannot be translated, so that it stays as it is and is reported."""
    document = Template([text])
    document.segments = [Segment([text], error=error)]
    return document


def written(part: str | Document[str], translations: Translations) -> str:
    return part if isinstance(part, str) else part.write(translations)


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Join each run of strings among the pieces into one, and drop those that are empty."""
    result: list[Piece] = []
    for is_text, run in groupby(filter(None, pieces), lambda piece: isinstance(piece, str)):
        found = list(run)
        result += ["".join(map(str, found))] if is_text else found
    return result


def check_depth(depth: int, line: int) -> None:
    """Refuse markup that is nested too deeply."""
    if depth > MAX_DEPTH:
        raise InputError(f"Line {line}: the markup is nested over {MAX_DEPTH} levels deep. Flatten it.")

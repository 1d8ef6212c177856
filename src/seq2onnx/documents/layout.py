"""Lays a segment out as the plain sentences that a model reads, and notes where each mark stood in them."""

from __future__ import annotations

import io
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

import regex

from seq2onnx.documents.placeholders import ATTACHES, ORDERED, VERBATIM, find_spans, unused_stem
from seq2onnx.documents.segments import Kind, Piece, Segment, check_depth, joined
from seq2onnx.tokenizer.sentences import split_document

# Few vocabularies have emoji, and they say nothing about the words around them.
_EMOJI = regex.compile(r"((?:(?=\p{Extended_Pictographic}|\p{Regional_Indicator})\X)++)")


@dataclass(eq=False)
class Node:
    """A pair of marks (OPEN), or some pieces that move as one (WORD or POINT)."""

    kind: Kind
    pieces: list[Piece]
    reads: str = ""
    is_ordered: bool = False
    children: list[str | Node] = field(default_factory=list)  # of a pair
    start: int = 0  # in the layout's text
    end: int = 0


class Sentence(NamedTuple):
    """A sentence for the model. Its output should hold each stand-in, and those marked true in order."""

    text: str
    stand_ins: tuple[tuple[str, bool], ...]

    def is_kept_in(self, output: str) -> bool:
        """Tell whether an output has all the stand-ins, in a valid order."""
        found = [
            regex.search(rf"(?<!\d){name}(?!\d)" if name.isdigit() else name, output)
            for name, _ in self.stand_ins
        ]
        places = [
            each.start()
            for each, (_, is_ordered) in zip(found, self.stand_ins, strict=True)
            if each and is_ordered
        ]
        return all(found) and places == sorted(places)


class Layout:
    """A segment as plain text, in which each WORD has a stand-in such as X1.

    The `patterns` find more text to keep as it is. No stand-in resembles anything in `reserved`. With
    `shows_tags`, for a model that cannot align, the other marks have stand-ins too.
    """

    def __init__(
        self,
        segment: Segment,
        language: str | None = None,
        patterns: Sequence[bool | str] = (),
        reserved: str = "",
        shows_tags: bool = False,
    ) -> None:
        self.segment, self._patterns, self._shows_tags = segment, [VERBATIM, *patterns], shows_tags
        self.opening: list[Piece] = []  # what stands around the whole text, and stays there
        self.closing: list[Piece] = []
        self.children = self._peeled(self._tree(iter(joined(segment.pieces)), 0))
        self.nodes = list(_walk(self.children))

        self.stem = unused_stem(f"{segment.text}\n{reserved}") if self.nodes else "X"
        count = sum(1 if node.kind is Kind.WORD else 2 * shows_tags for node in self.nodes)
        # All are as long, so that none begins another.
        self._names = (f"{self.stem}{number:0{len(str(count))}}" for number in range(1, count + 1))
        self._text, self._follows_name = io.StringIO(newline=""), False
        self._last = " "
        self.stand_ins: list[tuple[int, str, Node]] = []  # each with where it starts
        self.padding: set[int] = set()  # where a space was added, to part a stand-in from a word
        self._write(self.children)
        self.text = self._text.getvalue()

        self.document = document = split_document(self.text, language)
        sizes = (len(text) for pair in zip(document.gaps, document.sentences, strict=False) for text in pair)
        edges = list(accumulate(sizes))
        self.starts, self.ends = edges[::2], edges[1::2]  # of the sentences
        self.sentences = {index: each for index in range(len(self.starts)) if (each := self._sentence(index))}

    @property
    def has_tags(self) -> bool:
        return any(node.kind is not Kind.WORD for node in self.nodes)

    def stand_ins_of(self, sentence: int) -> list[tuple[int, str, Node]]:
        edges = self.starts[sentence], self.ends[sentence]
        return self.stand_ins[slice(*(bisect_left(self.stand_ins, at, key=itemgetter(0)) for at in edges))]

    def _sentence(self, index: int) -> Sentence | None:
        """Return a sentence for the model, unless it has no word, in which case a model would make one up."""
        text = regex.sub(r"[\r\n]", " ", self.document.sentences[index])
        if not any(map(str.isalpha, regex.sub(rf"{self.stem}\d+", "", text) if self.nodes else text)):
            return None
        found = self.stand_ins_of(index)
        return Sentence(
            text, tuple((name, node.is_ordered or node.kind is not Kind.WORD) for _, name, node in found)
        )

    def _tree(self, pieces: Iterator[Piece], depth: int) -> list[str | Node]:
        """Read pieces up to a CLOSE, which is then the last child."""
        check_depth(depth, self.segment.line)
        children: list[str | Node] = []
        for piece in pieces:
            if isinstance(piece, str):
                children += self._split(piece)
            elif piece.kind is Kind.OPEN:
                *inner, close = self._tree(pieces, depth + 1)
                children.append(_pair([piece, *_flat([close])], inner))
            else:
                children.append(Node(piece.kind, [piece], piece.reads, piece.is_ordered))
                if piece.kind is Kind.CLOSE:
                    break
        for index, (before, child) in enumerate(pairwise(children), 1):
            if _is_superscript(before, child, *children[index + 1 : index + 2]):
                children[index] = _point([child])
        return _with_points_merged(children)

    def _split(self, text: str) -> Iterator[str | Node]:
        """Cut a text at what must stay as it is, and around the white space at the edges of the rest."""
        end = 0
        for start, stop in [*find_spans(text, self._patterns), (len(text), len(text))]:
            for index, part in enumerate(_EMOJI.split(text[end:start])):
                before, words, after = part.partition(part.strip() or part or " ")
                yield from filter(None, [Node(Kind.POINT, [part])] if index % 2 else (before, words, after))
            if kept := text[start:stop]:
                yield Node(Kind.WORD, [kept], is_ordered=bool(ORDERED.search(kept)))
            end = stop

    def _peeled(self, children: list[str | Node]) -> list[str | Node]:
        """Move what surrounds all the words into `opening` and `closing`, and return the rest."""
        kept = [index for index, child in enumerate(children) if not _is_between_words(child)] or [0, -1]
        self.opening += _flat(children[: kept[0]])
        self.closing[:0] = _flat(children[kept[-1] + 1 :])
        children = children[kept[0] : kept[-1] + 1]
        if len(children) == 1 and isinstance(only := children[0], Node) and only.kind is Kind.OPEN:
            self.opening.append(only.pieces[0])
            self.closing.insert(0, only.pieces[1])
            return self._peeled(only.children)
        return children

    def _write(self, children: Sequence[str | Node]) -> None:
        """Add to the text, and give each node its range there."""
        for child in children:
            if isinstance(child, str):
                self._add(child)
            elif child.kind is Kind.WORD:
                child.reads, child.start = self._add_stand_in(child, child.reads)
                child.end = self._text.tell()
            else:
                if self._shows_tags:
                    self._add_stand_in(child)
                child.start = self._text.tell()
                self._write(child.children)
                child.end = self._text.tell()
                self._add(child.reads)
                if self._shows_tags and child.kind is Kind.OPEN:
                    self._add_stand_in(child)

    def _add_stand_in(self, node: Node, sample: str = "") -> tuple[str, int]:
        self._add(name := sample or next(self._names), is_name=not sample)
        self.stand_ins.append((start := self._text.tell() - len(name), name, node))
        return name, start

    def _add(self, text: str, is_name: bool = False) -> None:
        if not text:
            return
        if (is_name or self._follows_name) and regex.fullmatch(r"\w\w", edges := self._last + text[0]):
            self.padding.update([] if ATTACHES.search(edges) else [self._text.tell()])
            self._text.write(" ")
        self._text.write(text)
        self._last, self._follows_name = text[-1], is_name


def _pair(marks: list[Piece], children: list[str | Node]) -> Node:
    """Make the node of a pair of marks. One that holds no text is a WORD or a POINT."""
    pair = Node(Kind.OPEN, marks, children=children)
    if any(child.strip() if isinstance(child, str) else child.kind is Kind.OPEN for child in children):
        return pair
    words = [child for child in children if isinstance(child, Node) and child.kind is Kind.WORD]
    if not words:
        return _point([pair], _read_as(children))
    reads = words[0].reads if len(words) == 1 else ""
    return Node(Kind.WORD, _flat([pair]), reads, any(word.is_ordered for word in words))


def _point(children: Sequence[str | Node], reads: str = "") -> Node:
    return Node(Kind.POINT, _flat(children), reads, any(node.is_ordered for node in _walk(children)))


def _is_superscript(before: str | Node, child: str | Node, after: str | Node = "") -> bool:
    """Tell whether a child is a pair around a number that is written onto a word, as a footnote's is."""
    if not isinstance(before, str) or isinstance(child, str) or child.kind is not Kind.OPEN:
        return False
    text = "".join(piece for piece in _flat([child]) if isinstance(piece, str))
    is_last = not (isinstance(after, str) and after[:1].isalnum())
    return is_last and bool(regex.fullmatch(r"[\p{L}.,]\[?\d[\d, –-]*+\]?", before[-1] + text))


def _with_points_merged(children: list[str | Node]) -> list[str | Node]:
    """Make one POINT of neighbouring ones and the white space around them."""
    merged: list[str | Node] = []
    for is_between, group in groupby(children, _is_between_words):
        run = list(group)
        has_point = is_between and any(isinstance(child, Node) for child in run)
        merged += [_point(run, _read_as(run))] if has_point else run
    return merged


def _read_as(children: Sequence[str | Node]) -> str:
    text = "".join(child if isinstance(child, str) else child.reads for child in children)
    return text if "\n" in text else text[:1]


def _is_between_words(child: str | Node) -> bool:
    return child.isspace() if isinstance(child, str) else child.kind is Kind.POINT


def _walk(children: Sequence[str | Node]) -> Iterator[Node]:
    for child in children:
        if isinstance(child, Node):
            yield from [child, *_walk(child.children)]


def _flat(children: Sequence[str | Node]) -> list[Piece]:
    pieces: list[Piece] = []
    for child in children:
        if isinstance(child, str):
            pieces.append(child)
        else:
            pieces += [*child.pieces[:1], *_flat(child.children), *child.pieces[1:]]
    return pieces

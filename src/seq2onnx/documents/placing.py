"""Puts a segment's marks into its translation, around and between the words that translate their own.

A pair goes around the run of words that attend most to its own, and keeps the marks that it held.
"""

from __future__ import annotations

import sys
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise, takewhile
from operator import attrgetter
from typing import NamedTuple, cast

import numpy as np
import regex
from numpy.typing import NDArray

from seq2onnx.documents.layout import Layout, Node, Sentence
from seq2onnx.documents.placeholders import ADDRESS, ATTACHES, UNSPACED
from seq2onnx.documents.segments import Kind, Mark, Piece, joined
from seq2onnx.errors import InputError

Link = tuple[int, int, float]  # a range of the source, and a weight

_SHARED_ABOVE = 0.25  # a word with this weight on each of two pairs translates both, as a compound does
_PULL = 3.0  # of a stand-in on its pair, and of a word on the footnote after it, in words
_COST_OF_A_NEW_SPACE = 2.0
_PRIOR = 0.01  # the weight of a guess from a word's place, which decides when nothing else does
_END_OF_A_WORD = regex.compile(r"(?<=\w)(?!\w)")
_LONG_WORD = regex.compile(r"\p{L}{4,}+")
_AMONG_PARTICLES = regex.compile(
    r"(?:(?:[\p{Lu}\p{Ll}]\p{Ll}{0,2})?[ '’,]++){0,3}(\w[\w-]{3,}+)(?: \p{Ll}{1,3}['’]?){0,2}"
)
_NOT_TEXT = regex.compile(r"[\p{Cc}\p{Cs}\p{Zl}\p{Zp}\ufffe\uffff]")


class Output(NamedTuple):
    """A sentence's translation. `links` gives each word's weights on the sentence, by the word's range."""

    text: str
    links: dict[tuple[int, int], list[Link]]


@dataclass(eq=False)
class _Word:
    """A word or a punctuation mark of a translation."""

    space: str  # before it
    text: str
    links: list[Link]
    sentence: int
    node: Node | None = None  # the WORD that it stands in for
    pair: Node | None = None  # the one that has taken it, among those being placed

    def share(self, start: int, end: int) -> float:
        """Return the word's weight on a range of the source."""
        return sum(weight for first, last, weight in self.links if first < end and start < last)


def place(layout: Layout, outputs: Mapping[Sentence, Output]) -> list[Piece]:
    """Make a segment's translation from those of its sentences, or raise an InputError that says why not."""
    if all(outputs[sentence].text == sentence.text for sentence in layout.sentences.values()):
        return list(layout.segment.pieces)
    placer, words, previous = _Placer(layout), list[_Word](), ""
    for index, source in enumerate(layout.document.sentences):
        output = outputs[layout.sentences[index]] if index in layout.sentences else Output(source, {})
        own = placer.words(index, output)
        if index in layout.sentences and all(word.node for word in own):
            raise InputError("The model wrote no words for it.")
        gap = layout.document.gap_after(index - 1, previous) if index else ""
        words += [replace(word, space=gap) for word in own[:1]] + own[1:]
        previous = output.text
    items = placer.in_order(list(placer.arrange(layout.children, words)))
    return joined([*layout.opening, *placer.spaced(items), *layout.closing])


class _Placer:
    """Places the marks of one segment."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._cuts = sorted({at for node in layout.nodes for at in (node.start, node.end)})

    def words(self, index: int, output: Output) -> list[_Word]:
        """Cut a sentence's output into words, and link each to the source."""
        layout, text = self._layout, _NOT_TEXT.sub(" ", output.text).rstrip()
        start, end, stand_ins = layout.starts[index], layout.ends[index], layout.stand_ins_of(index)
        name = rf"{layout.stem}\d++" if layout.stand_ins else "(?!)"
        samples = "".join(rf"{regex.escape(each)}(?!\d)|" for _, each, _ in stand_ins if each[0].isdigit())
        pattern, is_name = _word_patterns(name, samples)
        found = list(pattern.finditer(text))
        guesses = self._guesses(index, found, len(text))
        links = {at: linked for span, linked in output.links.items() for at in range(*span)}
        parts = {each[1]: self._parts(*each.span(1)) for each in pattern.finditer(layout.text, start, end)}

        words, space = list[_Word](), ""
        names = {each for _, each, node in stand_ins if node.kind is Kind.WORD}
        for each, guess in zip(found, guesses, strict=True):
            space = space or text[each.start() : each.start(1)][:1]
            if each[1] not in names and is_name(each[1]):
                continue
            own = [
                (start + first, start + last, weight) for first, last, weight in links.get(each.start(1), ())
            ]
            # A word that was copied, such as H<sub>2</sub>O, is cut as its source was.
            for part, linked in parts.get(each[1]) or [(each[1], [*own, (guess, guess + 1, _PRIOR)])]:
                words.append(_Word(space, part, linked, index))
                space = ""
        for _, _, node in stand_ins:
            if node.kind is Kind.WORD:
                _find_stand_in(node, words, index)
        return [word for word in words if word.node or not is_name(word.text)]

    def _guesses(self, index: int, words: Sequence[regex.Match[str]], size: int) -> list[int]:
        """Guess where each word's source is, from its place between the stand-ins of tags, or the ends."""
        layout = self._layout
        tags = {name: at for at, name, node in layout.stand_ins_of(index) if node.kind is not Kind.WORD}
        known = [(word.start(1), tags[word[1]]) for word in words if word[1] in tags]
        places, sources = zip((0, layout.starts[index]), *known, (size, layout.ends[index]), strict=True)
        return list(map(int, np.interp([sum(word.span(1)) / 2 for word in words], places, sources)))

    def _parts(self, start: int, end: int) -> list[tuple[str, list[Link]]]:
        """List the parts of a source word, if there are marks inside it."""
        cuts = self._cuts[bisect_right(self._cuts, start) : bisect_left(self._cuts, end)]
        spans = pairwise([start, *cuts, end]) if cuts else ()
        return [(self._layout.text[first:last], [(first, last, 1.0)]) for first, last in spans]

    def arrange(self, children: Sequence[str | Node], words: list[_Word]) -> Iterator[_Word | Node | Mark]:
        """Yield some words in order, with the marks of the nodes that belong among them."""
        pairs = _of_kind(Kind.OPEN, children)
        for word in words:
            word.pair = None
        for pair in sorted(pairs, key=lambda pair: pair.end - pair.start):
            self._take_words(pair, words)

        inside, outside = defaultdict[Node, list[_Word]](list), dict[_Word | Node, None]()
        for word in words:
            owner = word.pair
            if node := word.node:  # it goes to its own pair, wherever the model put it
                at = bisect_right(pairs, node.start, key=attrgetter("start"))
                owner = pairs[at - 1] if at and node.start < pairs[at - 1].end else None
            outside |= dict.fromkeys(filter(None, (word.pair, None if owner else word)))
            if owner:
                inside[owner].append(word)

        merged = [each if isinstance(each, _Word) else _merged(inside[each]) for each in outside]
        points = self._gaps(children, merged)
        for index, each in enumerate(outside):
            yield from points[index]
            if isinstance(each, _Word):
                yield each
            else:
                opening, closing = cast(list[Mark], each.pieces)
                yield from [opening, *self.arrange(each.children, inside[each]), closing]
        yield from points[len(outside)]

    def _window(self, words: Sequence[_Word], node: Node) -> tuple[int, int]:
        """Return the range of the words that translate the sentences which a node touches."""
        sentences = bisect_right(self._layout.ends, node.start), bisect_left(self._layout.starts, node.end)
        first, last = (bisect_left(words, each, key=attrgetter("sentence")) for each in sentences)
        return first, last

    def _take_words(self, pair: Node, words: list[_Word]) -> None:
        """Give a pair its best run of free words, or else half of a word that another pair has."""
        first, last = self._window(words, pair)
        shares = {at: words[at].share(pair.start, pair.end) for at in range(first, last) or range(len(words))}
        source = self._layout.text[pair.start : pair.end]
        needs_letters = any(map(str.isalnum, source))
        fitting = [
            at for at in shares if not words[at].node and (words[at].text[0].isalnum() or not needs_letters)
        ]
        free = max((at for at in fitting if not words[at].pair), key=shares.__getitem__, default=None)
        taken = max((at for at in fitting if _loose_sides(words, at)), key=shares.__getitem__, default=None)
        if taken is not None and (free is None or shares[taken] > max(_SHARED_ABOVE, 2 * shares[free])):
            _share_word(words, taken, pair)
        elif free is None:
            raise InputError("The model wrote too few words for its tags.")
        else:
            run = _best_run(words, shares, {at for at in fitting if shares[at] >= shares[free] / 2}, free)
            for word in _without_particles(run) if _LONG_WORD.fullmatch(source) else run:
                word.pair = pair

    def _gaps(self, children: Sequence[str | Node], words: Sequence[_Word]) -> dict[int, list[Node]]:
        """Choose the word that each POINT goes before. If it can be done, a word stands between any two."""
        found, earliest = defaultdict[int, list[Node]](list), 0
        points = _of_kind(Kind.POINT, children)
        ends = len(words) + (children[-1] in points[-1:]) - len(points)
        for index, point in enumerate(points):
            at, last = self._window(words, point)
            if point is children[0] or point is children[-1]:
                at = 0 if point is children[0] else len(words)
            else:
                at += _best_gap(point, words[at:last], self._layout.text)
                at = min(max(earliest, 1, min(at, ends + index)), len(words))
            found[at].append(point)
            earliest = at + 1
        return found

    def in_order(self, items: list[_Word | Node | Mark]) -> list[_Word | Node | Mark]:
        """Give the places of the ordered WORDs to them in the source's order, and likewise for POINTs."""
        ordered = [node for node in self._layout.nodes if node.is_ordered]
        words, points = iter(_of_kind(Kind.WORD, ordered)), iter(_of_kind(Kind.POINT, ordered))
        for item in items:
            if isinstance(item, _Word) and item.node and item.node.is_ordered:
                item.node = next(words)
        return [next(points) if isinstance(item, Node) and item.is_ordered else item for item in items]

    def spaced(self, items: Sequence[_Word | Node | Mark]) -> Iterator[Piece]:
        """Yield the pieces of a translation. A space between two words goes outside their pairs."""
        previous, between = None, list[Node | Mark]()
        for item in [*items, None]:
            if isinstance(item, Node | Mark):
                between.append(item)
                continue
            space = self._space(previous, item) if previous and item else ""
            has_gap = any(isinstance(each, Node) and each.reads for each in between)
            for each in between:
                if isinstance(each, Node):
                    yield from (
                        piece for piece in each.pieces if space or isinstance(piece, Mark) or piece.strip()
                    )
                    continue
                if each.kind is Kind.OPEN and not has_gap:
                    yield space
                    has_gap = True
                yield each
            if item:
                yield "" if has_gap else space
                yield from item.node.pieces if item.node else [item.text]
            previous, between = item, []

    def _space(self, left: _Word, right: _Word) -> str:
        """Return the space between two words. A WORD joins another word only if it did in the source."""
        padding = self._layout.padding
        if left.node and left.node.end in padding and right.share(left.node.end, left.node.end + 2) > 0.5:
            return ""
        if (
            right.node
            and right.node.start - 1 in padding
            and left.share(right.node.start - 2, right.node.start) > 0.5
        ):
            return ""
        is_named = any(word.node and word.text[0].isalpha() for word in (left, right))
        edges = left.text[-1] + right.text[0]
        if is_named and edges.isalnum() and not ATTACHES.search(edges):
            return right.space or " "
        return right.space


@lru_cache(64)
def _word_patterns(name: str, samples: str) -> tuple[regex.Pattern[str], Callable[[str], object]]:
    """Make a pattern of a word with the space before it, and a test for a stand-in, which is a word."""
    word = rf"{name}|{samples}(?:(?!{name})[^\W{UNSPACED}])++|\S\p{{M}}*+"
    return regex.compile(rf"\s*+({word})"), regex.compile(name).fullmatch


def _find_stand_in(node: Node, words: list[_Word], sentence: int) -> None:
    """Find the word that stands in for a WORD, or add it if the model left it out."""
    if not (copies := [word for word in words if word.text == node.reads and not word.node]):
        copies = [_Word(" ", node.reads, [], sentence)]
        words.insert(int(_crossings(words, node.start).argmin()), copies[0])
    word = max(copies, key=lambda word: word.share(node.start, node.end))
    word.node, word.links = node, [(node.start, node.end, 1.0)]
    # A word that touched a URL would become a part of it.
    source = node.pieces[-1].source if isinstance(node.pieces[-1], Mark) else node.pieces[-1]
    touching = list(takewhile(lambda each: not each.space, words[words.index(word) + 1 :]))
    if (
        isinstance(source, str)
        and ADDRESS.fullmatch(source)
        and any(each.text not in '.,;:!?)"”»' for each in touching)
    ):
        touching[0].space = " "


def _best_run(words: list[_Word], shares: dict[int, float], good: set[int], best_word: int) -> list[_Word]:
    """Find the run of free words with the largest sum of shares, each less half that of the best word.

    It holds at least one of the `good` words.
    """
    best, run = 0.0, slice(best_word, best_word + 1)
    total, start, last_good = 0.0, min(shares), -1
    for at, share in shares.items():
        total += (2 * share - 1) * _PULL if words[at].node else share - shares[best_word] / 2
        last_good = at if at in good else last_good
        if words[at].pair or total <= 0:
            total, start = 0.0, at + 1
        elif total > best and last_good >= start:
            best, run = total, slice(start, at + 1)
    return words[run]


def _without_particles(run: list[_Word]) -> list[_Word]:
    """Leave out the articles and prepositions that a language adds to one word, as in "les coûts de"."""
    texts = [word.space + word.text for word in run]
    found = _AMONG_PARTICLES.fullmatch("".join(texts))
    ends = accumulate(map(len, texts))
    kept = [
        word for word, end in zip(run, ends, strict=True) if found and found.start(1) < end <= found.end(1)
    ]
    return kept if any(not word.node for word in kept) else run


def _share_word(words: list[_Word], at: int, pair: Node) -> None:
    """Cut a word that one pair has in two, and give a half to another."""
    word, sides, middle = words[at], _loose_sides(words, at), len(words[at].text) // 2
    halves = [replace(word, text=word.text[:middle]), replace(word, space="", text=word.text[middle:])]
    halves[sides[-1] if word.pair and word.pair.start < pair.start else sides[0]].pair = pair
    words[at : at + 1] = halves


def _best_gap(point: Node, words: Sequence[_Word], text: str) -> int:
    """Choose a POINT's place among its sentence's words. One that is written onto a word follows it."""
    costs, first = _crossings(words, point.start), point.pieces[0]
    costs[1:-1] += [_COST_OF_A_NEW_SPACE * bool(point.reads and not word.space) for word in words[1:]]
    is_space = first.isspace() if isinstance(first, str) else first.reads
    if not is_space and _END_OF_A_WORD.match(text, point.start):
        costs[1:] -= [_PULL * word.share(point.start - 1, point.start) for word in words]
    return int(costs.argmin())


def _crossings(words: Sequence[_Word], position: int) -> NDArray[np.float64]:
    """For each gap among some words, sum the weight that would cross it if it stood for a source position."""
    before = np.cumsum([0.0, *(word.share(0, position) for word in words)])
    after = np.cumsum([0.0, *(word.share(position, sys.maxsize) for word in words)])
    return np.asarray(after + before[-1] - before)


def _loose_sides(words: Sequence[_Word], at: int) -> list[int]:
    """List the halves of a word, 0 and 1, that its pair could give up and stay in one piece."""
    word, neighbours = words[at], (words[max(0, at - 1) : at], words[at + 1 : at + 2])
    if not word.pair or len(word.text) < 2:
        return []
    return [
        side for side, others in enumerate(neighbours) if all(each.pair is not word.pair for each in others)
    ]


def _merged(words: Sequence[_Word]) -> _Word:
    return replace(words[0], links=[link for word in words for link in word.links])


def _of_kind(kind: Kind, children: Sequence[str | Node]) -> list[Node]:
    return [child for child in children if isinstance(child, Node) and child.kind is kind]

"""Applies SentencePiece's normalization map in a graph, either as SentencePiece or as `tokenizers` does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from seq2onnx.convert.graph.text import utf8
from seq2onnx.convert.graph.text.arrays import Array, where
from seq2onnx.convert.graph.text.characters import grapheme_starts
from seq2onnx.convert.graph.text.symbols import leftmost, rewrite
from seq2onnx.convert.graph.text.tables import MISSING, Trie, of_length

# `tokenizers` looks up a grapheme cluster as a whole only if it has fewer bytes than this.
_SHORT_CLUSTER = 6


class CharsMap:
    """Parses SentencePiece's compiled normalization rules, and adds the nodes that apply them.

    The compiled form is a double-array automaton over bytes, and then the replacements, each ended by a zero.
    """

    def __init__(self, blob: bytes) -> None:
        size = int.from_bytes(blob[:4], "little")
        self._units: list[int] = np.frombuffer(blob, "<u4", size // 4, 4).tolist()
        self._pool = blob[4 + size :]
        self._children: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for place, unit in enumerate(self._units):
            if unit >> 31 == 0 and (byte := unit & 0xFF):
                self._children[place ^ byte].append((byte, place))
        self.replacements: list[str] = []
        self.first_characters = {character for character, _ in self._characters(self._base(0))}
        self._trie = self._by_characters()

    def _base(self, place: int) -> int:
        unit = self._units[place]
        return place ^ (unit >> 10 << ((unit & 1 << 9) >> 6))

    def _characters(self, base: int, read: bytes = b"") -> Iterator[tuple[str, int]]:
        """Yield each UTF-8 character that leads on from an automaton state, with the unit it ends at."""
        for byte, place in self._children.get(base, ()):
            spelled = read + bytes([byte])
            utf8_size = 1 + sum(spelled[0] >= lead for lead in (0xC0, 0xE0, 0xF0))
            if len(spelled) >= utf8_size:
                yield spelled.decode(), place
            else:
                yield from self._characters(self._base(place), spelled)

    def _by_characters(self) -> Trie:
        """Convert SentencePiece's normalization automaton over bytes into a trie over characters.

        States that the automaton shares stay shared, which keeps 200,000 rules in some 30,000 edges.
        """
        states, values, edges = [self._base(0)], [MISSING, MISSING], []
        nodes = {states[0]: 1}
        for state in states:
            for character, place in self._characters(state):
                if (child := self._base(place)) not in nodes:
                    nodes[child] = len(values)
                    states.append(child)
                    values.append(self._add_replacement(child) if self._units[place] & 1 << 8 else MISSING)
                edges.append((nodes[state], ord(character), nodes[child]))
        return Trie(edges, values)

    def _add_replacement(self, state: int) -> int:
        start = self._units[state] & 0x7FFFFFFF
        self.replacements.append(self._pool[start : self._pool.index(0, start)].decode())
        return len(self.replacements) - 1

    def by_longest_rule(self, symbols: Array, protected: Sequence[str]) -> Array:
        """Normalize as SentencePiece does: the longest rule wins, and `protected` strings are kept."""
        lengths, rules = self._trie.longest(symbols)
        if protected:
            own = Trie.of({text: len(self.replacements) + at for at, text in enumerate(protected)})
            kept = own.longest(symbols)
            is_kept = kept.lengths > 0
            lengths, rules = where(is_kept, kept.lengths, lengths), where(is_kept, kept.values, rules)
        starts, covered = leftmost(lengths)
        strings = _code_points([*self.replacements, *protected])
        return rewrite(symbols, strings, where(starts, rules, MISSING), ~covered)

    def by_clusters(self, symbols: Array) -> Array:
        """Normalize as `tokenizers` does, one grapheme cluster at a time.

        The shortest rule that matches at the start of a short cluster replaces all of that cluster.
        """
        found, positions = self._trie.walk(symbols), symbols.indices()
        starts = grapheme_starts(symbols)
        ends = starts.after().next_true()
        sizes = utf8.encoded_sizes(symbols)
        is_short = sizes.cumsum()[ends] - sizes.cumsum(exclusive=1) < _SHORT_CLUSTER
        shortest = where(found >= 0, (found.indices() + 1).column(), _SHORT_CLUSTER).min(axis=0)
        is_whole = starts & is_short & (positions + shortest <= ends + 1)
        is_replaced = is_whole[starts.last_true()]
        rules = of_length(found, where(is_whole, shortest, where(is_replaced, 0, 1)))
        return rewrite(symbols, _code_points(self.replacements), rules, ~is_replaced & (rules < 0))


@lru_cache(2)  # an export builds its tokenizer once for each precision
def read_charsmap(blob: bytes) -> CharsMap:
    return CharsMap(blob)


def _code_points(texts: Sequence[str]) -> list[list[int]]:
    return [list(map(ord, text)) for text in texts]

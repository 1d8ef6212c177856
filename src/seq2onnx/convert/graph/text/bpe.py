"""Builds byte-pair encoding as a graph: each segment merges its best pair of neighbours while it has one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from seq2onnx.convert.graph.text.arrays import Array, Step, where
from seq2onnx.convert.graph.text.symbols import token
from seq2onnx.convert.graph.text.tables import CODE_POINTS, MISSING, HashTable, classify, look_up

_SMALLEST_WINDOW = 256
_NO_RANK = 2**30


class Merge(NamedTuple):
    """A rule that joins two neighbouring pieces into one."""

    left: str
    right: str
    rank: int  # the lowest goes first, and among equals the leftmost


class Bpe:
    """Holds the tables of a BPE vocabulary, and adds the nodes that split text with it.

    Pieces are numbered from 1 here. A barrier or a character in no piece is 0, and joins nothing.
    """

    def __init__(self, ids: Mapping[str, int], merges: Sequence[Merge]) -> None:
        used = (piece for left, right, _ in merges for piece in (left, right, left + right))
        pieces = dict.fromkeys([*(piece for piece in ids if len(piece) == 1), *used])
        numbers = {piece: number for number, piece in enumerate(pieces, 1)}
        self._count = len(numbers) + 1
        self._characters = np.zeros(CODE_POINTS, np.int32)
        for piece, number in numbers.items():
            if len(piece) == 1:
                self._characters[ord(piece)] = number
        pairs = (numbers[left] * self._count + numbers[right] for left, right, _ in merges)
        self._merges = HashTable({pair: at for at, pair in enumerate(pairs)})
        self._ranks = np.array([*(merge.rank for merge in merges), _NO_RANK])
        self._joined = np.array([*(numbers[left + right] for left, right, _ in merges), 0])
        self._tokens = np.array([0, *(token(ids[piece]) if piece in ids else 0 for piece in pieces)])
        self._window = max(_SMALLEST_WINDOW, 4 * max(map(len, pieces), default=0))

    def knows(self, symbols: Array) -> Array:
        """Mark the characters that the vocabulary has as pieces."""
        return classify(self._characters, symbols) > 0

    def split(self, symbols: Array) -> Array:
        """Split characters into tokens. Characters that have no id stay as they are."""
        pieces, positions = self._by_windows(classify(self._characters, symbols))
        tokens = look_up(self._tokens, pieces)
        return where(tokens < 0, tokens, symbols[positions])

    def _by_windows(self, characters: Array) -> tuple[Array, Array]:
        """Apply BPE merges in overlapping windows of text, and return the pieces and their positions.

        Merging takes a round for each pair of a word, so a whole endless word would take quadratic time. But
        a split is right if every two neighbours in it are. So overlapping windows give the right one when
        each begins with the piece that the one before had there. If not, the windows are doubled.
        """
        scope, total = characters.scope, characters.size()

        def advance(_: Array, start: Array, size: Array, expected: Array, *done: Array) -> Step:
            stop = (start + size).at_most(total)
            window = scope.join(characters[start:stop], [0]), (stop - start + 1).count_to() + start
            pieces, positions = self._merged(*window)
            count = (positions < where(stop == total, total, start + size * 3 // 4)).sum()
            agrees = (start == 0) | (pieces[:1] == expected)
            kept = where(agrees, done[0].size() + count, 0)
            grown = (scope.join(old, new)[:kept] for old, new in zip(done, (pieces, positions), strict=True))
            start = where(agrees, positions[count], 0)
            return Step(start < total, [start, where(agrees, size, size * 2), pieces[count], *grown])

        zero, size, empty = map(scope.constant, ([0], [self._window], []))
        pieces, positions = scope.repeat(advance, zero, size, zero, empty, empty)[-2:]
        return pieces, positions

    def _merged(self, pieces: Array, positions: Array) -> list[Array]:
        def merge(_: Array, pieces: Array, positions: Array) -> Step:
            merges = self._merges.get(pieces * self._count + pieces.after(), MISSING)
            order = look_up(self._ranks, merges) * pieces.size() + pieces.indices()
            words = (pieces == 0).cumsum(exclusive=1)
            firsts = order.filled(2**62).scatter(words, order, "min")
            is_chosen = (order == firsts[words]) & (merges >= 0)
            pieces, is_kept = where(is_chosen, look_up(self._joined, merges), pieces), ~is_chosen.before()
            return Step(is_chosen.any(), [pieces[is_kept], positions[is_kept]])

        return pieces.scope.repeat(merge, pieces, positions)

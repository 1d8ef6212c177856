"""Keeps an output to one of a fixed set of token sequences."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from seq2onnx.runtime.decoding.plan import Edit
from seq2onnx.runtime.decoding.sequences import Histories

_END = -1


class Trie:
    """A set of token sequences, searched by prefix. It is a sorted list, so it costs only its tokens."""

    def __init__(self, sequences: Iterable[Sequence[int]]) -> None:
        self._sorted = sorted((*sequence, _END) for sequence in sequences)
        self.longest = max(map(len, self._sorted))  # with its end token
        self.following = lru_cache(4096)(self._following)

    def _following(self, prefix: tuple[int, ...]) -> list[int]:
        """List the tokens that may follow a prefix, in rising order, with _END first if it may end there."""
        found, depth, at = [], len(prefix), bisect_left(self._sorted, prefix)
        while at < len(self._sorted) and self._sorted[at][:depth] == prefix:
            found.append(self._sorted[at][depth])
            at = bisect_left(self._sorted, (*prefix, found[-1] + 1), at)
        return found


@dataclass(frozen=True)
class FollowTrie:
    """A logits processor that keeps an output to the token sequences of a trie, from `lengths.start` on."""

    lengths: range
    trie: Trie
    end_tokens: Sequence[int]

    def __call__(self, histories: Histories) -> Edit:
        allowed = [self._allowed(tokens[self.lengths.start :]) for tokens in histories.lists()]
        return Edit.of_lists(histories.rows, allowed)._replace(closed_rows=histories.rows)

    def _allowed(self, prefix: list[int]) -> list[int]:
        following = self.trie.following(tuple(prefix))
        return [*self.end_tokens[:1], *following[1:]] if following[:1] == [_END] else following

"""Keeping an output to one of a fixed set of token sequences."""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from seq2onnx.runtime.decoding.step import Step

_END = -1


class Trie:
    """A sorted list stands in for the nodes, so that 100,000 sequences cost no more than their tokens."""

    def __init__(self, sequences: Iterable[Sequence[int]]) -> None:
        self._sorted = sorted((*sequence, _END) for sequence in sequences)
        self.longest = max(map(len, self._sorted))  # with its end token
        self.following = lru_cache(4096)(self._following)

    def _following(self, prefix: tuple[int, ...]) -> list[int]:
        """In rising order, so with _END first if the prefix is a whole sequence."""
        found, depth, at = [], len(prefix), bisect_left(self._sorted, prefix)
        while at < len(self._sorted) and self._sorted[at][:depth] == prefix:
            found.append(self._sorted[at][depth])
            at = bisect_left(self._sorted, (*prefix, found[-1] + 1), at)
        return found


@dataclass(frozen=True)
class FollowTrie:
    """The logits processor. The sequences begin after `start` tokens."""

    trie: Trie
    start: int
    end_tokens: Sequence[int]

    @property
    def lengths(self) -> range:
        return range(self.start, sys.maxsize)

    def __call__(self, step: Step, row: int, tokens: list[int]) -> None:
        allowed = self.trie.following(tuple(tokens[self.start :]))
        step.allowed.append((row, [*self.end_tokens[:1], *allowed[1:]] if allowed[:1] == [_END] else allowed))

"""Following an output's progress through the phrases that it must hold."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

Tokens = tuple[int, ...]


class Phrase(NamedTuple):
    spellings: tuple[Tokens, ...]  # any one of them will do
    once: bool = False  # a second time is forbidden
    after: int | None = None  # the index of a phrase that must come first

    @property
    def shortest(self) -> int:
        return min(map(len, self.spellings))


class Progress(NamedTuple):
    met: int = 0  # a bit for each phrase
    begun: Tokens = ()  # the longest ending of the output that begins a spelling


class PhraseMatcher:
    """An automaton over tokens, whose states are made as the search reaches them."""

    def __init__(self, phrases: Sequence[Phrase]) -> None:
        self._phrases, self.all_met = phrases, (1 << len(phrases)) - 1
        self.total = sum(phrase.shortest for phrase in phrases)
        self._ends: dict[Tokens, list[int]] = {}
        self._continuations: dict[Tokens, list[tuple[int, Tokens]]] = {}  # phrases, and the rest of each
        for index, phrase in enumerate(phrases):
            for spelling in phrase.spellings:
                self._ends.setdefault(spelling, []).append(index)
                for size in range(len(spelling)):
                    self._continuations.setdefault(spelling[:size], []).append((index, spelling[size:]))
        self._tokens = {token for spelling in self._ends for token in spelling}
        self.outlook = cache(self._outlook)

    def after(self, progress: Progress, token: int) -> Progress | None:
        """None if the token ends a phrase that may not come here."""
        met = progress.met
        if token not in self._tokens:
            return Progress(met) if progress.begun else progress
        endings = _endings((*progress.begun, token))
        for index in {index for ending in endings for index in self._ends.get(ending, ())}:
            if self._is_due(index, progress.met):
                met |= 1 << index
            elif self._phrases[index].once:
                return None
        return Progress(met, next(ending for ending in endings if ending in self._continuations))

    def _outlook(self, progress: Progress) -> tuple[int, list[int]]:
        """The fewest tokens that meet every phrase, overlaps aside, and the next tokens that lead to one."""
        saved, leads = 0, dict[int, None]()
        for ending in _endings(progress.begun):
            for index, rest in self._continuations.get(ending, ()):
                if self._is_due(index, progress.met):
                    saved, leads[rest[0]] = max(saved, self._phrases[index].shortest - len(rest)), None
        unmet = (phrase for index, phrase in enumerate(self._phrases) if not progress.met >> index & 1)
        return sum(phrase.shortest for phrase in unmet) - saved, list(leads)

    def _is_due(self, index: int, met: int) -> bool:
        after = self._phrases[index].after
        return not met >> index & 1 and (after is None or bool(met >> after & 1))


def _endings(tokens: Tokens) -> list[Tokens]:
    """Longest first, down to the empty one."""
    return [tokens[start:] for start in range(len(tokens) + 1)]

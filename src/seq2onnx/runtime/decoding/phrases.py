"""Tracks which of the phrases required by constrained beam search an output contains so far."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

Tokens = tuple[int, ...]

# These mark places in an output, as if they were tokens.
_SENTENCE_START, _AFTER_STAND_IN = -1, -2


class Phrase(NamedTuple):
    """A word or phrase that an output is required to contain, in any one of its tokenizations."""

    spellings: tuple[Tokens, ...]
    once: bool = False  # for a stand-in: a second time is forbidden, and so is a digit that would extend it
    after: int | None = None  # the index of a phrase that must come first
    capitalized: tuple[Tokens, ...] = ()  # more spellings, which count only at the start of a sentence

    @property
    def shortest(self) -> int:
        return min(map(len, self.spellings))


class Progress(NamedTuple):
    """Records which required phrases an output already contains, and the partial match at its end."""

    met: int = 0  # a bit for each phrase
    begun: Tokens = (_SENTENCE_START,)  # the longest ending of the output that begins a spelling


class PhraseMatcher:
    """An automaton that finds required phrases in an output's tokens. Its states are made on demand."""

    def __init__(self, phrases: Sequence[Phrase], text_of: Callable[[int], str]) -> None:
        self._phrases = phrases
        self._text_of = text_of
        self._ends: dict[Tokens, list[int]] = {}
        self._continuations: dict[Tokens, list[tuple[int, Tokens]]] = {}  # phrases, and the rest of each
        for index, phrase in enumerate(phrases):
            for spelling in (*phrase.spellings, *((_SENTENCE_START, *ids) for ids in phrase.capitalized)):
                self._ends.setdefault(spelling, []).append(index)
                for size in range(spelling[0] == _SENTENCE_START, len(spelling)):
                    self._continuations.setdefault(spelling[:size], []).append((index, spelling[size:]))
        self._tokens = {token for spelling in self._ends for token in spelling}
        self.outlook = cache(self._outlook)

    def after(self, progress: Progress, token: int) -> Progress | None:
        """Advance the matching of required phrases by one token, or return None if it may not come here."""
        if progress.begun == (_AFTER_STAND_IN,) and self._text_of(token)[:1].isdigit():
            return None
        met, mark = progress.met, self._sentence_start(progress, token)
        endings = _endings((*progress.begun, token)) if token in self._tokens else [()]
        for index in {index for ending in endings for index in self._ends.get(ending, ())}:
            if self._is_due(index, progress.met):
                met |= 1 << index
                mark = (_AFTER_STAND_IN,) if self._phrases[index].once else mark
            elif self._phrases[index].once:
                return None
        return Progress(met, next(ending for ending in endings if ending in self._continuations) or mark)

    def _sentence_start(self, progress: Progress, token: int) -> Tokens:
        """Return the start-of-sentence marker if the next word after this token would open a sentence."""
        text = self._text_of(token).strip()
        stays = progress.begun == (_SENTENCE_START,) and not any(map(str.isalnum, text))
        return (_SENTENCE_START,) if stays or text.endswith((".", "!", "?", ":")) else ()

    def _outlook(self, progress: Progress) -> tuple[int, list[int]]:
        """Estimate the tokens needed to add an output's missing phrases, and list those that advance one.

        The estimate ignores overlaps between phrases.
        """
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
    """List the suffixes of a token sequence, from the whole of it down to the empty one."""
    return [tokens[start:] for start in range(len(tokens) + 1)]

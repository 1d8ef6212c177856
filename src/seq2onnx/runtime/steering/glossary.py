"""Finds a glossary's source terms in a text, in a time that does not depend on how many there are."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache

import regex

from seq2onnx.documents.placeholders import UNSPACED
from seq2onnx.errors import OptionError

# In a script without spaces, each character is a unit.
_WORD = regex.compile(rf"[^\W{UNSPACED}]++|\S")
_LONGEST_WORD = 256  # normalizing a longer one could take quadratic time
# Korean writes its particles and light verbs onto the end of a word.
_KOREAN_ENDING = regex.compile(
    "들?(?:에서|에게|께서|한테|부터|까지|보다|처럼|마다|밖에|조차|으?로[서써]?|이?[나랑라며]|"
    "[은는이가을를의에께와과도만]){0,3}(?:(?:[이입였인일예하합해했할한되됩돼됐된될]|라[고는])[가-힣]{0,4})?"
)
_LONGEST_ENDING = 8
# Arabic writes "and", prepositions and the article onto the start of a word.
_ARABIC_STARTS = [
    conjunction + preposition
    for conjunction in ("", "و", "ف")
    for preposition in ("", "ب", "ل", "ك", "ال", "بال", "كال", "لل")
]

Words = tuple[str, ...]


class Glossary:
    """An index of source terms, each with its target."""

    def __init__(self, pairs: Sequence[tuple[str, str]]) -> None:
        self._targets: dict[Words, str] = {}
        self._lengths: dict[str, set[int]] = {}  # of the terms, by their first word in lower case
        for source, target in pairs:
            words = _words(source)
            if (other := self._targets.setdefault(words, target)) != target:
                raise OptionError(
                    f"The glossary gives both {other!r} and {target!r} for {source!r}. Keep one."
                )
            self._lengths.setdefault(words[0].lower(), set()).add(len(words))

    def targets(self, text: str) -> Iterator[str]:
        """Yield the target of each term in the text. Where terms overlap, the first and longest counts."""
        words, at = _words(text), 0
        while at < len(words):
            target, length = self._term_at(words, at)
            if target:
                yield target
            at += length

    def _term_at(self, words: Words, at: int) -> tuple[str | None, int]:
        """Return the target of the longest term that starts at this word, and how many words it covers."""
        for first in _bare_forms(words[at]):
            for length in sorted(self._lengths.get(first.lower(), ()), reverse=True):
                found = (first, *words[at + 1 : at + length])
                for last in _bare_forms(found[-1]):
                    term = (*found[:-1], last)
                    # A term in lower case matches any letter case.
                    if target := self._targets.get(term) or self._targets.get(tuple(map(str.lower, term))):
                        return target, len(term)
        return None, 1


indexed = lru_cache(4)(Glossary)


def _words(text: str) -> Words:
    words = _WORD.findall(text.replace("’", "'"))
    return tuple(word if len(word) > _LONGEST_WORD else unicodedata.normalize("NFC", word) for word in words)


def _bare_forms(word: str) -> list[str]:
    """List a word, and then what is left of it without the particles that its script attaches."""
    if "가" <= word[-1] <= "힣":
        cuts = range(len(word), max(0, len(word) - _LONGEST_ENDING - 1), -1)
        return [word[:cut] for cut in cuts if _KOREAN_ENDING.fullmatch(word, cut)]
    if "ء" <= word[0] <= "ي":
        stems = (word.removeprefix(start) for start in _ARABIC_STARTS)
        return list(dict.fromkeys(stem for stem in stems if stem == word or len(stem) >= 3))
    return [word]

"""Finding a glossary's source terms in a text, in a time that does not depend on how many there are."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache

from seq2onnx.errors import OptionError

# Thai, Lao, Myanmar, Khmer, kana and Han put no spaces between words, so each of their characters is a unit.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
)

Words = tuple[str, ...]


class Glossary:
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
        """Where terms overlap, the first and longest counts. One in lower case matches any letter case."""
        words, at = _words(text), 0
        while at < len(words):
            for length in sorted(self._lengths.get(words[at].lower(), ()), reverse=True):
                found = words[at : at + length]
                if target := self._targets.get(found) or self._targets.get(tuple(map(str.lower, found))):
                    yield target
                    at += len(found) - 1
                    break
            at += 1


indexed = lru_cache(4)(Glossary)


def _words(text: str) -> Words:
    return tuple(_word_pattern().findall(unicodedata.normalize("NFC", text).replace("’", "'")))


@cache
def _word_pattern() -> re.Pattern[str]:
    # \w leaves out combining marks, such as Hindi's vowels.
    marks = "".join(each for each in map(chr, range(0x300, 0x10000)) if unicodedata.category(each)[0] == "M")
    return re.compile(rf"(?:(?![{UNSPACED}])[\w{marks}])+|\S")

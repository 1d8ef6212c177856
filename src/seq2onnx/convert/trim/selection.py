"""Chooses the tokens that a trimmed vocabulary keeps."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from seq2onnx.convert.trim.scripts import characters_in, scripts_of
from seq2onnx.convert.trim.vocabulary import Vocabulary

_WORD = re.compile("[▁Ġ]?[^▁Ġ]+")
_TEXTS_AT_ONCE = 2048
_HELD_OUT, _LONGEST_BLOCK = 10, 20
_MOST_OTHER_SPELLINGS = 6000


@dataclass(frozen=True)
class TrimTo:
    """Names the texts and the Unicode scripts that a trimmed vocabulary must cover."""

    texts: Sequence[str] = ()
    scripts: frozenset[str] = frozenset()


class Selection(NamedTuple):
    """Holds the pieces that trimming keeps, and an estimate of how well they cover similar text."""

    pieces: set[str]
    missed: float | None  # the share of held-out tokens that the rest of the texts would not have kept


class _Usage:
    """Counts how often each token occurs in some texts, and collects the texts' words."""

    def __init__(self, vocabulary: Vocabulary, texts: Sequence[str]) -> None:
        self.tokens, self.words = Counter[str](), set[str]()
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            for pieces in vocabulary.split(texts[start : start + _TEXTS_AT_ONCE]):
                self.tokens.update(pieces)
                self.words.update(_WORD.findall("".join(pieces)))


def select(vocabulary: Vocabulary, wanted: TrimTo, required: Iterable[str]) -> Selection:
    """Choose the pieces that a trimmed vocabulary keeps, and estimate their coverage on held-out text."""
    always = {*vocabulary.essential, *required, *_of_scripts(vocabulary, wanted)}
    # In blocks, since neighbouring lines share their rare words.
    block = max(1, min(len(wanted.texts) // _HELD_OUT, _LONGEST_BLOCK))
    marked = [(text, at // block % _HELD_OUT == 0) for at, text in enumerate(wanted.texts)]
    rest = _Usage(vocabulary, [text for text, held in marked if not held])
    held_out = _Usage(vocabulary, [text for text, held in marked if held])
    without = {*always, *rest.tokens}
    without |= _other_spellings(vocabulary, rest.words, without)
    missed = sum(count for piece, count in held_out.tokens.items() if piece not in without)
    needed = {*always, *rest.tokens, *held_out.tokens}
    needed |= _other_spellings(vocabulary, rest.words | held_out.words, needed)
    share = missed / max(held_out.tokens.total(), 1) if wanted.texts else None
    return Selection(vocabulary.with_parts(needed), share)


def _of_scripts(vocabulary: Vocabulary, wanted: TrimTo) -> set[str]:
    """Return the vocabulary's pieces in the requested Unicode scripts, and the single characters to keep.

    Those characters are ASCII's, and those of the scripts that the given texts are written in.
    """
    texts = {piece: vocabulary.text(piece) for piece in vocabulary.ids}
    alphabet = set().union(*texts.values())
    singles = characters_in(alphabet, wanted.scripts | scripts_of(wanted.texts)) | set(string.printable)
    kept = {piece for piece in texts if len(piece) == 1 and (vocabulary.is_byte_level or piece in singles)}
    if not wanted.scripts:
        return kept
    allowed = characters_in(alphabet, wanted.scripts)
    return kept | {piece for piece, text in texts.items() if allowed.issuperset(text)}


def _other_spellings(vocabulary: Vocabulary, words: set[str], kept: set[str]) -> set[str]:
    """Return vocabulary pieces that occur inside these words but are not yet `kept`, lowest ids first.

    A model sometimes writes a word in other pieces than its tokenizer would.
    """
    ids, longest = vocabulary.ids, max(map(len, vocabulary.ids))
    found = {
        word[start:stop]
        for word in words
        for start in range(len(word))
        for stop in range(start + 1, min(start + longest, len(word)) + 1)
        if word[start:stop] in ids
    }
    return set(sorted(found - kept, key=ids.__getitem__)[:_MOST_OTHER_SPELLINGS])

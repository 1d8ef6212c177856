"""Chooses the tokens that a trimmed vocabulary keeps, by text and by Unicode script.

A script, such as Latin, is held as its four-letter code.
"""

from __future__ import annotations

import difflib
import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import NamedTuple

from seq2onnx.convert.trim.vocabulary import Vocabulary
from seq2onnx.errors import OptionError

_WORD = re.compile("[▁Ġ]?[^▁Ġ]+")
_TEXTS_AT_ONCE = 2048
_HELD_OUT, _LONGEST_BLOCK = 10, 20
_MOST_OTHER_SPELLINGS = 6000

_SHARED = {"Zyyy", "Zinh"}  # digits, punctuation, symbols and combining marks
# Languages that are often named where their scripts are meant.
_WRITTEN_IN = {"Chinese": "Han", "Japanese": "Han, Hiragana, Katakana", "Korean": "Hangul"}
# A script with a smaller share of a text's letters only appears in it, as in a quoted name.
_LEAST_SHARE = 0.005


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


def parse_scripts(names: str | Sequence[str]) -> frozenset[str]:
    """Return the codes of scripts given as names (Latin) or codes (Latn), in a list or between commas."""
    from fontTools.unicodedata import Scripts

    listed = [names] if isinstance(names, str) else names
    if not isinstance(listed, Sequence) or not all(isinstance(name, str) for name in listed):
        raise OptionError.naming("`trim_to_scripts` takes names such as Latin, not {}.", repr(names))
    known = {_key(spelling): code for code, name in Scripts.NAMES.items() for spelling in (code, name)}
    given = [name.strip() for each in listed for name in each.split(",") if name.strip()]
    if not given:
        raise OptionError.naming("`trim_to_scripts` is empty. Name scripts such as Latin,Cyrillic.")
    for name in given:
        if _key(name) not in known:
            spelled = {_key(script): script for script in Scripts.NAMES.values()}
            spelled |= {_key(language): scripts for language, scripts in _WRITTEN_IN.items()}
            nearest = [spelled[key] for key in difflib.get_close_matches(_key(name), spelled, 3, 0.3)]
            advice = f"The nearest names are {', '.join(nearest)}" if nearest else "Names look like Latin"
            raise OptionError(f"Unicode has no script {name!r}. {advice}.")
    return frozenset(known[_key(name)] for name in given)


def scripts_of(texts: Iterable[str]) -> frozenset[str]:
    """Return the scripts that these texts are written in, ignoring those that they barely use."""
    from fontTools.unicodedata import script

    characters, counts = Counter[str](), Counter[str]()
    for text in texts:
        characters.update(text)
    for character, count in characters.items():
        counts[script(character)] += count
    letters = {code: count for code, count in counts.items() if code not in _SHARED}
    return frozenset(code for code, count in letters.items() if count >= _LEAST_SHARE * sum(letters.values()))


def characters_in(characters: Iterable[str], scripts: AbstractSet[str]) -> set[str]:
    """Return those of the characters that these scripts use, or that all scripts share."""
    from fontTools.unicodedata import script_extension

    return {character for character in characters if script_extension(character) & {*scripts, *_SHARED}}


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()

"""Finds a text's words among its tokens, and turns attention between tokens into links between words."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import regex

from seq2onnx.documents.placeholders import UNSPACED
from seq2onnx.results import Link
from seq2onnx.runtime.inputs import InputTokenizer
from seq2onnx.runtime.protocol import Floats
from seq2onnx.tokenizer import Tokenizer

if TYPE_CHECKING:
    from seq2onnx.runtime.steering.protect import Masked

Range = tuple[int, int]
Found = tuple[str, str, Range]  # a word, the white space after it, and its characters in the caller's text

_INVISIBLE = r"\s\p{Cc}\p{Cf}"
_WORD_AND_GAP = regex.compile(rf"(?![{_INVISIBLE}])([^\W{UNSPACED}]++|\X)([{_INVISIBLE}]*+)")
_UNSPACED_LETTER = regex.compile(rf"(?=\w)[{UNSPACED}]")
_TRAILING_BYTES = 8  # that may follow the last word, such as a part of a character
_LINKED_ABOVE = 0.25
_TIE_BREAKER = 1.001


class Word(NamedTuple):
    """A word, or a punctuation mark, with its place among a text's characters and among its tokens."""

    text: str
    characters: Range
    tokens: Range


class WordAttention(NamedTuple):
    """How much each word of one sentence's output attends to each word of its source."""

    source_words: list[Range]
    output_words: list[Range]
    weights: Floats  # [output words, source words]

    @classmethod
    def between(cls, source: Sequence[Word], output: Sequence[Word], attention: Floats) -> WordAttention:
        """Gather the attention of tokens, [output, source], into that of words."""
        weights = word_weights(source, output, attention)
        # Marks that share a token, as in `."`, have equal weights.
        weights[spelled_alike(source, output)] *= _TIE_BREAKER
        return cls([word.characters for word in source], [word.characters for word in output], weights)

    def links(self) -> list[Link]:
        """Link each word of either side to its strongest partner, unless even that one is weak."""
        weights = self.weights
        is_best = (weights == weights.max(0, initial=0)) | (weights == weights.max(1, initial=0)[:, None])
        pairs = np.argwhere(is_best & (weights > _LINKED_ABOVE)).tolist()
        return [(*self.source_words[column], *self.output_words[row]) for row, column in pairs]


def word_weights(source: Sequence[Word], output: Sequence[Word], attention: Floats) -> Floats:
    """Turn [..., output tokens, source tokens] into each output word's shares of the source's words."""
    weights = _sum_by_word(_sum_by_word(attention, output).swapaxes(-1, -2), source).swapaxes(-1, -2)
    return np.asarray(weights / (weights.sum(-1, keepdims=True) + 1e-9), np.float32)


def _sum_by_word(rows: Floats, words: Sequence[Word]) -> Floats:
    *others, tokens, columns = rows.shape
    totals = np.zeros((*others, tokens + 1, columns))
    rows.cumsum(-2, out=totals[..., 1:, :])
    starts, stops = [word.tokens[0] for word in words], [word.tokens[1] for word in words]
    return totals.take(stops, -2) - totals.take(starts, -2)


def spelled_alike(source: Sequence[Word], output: Sequence[Word]) -> np.ndarray:
    """Tell which words are the same, as [output words, source words]."""
    return np.equal.outer([hash(word.text) for word in output], [hash(word.text) for word in source])


class Cursor:
    """Walks through a text from `start`, and finds the words of its parts, which come in order.

    If the text was `masked`, the parts have stand-ins for its protected spans.
    """

    def __init__(self, text: str, start: int = 0, masked: Masked | None = None) -> None:
        self._text, self._position = text, start + (len(masked.opening) if masked else 0)
        self._restore = masked.word_restorer() if masked and masked.spans else str

    def words(self, part: str) -> list[Found]:
        """Return the words of the next part."""
        found = []
        for word, gap in _WORD_AND_GAP.findall(part):
            written = self._restore(word)
            start = self._text.index(written, self._position)
            self._position = start + len(written)
            found.append((word, gap, (start, self._position)))
        return found


class Speller:
    """Matches words with tokens by their bytes, which works for any tokenizer and for generated tokens."""

    def __init__(self, tokenizer: Tokenizer, target: bool) -> None:
        self._tokenizer, self._is_target = tokenizer, target

        @lru_cache(1 << 16)
        def spell(token: int, skip_special: bool = True) -> bytes:
            return b"".join(tokenizer.codec.spell(token, target, skip_special).split())

        self._spell = spell

    def match_input(
        self, words: list[Found], inputs: InputTokenizer, text: str, ids: Sequence[int]
    ) -> list[Word]:
        """Find the words that end an input's text among its ids, which truncation may have cut."""
        kept, ids = inputs.kept_part(text, list(ids))
        if kept != text:
            total, count = (len(_WORD_AND_GAP.findall(each)) for each in (text, kept))
            first = len(words) - (count if self._tokenizer.truncates_left else total)  # may be in the prefix
            words = words[max(first, 0) : max(first + count, 0)]
        while ids and not self._spell(ids[-1]):  # the end token, and any language code
            ids = ids[:-1]
        return self.match(words, ids)

    def match(self, words: list[Found], ids: Sequence[int]) -> list[Word]:
        """Find words among the tokens that end with them. One that has no ordinary token is left out."""
        plain, written = list(map(self._spell, ids)), "".join([word[0] for word in words]).encode()
        # A special token takes up room only if the text shows it.
        spellings = [
            own or (name if (name := self._spell(token, False)) in written else b"")
            for token, own in zip(ids, plain, strict=True)
        ]
        spelled, ends = b"".join(spellings), list(accumulate(map(len, spellings)))
        found: list[Word] = []
        stop, slack = len(spelled), _TRAILING_BYTES
        # Backwards, because a prefix, a language tag or a chat's template may come first.
        for text, gap, characters in reversed(words):
            wanted = text.encode()
            if spelled.endswith(wanted, 0, stop):
                start = stop - len(wanted)
            else:  # the tokenizer has normalized the word, or has tokens for the gap
                wanted = b"".join(map(self._spell, self._tokenizer.split(text, self._is_target)))
                slack += len(gap.encode())
                start = spelled.rfind(wanted, max(stop - slack - len(wanted), 0), stop)
                if start < 0 or not wanted:
                    slack += 2 * len(wanted)  # enough to catch up with the tokens again
                    continue
            stop, slack = start, 0
            tokens = bisect_right(ends, start), bisect_left(ends, start + len(wanted)) + 1
            # A stand-in that the model wrote again has no characters.
            if plain[tokens[0]] and characters[0] < characters[1]:
                found.append(Word(text, characters, tokens))
        return _join_unspaced(reversed(found))


def _join_unspaced(words: Iterable[Word]) -> list[Word]:
    """Make one word of the letters that share a token, in scripts that put no spaces between words."""
    joined: list[Word] = []
    for word in words:
        shares_a_token = joined and word.tokens[0] < joined[-1].tokens[1]
        if shares_a_token and _UNSPACED_LETTER.match(word.text) and _UNSPACED_LETTER.match(joined[-1].text):
            text, (start, _), (first, _) = joined.pop()
            word = Word(text + word.text, (start, word.characters[1]), (first, word.tokens[1]))
        joined.append(word)
    return joined

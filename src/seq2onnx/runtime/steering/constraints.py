"""The phrases that one input's output must hold."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

from seq2onnx.errors import InputError, OptionError
from seq2onnx.runtime.decoding.phrases import Phrase, Tokens
from seq2onnx.runtime.decoding.request import DecodingSettings
from seq2onnx.runtime.steering.glossary import indexed
from seq2onnx.runtime.steering.protect import Masked

if TYPE_CHECKING:
    from seq2onnx.tokenizer import Tokenizer

# A term is tokenized differently after a space, after a bracket and at the start.
_CONTEXTS = ("a ", "(", "")


class Constraints:
    def __init__(self, tokenizer: Tokenizer, settings: DecodingSettings) -> None:
        self._tokenizer, self._settings, options = tokenizer, settings, settings.options
        self._glossary = indexed(options.glossary) if options.glossary else None
        self._patterns = [True] if options.protect is True else options.protect or []
        self._forced = list(map(Phrase, options.force_words_ids))
        self._spellings = cache(self._spell)
        if any(
            token in settings.end_tokens for word in options.force_words_ids for ids in word for token in ids
        ):
            raise OptionError("force_words_ids holds the end token. Tokenize with add_special_tokens=False.")
        if self._forced and (problem := settings.lack_of_room(_tokens(self._forced), "force_words_ids")):
            raise OptionError(problem)

    def mask(self, item: object) -> Masked | None:
        return Masked(item, self._patterns) if self._patterns and isinstance(item, str) else None

    def phrases(self, item: object, masked: Masked | None) -> list[Phrase]:
        """`item` is what the model reads: an input, or one of its sentences."""
        phrases = list(self._forced)
        if not (self._glossary or self._patterns):
            return phrases
        if not isinstance(item, str):
            raise InputError("glossary and protect need text. Pass a string, not token ids.")
        if self._glossary:
            phrases += [Phrase(self._spellings(term)) for term in dict.fromkeys(self._glossary.targets(item))]
        last_ordered = None
        for name in masked.stand_ins(item) if masked else ():
            is_ordered = bool(masked and masked.spans[name].is_ordered)
            phrases.append(Phrase(self._spellings(name), True, last_ordered if is_ordered else None))
            last_ordered = len(phrases) - 1 if is_ordered else last_ordered
        if phrases and (
            problem := self._settings.lack_of_room(_tokens(phrases), "Placing the terms and spans")
        ):
            raise InputError(problem)
        return phrases

    def _spell(self, term: str) -> tuple[Tokens, ...]:
        tokenizer, found = self._tokenizer, []
        contexts = tokenizer.encode_parts([context.strip() for context in _CONTEXTS])
        for before, ids in zip(
            contexts, tokenizer.encode_parts([each + term for each in _CONTEXTS]), strict=True
        ):
            spelling = tuple(ids[len(before) :])
            # Normalizing may change a term, and then its tokens do not put it in the output.
            if ids[: len(before)] == before and _composed(tokenizer.decode(spelling)) == _composed(term):
                found.append(spelling)
        if not found:
            written = tokenizer.decode(tokenizer.encode_prefix(term))
            raise InputError(
                f"The model's vocabulary cannot spell the term {term!r}, only {written!r}. "
                "Change the term, or keep it as it is in the input with protect."
            )
        return tuple(dict.fromkeys(found))


def _tokens(phrases: Iterable[Phrase]) -> int:
    return sum(phrase.shortest for phrase in phrases)


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()

"""Turns `glossary`, `protect` and `force_words_ids` into the phrases that one input's output must hold."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache

from seq2onnx.errors import InputError, OptionError
from seq2onnx.runtime.decoding.phrases import Phrase, Tokens
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.steering.glossary import indexed
from seq2onnx.runtime.steering.protect import Masked
from seq2onnx.tokenizer import Tokenizer

# A term is tokenized differently after a space, after a bracket and at the start.
_CONTEXTS = ("a ", "(", "")
_MARKS = ",.:;)"


class Constraints:
    """The glossary terms, protected spans and forced words of one call. Impossible ones are refused."""

    def __init__(self, tokenizer: Tokenizer, settings: DecodingSettings) -> None:
        self._tokenizer, self._settings, options = tokenizer, settings, settings.options
        self._glossary = indexed(options.glossary) if options.glossary else None
        self.patterns = [True] if options.protect is True else options.protect or []
        self._forced = list(map(Phrase, options.force_words_ids))
        self._spellings, self._stand_in_spellings = cache(self._spell), cache(self._spell_stand_in)
        spellings = [ids for word in options.force_words_ids for ids in word]
        if not all(map(settings.end_tokens.isdisjoint, spellings)):
            raise OptionError.naming(
                "`force_words_ids` holds the end token. Tokenize with add_special_tokens=False."
            )
        if self._forced and (problem := settings.lack_of_room(_tokens(self._forced), "`force_words_ids`")):
            raise OptionError(problem)
        self._reserved = [options.prefix, options.target_prefix, *map(tokenizer.decode, spellings)]

    def mask(self, text: str) -> Masked | None:
        """Replace a text's protected spans with placeholders, if the `protect` option is set."""
        return Masked(text, self.patterns, self.reserved(text)) if self.patterns else None

    def reserved(self, text: str) -> str:
        """Return what else the options put into the output for a text. No stand-in may resemble it."""
        return "\n".join([*self._reserved, *set(self._glossary.targets(text) if self._glossary else ())])

    def phrases(self, text: str | None, masked: Masked | None) -> list[Phrase]:
        """List the phrases that the output for a source text must contain. The text is None for token ids."""
        phrases = list(self._forced)
        if not (self._glossary or self.patterns):
            return phrases
        if text is None:
            raise InputError.naming("`glossary` and `protect` need text. Pass a string, not token ids.")
        if self._glossary:
            terms = dict.fromkeys(self._glossary.targets(masked.without_stand_ins(text) if masked else text))
            phrases += map(self._term, terms)
        stand_ins = (
            [(name, masked.spans[name].is_ordered) for name in masked.stand_ins(text)] if masked else []
        )
        return self.with_stand_ins(phrases, stand_ins)

    def with_stand_ins(self, others: Sequence[Phrase], stand_ins: Iterable[tuple[str, bool]]) -> list[Phrase]:
        """Add a phrase for each stand-in. Those marked true keep their order, and only a number may recur."""
        phrases, last_ordered = list(others), None
        for name, is_ordered in stand_ins:
            after = last_ordered if is_ordered else None
            phrases.append(Phrase(self._stand_in_spellings(name), once=not name.isdigit(), after=after))
            last_ordered = len(phrases) - 1 if is_ordered else last_ordered
        problem = self._settings.lack_of_room(_tokens(phrases), "Placing the terms and spans")
        if phrases and problem:
            raise InputError(problem)
        return phrases

    def _spell_stand_in(self, name: str) -> tuple[Tokens, ...]:
        """List a stand-in's spellings, also those whose last token takes in a mark, as "1," does."""
        plain = self._phrase(name).spellings
        marked = (ids for mark in _MARKS for ids in self._spellings(name + mark))
        return (*plain, *(ids for ids in marked if not any(ids[: len(each)] == each for each in plain)))

    def _term(self, term: str) -> Phrase:
        """Tokenize a glossary's target term as a required phrase. It may open a sentence with a capital."""
        if not term.split()[0].islower():
            return self._phrase(term)
        return self._phrase(term)._replace(capitalized=self._spellings(term[0].title() + term[1:]))

    def _phrase(self, term: str) -> Phrase:
        if spellings := self._spellings(term):
            return Phrase(spellings)
        written = self._tokenizer.decode(self._tokenizer.encode_prefix(term))
        raise InputError.naming(
            "The model's vocabulary cannot spell the term {!r}, only {!r}. "
            "Change the term, or keep it as it is in the input with `protect`.",
            term,
            written,
        )

    def _spell(self, term: str) -> tuple[Tokens, ...]:
        tokenizer, found = self._tokenizer, []
        contexts = tokenizer.encode_parts([context.strip() for context in _CONTEXTS])
        in_context = tokenizer.encode_parts([context + term for context in _CONTEXTS])
        for before, ids in zip(contexts, in_context, strict=True):
            spelling = tuple(ids[len(before) :])
            # Normalizing may change a term, and then its tokens do not put it in the output.
            is_exact = ids[: len(before)] == before and _composed(tokenizer.decode(spelling)) == _composed(
                term
            )
            if is_exact and self._settings.end_tokens.isdisjoint(spelling):
                found.append(spelling)
        return tuple(dict.fromkeys(found))


def _tokens(phrases: Iterable[Phrase]) -> int:
    return sum(phrase.shortest for phrase in phrases)


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()

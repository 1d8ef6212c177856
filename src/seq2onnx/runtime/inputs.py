"""Turns a caller's inputs into token ids that the model can take, or says why they cannot be used."""

from __future__ import annotations

import re
import reprlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from seq2onnx.errors import InputError
from seq2onnx.options import GenerationOptions
from seq2onnx.runtime import notices
from seq2onnx.runtime.notices import Notice
from seq2onnx.runtime.protocol import Limits
from seq2onnx.tokenizer.tokenizer import LONE_MESSAGE, VISIBLE, Tokenizer, with_user_text

if TYPE_CHECKING:
    from seq2onnx.tokenizer.chat import Message

T = TypeVar("T")
Input = str | Sequence[int]

# Of a very long text, only the end that truncation keeps is tokenized, so that refusing it is quick.
# In characters per allowed token: the first settles ordinary text, and the second covers long runs of spaces.
_SHORT_EXCERPT, _LONG_EXCERPT = 16, 256
# Tokens near an excerpt's cut may differ from the whole text's.
_UNSURE_TOKENS = 64
_WORD = re.compile(r"[A-Za-z0-9]+|\S")
_IGNORED_LABEL = -100  # what Transformers pads labels with


class InputTokenizer:
    """Tokenizes and checks one side of a model: its sources or its targets.

    With the option `chat_template`, each source is the last user message of `chat`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        limits: Limits,
        options: GenerationOptions,
        *,
        target: bool = False,
        chat: Sequence[Message] = LONE_MESSAGE,
        can_split: bool = True,
    ) -> None:
        self._tokenizer, self._options, self._is_target = tokenizer, options, target
        self._noun, self._prefix = ("target", "") if target else ("input", options.prefix)
        self._chat, self._can_split = chat, can_split and not target
        self._chat_frame = tokenizer.chat_frame(chat) if options.chat_template and not target else None
        self._vocabulary = limits.target_vocabulary if target else limits.source_vocabulary
        self._model_limit = limits.target_length if target else limits.source_length
        self.limit = options.input_limit(self._model_limit)
        if len(chat) > 1 and (taken := sum(map(len, self._chat_frame or ()))) >= self.limit:
            raise InputError(
                f"The other messages take {taken:,} of the input's {self.limit:,} tokens, and leave none for "
                "the last user message. Send fewer messages."
            )

    def tokenize(self, inputs: Sequence[object]) -> list[list[int] | InputError]:
        """Return each input's token ids, or the error that says what is wrong with it."""
        encoded = self._encode_together(inputs)
        results: list[list[int] | InputError] = []
        for index, item in enumerate(inputs):
            try:
                results.append(
                    self._checked(encoded[index] if index in encoded else self._tokenize_one(item))
                )
            except InputError as error:
                results.append(error.with_traceback(None))
        return results

    def notices(self, item: object, ids: list[int]) -> list[Notice]:
        """List what the caller should know about an input, such as characters that the model never saw."""
        found = list(self._unknown_characters(item, ids))
        if self._is_target:
            return found
        tokenizer, text = self._tokenizer, self._prefix + item if isinstance(item, str) else None
        expected = tokenizer.expected_prefix.strip()
        if expected and text is not None and not text.lstrip().startswith(expected):
            found.append(notices.missing_prefix(tokenizer.expected_prefix))
        if tokenizer.languages.lacks_target(self._options, text):
            found.append(notices.missing_target_language(tokenizer.languages.advice))
        return found

    def within_reach(self, text: str) -> str:
        """Refuse a text that is far too long before any work on it, or with truncation drop its far end."""
        size = self._excerpt_size(_LONG_EXCERPT)
        if len(text) > size and not self._options.truncation:
            raise self._too_long(f"{len(text):,} characters")
        return text[-size:] if self._tokenizer.truncates_left else text[:size]

    def count(self, text: str) -> int:
        """Count the tokens of an input of any length. The count of a very long one is a little high."""
        size = self._excerpt_size(_SHORT_EXCERPT)
        starts = range(0, len(text) + 1, size)
        return sum(len(self._encode([self._prefix + text[at : at + size]])[0]) for at in starts)

    def kept_text(self, text: str, ids: list[int]) -> str:
        """Return the words of a text that are in its `ids`, which is all of them unless it was truncated."""
        if len(ids) < self.limit or not self._options.truncation:
            return text
        words = [word.span() for word in _WORD.finditer(text)]

        def first(count: int) -> str:
            return text[words[-count][0] :] if self._tokenizer.truncates_left else text[: words[count - 1][1]]

        counts = range(1, len(words) + 1)
        kept = bisect_right(counts, self.limit, key=lambda count: len(self._encode_excerpt(first(count))))
        return first(kept) if kept else ""

    def kept_part(self, text: str, ids: list[int]) -> tuple[str, list[int]]:
        """Return a text's `kept_text`, and its ids without any ordinary token that follows those words."""
        kept = self.kept_text(text, ids)
        if kept != text and not self._tokenizer.truncates_left:
            ids = self._encode_excerpt(kept)
        return kept, ids[: len(ids) - len(self._chat_frame[1])] if self._chat_frame else ids

    def _unknown_characters(self, item: object, ids: list[int]) -> Iterator[Notice]:
        if isinstance(item, str) and self._tokenizer.unknown_id(self._is_target) in ids:
            for excerpt, _ in self._excerpts(item):
                if characters := self._tokenizer.unknown_characters(excerpt, self._is_target):
                    yield notices.unknown_characters(characters)
                    return

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self._is_target:
            return self._tokenizer.encode_targets(texts, self._options.tgt_lang)
        if self._chat_frame:
            tagged = (self._tokenizer.languages.tagged(text, self._options.tgt_lang) for text in texts)
            return [self._tokenizer.encode_chat(with_user_text(self._chat, text)) for text in tagged]
        return self._tokenizer.encode(texts, self._options.src_lang, self._options.tgt_lang)

    def _encode_together(self, inputs: Sequence[object]) -> dict[int, list[int]]:
        """Tokenize the texts of ordinary length in one call. If one is bad, return none of them."""
        most = self._excerpt_size(_SHORT_EXCERPT)
        texts = {at: item for at, item in enumerate(inputs) if isinstance(item, str) and len(item) <= most}
        try:
            rows = self._encode([self._prefix + text for text in texts.values()]) if texts else []
        except InputError:
            return {}
        return dict(zip(texts, rows, strict=True))

    def _excerpt_size(self, per_token: int) -> int:
        return (self.limit + _UNSURE_TOKENS) * per_token

    def _tokenize_one(self, item: object) -> list[int]:
        if isinstance(item, str):
            return self._encode_excerpt(item)
        if not (isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim == 1)):
            raise InputError(
                f"The {self._noun} is a {type(item).__name__}. Pass a string or a list of token ids."
            )
        if self._prefix:
            raise InputError.naming(
                "`prefix` cannot be put before token ids. Pass text, or set `prefix` to None."
            )
        if self._chat_frame:
            raise InputError.naming(
                "`chat_template` cannot be applied to token ids. Pass text, or turn it off."
            )
        item = self._without_padding(item)
        self._refuse_if_long(len(item))
        for token in item:
            if not isinstance(token, Integral) or isinstance(token, bool):
                raise InputError(f"The {self._noun} holds {reprlib.repr(token)}. Token ids must be integers.")
        return [int(token) for token in item]

    def _without_padding(self, ids: Any) -> Any:
        """Strip the padding from a row of token ids that came from a padded batch."""
        padding = (self._tokenizer.pad_id, _IGNORED_LABEL if self._is_target else None)
        ends = self._options.eos_token_id

        def is_among(index: int, tokens: Sequence[int | None]) -> bool:
            return isinstance(ids[index], Integral) and ids[index] in tokens

        start, stop = 0, len(ids)
        while stop and is_among(stop - 1, padding):
            stop -= 1
        if stop < len(ids) and is_among(stop, ends):  # the end token doubles as padding
            stop += 1
        if self._is_target:
            # A model can generate the pad token. It is padding only after the end token or its language code.
            has_ended = any(is_among(index, ends) for index in range(max(stop - 2, 0), stop))
            return ids[:stop] if has_ended else ids
        while start < stop - 1 and is_among(start, padding):
            start += 1
        return ids[start:stop]

    def _excerpts(self, text: str) -> Iterator[tuple[str, bool]]:
        """Yield a short and then a long excerpt of an input text, each with whether it is the whole text."""
        for size in map(self._excerpt_size, (_SHORT_EXCERPT, _LONG_EXCERPT)):
            part = text[-size:] if self._tokenizer.truncates_left else text[:size]
            yield self._prefix + part, len(text) <= size

    def _encode_excerpt(self, text: str) -> list[int]:
        for excerpt, is_whole in self._excerpts(text):
            ids = self._encode([excerpt])[0]
            if is_whole:
                return ids
            if len(ids) > self.limit + _UNSURE_TOKENS:
                break
        if not self._options.truncation:
            raise self._too_long(f"{len(text):,} characters")
        return ids

    def _checked(self, ids: list[int]) -> list[int]:
        if not ids:
            raise InputError(f"The {self._noun} has no tokens. Pass at least one.")
        self._refuse_if_long(len(ids))
        if len(ids) > self.limit:
            ids = self._truncate(ids)
        if (images := self._tokenizer.image_ids) and not self._is_target and not images.isdisjoint(ids):
            raise InputError(
                "The input holds an image's placeholder token, but an export has no vision tower and reads "
                "only text. Remove the placeholder, or run the checkpoint in Transformers."
            )
        for token in (min(ids), max(ids)):
            if not 0 <= token < self._vocabulary:
                raise InputError(
                    f"The {self._noun} holds the token id {token}, which is outside the model's vocabulary. "
                    f"Use ids from 0 to {self._vocabulary - 1}, from the model's own tokenizer."
                )
        return ids

    def _truncate(self, ids: list[int]) -> list[int]:
        if self._is_target:
            frame = self._tokenizer.languages.target_frame(self._options.tgt_lang)
            return self._tokenizer.truncate(ids, self.limit, frame)
        return self._tokenizer.truncate(ids, self.limit, self._chat_frame)

    def _refuse_if_long(self, tokens: int) -> None:
        if tokens > self.limit and not self._options.truncation:
            raise self._too_long(f"{tokens:,} tokens")

    def _too_long(self, size: str) -> InputError:
        if self.limit == self._model_limit:
            reason, remedy = "the model takes at most", "Shorten it"
        else:
            reason, remedy = "`max_input_tokens` allows", "Raise `max_input_tokens`"
        splitting = " To translate a document, use `split_sentences`, and to summarize one, `chunk_tokens`."
        return InputError.naming(
            f"The {self._noun} has {size}, and {reason} {self.limit:,} tokens. {remedy}, or cut it with "
            f"`truncation`.{splitting if self._can_split else ''}"
        )


def all_usable(items: Iterable[T | InputError], single: bool, noun: str | None = None) -> list[T]:
    """Return the items as a list, or raise the first error among them.

    Unless the item is `single`, the error gives its index, or with a `noun` its number from 1: "Text 2".
    """
    usable: list[T] = []
    for index, item in enumerate(items):
        if isinstance(item, InputError):
            raise item if single else at_index(index, item, noun)
        usable.append(item)
    return usable


def at_index(index: int, error: InputError, noun: str | None = None) -> InputError:
    """Return an input's error with its place among several inputs."""
    return InputError.naming("{}: {}", f"{noun} {index + 1}" if noun else f"At index {index}", error)


def is_blank(item: object) -> bool:
    return isinstance(item, str) and not VISIBLE.search(item)


def is_missing(item: object) -> bool:
    """Tell whether an input is an empty cell of a table: None, NaN or pandas' NA."""
    is_nan = isinstance(item, float | np.floating) and bool(np.isnan(item))
    return item is None or is_nan or type(item).__name__ == "NAType"


def as_iterator(inputs: Any) -> Iterator[object]:
    """Iterate over several inputs, and refuse a collection whose items would not be those in order."""
    if isinstance(inputs, str):
        raise InputError("This call takes an iterable of inputs. For one string, call generate.")
    with suppress(TypeError):
        if not (isinstance(inputs, bytes | bytearray | dict | set) or hasattr(inputs, "columns")):
            items: Iterator[object] = iter(inputs)
            return items
    raise InputError(
        f"Cannot read a {type(inputs).__name__}. Pass a string, a list of token ids, or a list of either."
    )


def as_batch(inputs: object) -> tuple[list[object], bool]:
    """Return the inputs as a list, and whether they were a single string or list of token ids."""
    if isinstance(inputs, str):
        return [inputs], True
    items = list(as_iterator(inputs))
    return ([items], True) if items and isinstance(items[0], Integral) else (items, False)

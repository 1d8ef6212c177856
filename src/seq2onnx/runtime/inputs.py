"""Turns a caller's inputs into token ids that the model can take, or says why they cannot be used."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from seq2onnx.errors import InputError
from seq2onnx.options import DEFAULT_INPUT_TOKENS, GenerationOptions

Input = str | Sequence[int]

# Only the head of a very long text is tokenized, so that refusing it is quick. These are characters per
# allowed token: the first head settles ordinary text, and the second covers long runs of spaces.
_SHORT_HEAD, _LONG_HEAD = 16, 256
# Tokens near a head's end may differ from the whole text's.
_UNSURE_TOKENS = 64


@dataclass(frozen=True)
class InputTokenizer:
    """Tokenizes and checks one side of a model: its sources or its targets."""

    noun: str
    encode: Callable[[list[str]], list[list[int]]]
    truncate: Callable[[list[int], int], list[int]]
    vocabulary: int
    model_limit: int | None
    options: GenerationOptions
    prefix: str = ""

    @property
    def limit(self) -> int:
        limits = [limit for limit in (self.options.max_input_tokens, self.model_limit) if limit]
        return min(limits, default=DEFAULT_INPUT_TOKENS)

    def tokenize(self, inputs: Sequence[object]) -> list[list[int] | InputError]:
        """Each input's token ids, or what is wrong with it."""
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

    def _encode_together(self, inputs: Sequence[object]) -> dict[int, list[int]]:
        """The texts of ordinary length, by index. None of them if one is bad: each is then tried alone."""
        most = self._head_size(_SHORT_HEAD)
        texts = {at: item for at, item in enumerate(inputs) if isinstance(item, str) and len(item) <= most}
        try:
            rows = self.encode([self.prefix + text for text in texts.values()]) if texts else []
        except InputError:
            return {}
        return dict(zip(texts, rows, strict=True))

    def _head_size(self, per_token: int) -> int:
        return (self.limit + _UNSURE_TOKENS) * per_token

    def _tokenize_one(self, item: object) -> list[int]:
        if isinstance(item, str):
            return self._encode_head(item)
        if not (isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim == 1)):
            raise InputError(
                f"The {self.noun} is a {type(item).__name__}. Pass a string or a list of token ids."
            )
        if self.prefix:
            raise InputError("prefix cannot be put before token ids. Pass text, or include the prefix's ids.")
        self._refuse_if_long(len(item))
        for token in item:
            if not isinstance(token, Integral) or isinstance(token, bool):
                raise InputError(f"The {self.noun} holds {reprlib.repr(token)}. Token ids must be integers.")
        return [int(token) for token in item]

    def _encode_head(self, text: str) -> list[int]:
        for size in map(self._head_size, (_SHORT_HEAD, _LONG_HEAD)):
            ids = self.encode([self.prefix + text[:size]])[0]
            if len(text) <= size:
                return ids
            if len(ids) > self.limit + _UNSURE_TOKENS:
                break
        if not self.options.truncation:
            raise self._too_long(f"{len(text):,} characters")
        return ids

    def _checked(self, ids: list[int]) -> list[int]:
        if not ids:
            raise InputError(f"The {self.noun} has no tokens. Pass at least one.")
        self._refuse_if_long(len(ids))
        if len(ids) > self.limit:
            ids = self.truncate(ids, self.limit)
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocabulary:
                raise InputError(
                    f"The {self.noun} holds the token id {token}, which is outside the model's vocabulary. "
                    f"Use ids from 0 to {self.vocabulary - 1}, from the model's own tokenizer."
                )
        return ids

    def _refuse_if_long(self, tokens: int) -> None:
        if tokens > self.limit and not self.options.truncation:
            raise self._too_long(f"{tokens:,} tokens")

    def _too_long(self, size: str) -> InputError:
        if self.limit == self.model_limit:
            reason, remedy = "the model takes at most", "Shorten it"
        else:
            reason, remedy = "max_input_tokens allows", "Raise max_input_tokens"
        return InputError(
            f"The {self.noun} has {size}, and {reason} {self.limit:,} tokens. {remedy}, or cut it with "
            "truncation. To translate a document, use split_sentences."
        )


def as_batch(inputs: object) -> tuple[list[object], bool]:
    """The inputs as a list, and whether they were a single input: a string or a list of token ids."""
    if isinstance(inputs, str):
        return [inputs], True
    try:
        if isinstance(inputs, bytes | bytearray | dict | set):
            raise TypeError
        items = list(inputs)  # type: ignore[call-overload]
    except TypeError:
        raise InputError(
            f"Cannot read a {type(inputs).__name__}. Pass a string, a list of token ids, or a list of either."
        ) from None
    return ([items], True) if items and isinstance(items[0], Integral) else (items, False)

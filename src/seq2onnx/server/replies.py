"""Builds replies in OpenAI's shapes, whole or in chunks. A list that can be long is an iterator."""

from __future__ import annotations

import math
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from seq2onnx.server.tasks import Choice, Update

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for the infinity that JSON lacks


class Reply(ABC):
    """Builds the JSON of one request's reply. A subclass gives the shape of one route."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, input_tokens: int) -> None:
        self.input_tokens, self.output_tokens = input_tokens, 0
        self.warnings: list[str] = []
        self._id, self._created, self._model = self.id_prefix + uuid.uuid4().hex, int(time.time()), model

    def whole(self, updates: Iterable[Update]) -> Json:
        """Build the JSON body of a reply that is not streamed, from the final outputs of all its prompts."""
        choices = sorted((each for update in updates for each in update.choices), key=lambda c: c.index)
        written = (self._choice(choice, is_chunk=False) for choice in choices)
        return self._body(self.whole_object, written, usage(self.input_tokens, self.output_tokens))

    def opening_chunks(self, choices: int) -> list[Json]:
        """Give the chunks that start a stream of this many choices, before any text."""
        return []

    def chunk(self, choice: Choice) -> Json:
        """Build the chunk of a stream that carries a piece of one choice."""
        written = [self._choice(choice, is_chunk=True)]
        # Only log-probabilities make a chunk long, and one without an iterator is quicker to encode.
        return self._body(self.chunk_object, written if choice.logprobs is None else iter(written), None)

    def usage_chunk(self) -> Json:
        """Build the last chunk of a stream, which counts its tokens."""
        return self._body(self.chunk_object, [], usage(self.input_tokens, self.output_tokens))

    @abstractmethod
    def _content(self, choice: Choice, is_chunk: bool) -> Json:
        """Return the fields that hold a choice's text and log-probabilities."""

    def _choice(self, choice: Choice, is_chunk: bool) -> Json:
        fields = self._content(choice, is_chunk)
        fields |= {"index": choice.index, "finish_reason": choice.finish_reason}
        if choice.score is not None and math.isfinite(choice.score):
            fields["score"] = choice.score
        if choice.alignments is not None:
            fields["alignments"] = choice.alignments
        return fields

    def _body(self, kind: str, choices: Iterable[Json], usage: Json | None) -> Json:
        head = {"id": self._id, "object": kind, "created": self._created, "model": self._model}
        body = head | {"choices": choices, "usage": usage}
        warnings, self.warnings = self.warnings, []  # a stream sends them once
        return body | {"warnings": warnings} if warnings else body


class TextReply(Reply):
    """Builds a reply of `/v1/completions`."""

    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def _content(self, choice: Choice, is_chunk: bool) -> Json:
        if (tokens := choice.logprobs) is None:
            return {"text": choice.text, "logprobs": None}
        logprobs = {
            "tokens": (token.text for token in tokens),
            "token_logprobs": (finite(token.logprob) for token in tokens),
            "top_logprobs": (_by_text([*token.top, (token.text, token.logprob)]) for token in tokens),
            "text_offset": (token.offset for token in tokens),
        }
        return {"text": choice.text, "logprobs": logprobs}


class ChatReply(Reply):
    """Builds a reply of `/v1/chat/completions`."""

    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def opening_chunks(self, choices: int) -> list[Json]:
        """Open each choice with an empty chunk that names its role, in the order of their indices.

        The openai client numbers choices as they first appear, and counts a first chunk's logprobs twice.
        """
        empty = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._body(self.chunk_object, [empty | {"index": index}], None) for index in range(choices)]

    def _content(self, choice: Choice, is_chunk: bool) -> Json:
        # Clients join a stream's deltas field by field, so only the opening chunk names the role.
        role = {} if is_chunk else {"role": "assistant"}
        tokens = (
            _chat_token(token.text, token.logprob) | {"top_logprobs": [_chat_token(*t) for t in token.top]}
            for token in choice.logprobs or ()
        )
        return {
            "delta" if is_chunk else "message": role | {"content": choice.text},
            "logprobs": None if choice.logprobs is None else {"content": tokens, "refusal": None},
        }


def usage(input_tokens: int, output_tokens: int) -> Json:
    """Build the `usage` object, which counts a request's tokens."""
    return {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
    }


def finite(logprob: float) -> float:
    """Return a log-probability that JSON can hold, with OpenAI's stand-in for minus infinity."""
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE


def _by_text(tokens: list[tuple[str, float]]) -> dict[str, float]:
    """Map each token's text to its log-probability. Of two tokens with one spelling, the first is kept."""
    found: dict[str, float] = {}
    for text, logprob in tokens:
        found.setdefault(text, finite(logprob))
    return found


def _chat_token(text: str, logprob: float) -> Json:
    return {"token": text, "logprob": finite(logprob), "bytes": list(text.encode())}

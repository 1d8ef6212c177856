"""What is asked of a scheduler, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np

from seq2onnx.errors import OptionError
from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.protocol import Limits

FinishReason = Literal["stop", "length"]

# Up to this many standing bans join a step's one scatter. More are cheaper as an array per row.
_FEW_SUPPRESSED = 32
# A source's rows share a cache and each attends over all of it, so more samples than this run apart.
_MOST_SHARED_SAMPLES = 16


class Output(NamedTuple):
    token_ids: list[int]  # without the start token
    score: float | None
    finish_reason: FinishReason


class Settings:
    """Options checked against one model and prepared for decoding. Any number of requests may share them."""

    def __init__(self, options: GenerationOptions, limits: Limits, prefix: Sequence[int] = ()) -> None:
        start, first = options.decoder_start_token_id, options.forced_bos_token_id
        if start is None:
            raise OptionError("The checkpoint names no start token. Pass decoder_start_token_id.")
        _check_token_ids(options, prefix, limits.target_vocabulary)
        self.options = options
        self.vocabulary = limits.target_vocabulary
        rows = options.num_beams if options.num_beams > 1 else options.num_return_sequences
        runs_apart = options.num_beams == 1 and rows > _MOST_SHARED_SAMPLES
        # Each source becomes `copies` requests of `width` rows.
        self.width, self.copies = (1, rows) if runs_apart else (rows, 1)
        # A forced first token is often a language code, so it stays ahead of the prefix.
        self.prompt = [start, first, *prefix] if prefix and first is not None else [start, *prefix]
        self.forced_first = None if prefix else first
        self.min_length, self.max_length = options.length_limits(len(self.prompt))
        if limits.target_length is not None:
            self.max_length = min(self.max_length, limits.target_length + 1)  # the last token is never fed
        if len(self.prompt) >= self.max_length:
            raise OptionError(
                f"target_prefix leaves no room to generate: the output is limited to {self.max_length - 1} "
                "tokens. Shorten it, or raise max_new_tokens if the model allows more."
            )
        self.end_tokens = frozenset(options.eos_token_id)
        self._prepare_bans(limits.target_vocabulary)

    def finish_reason(self, token: int, length: int) -> FinishReason | None:
        """Why `token` ends an output that it brings to `length` tokens, if it does."""
        if length < self.max_length:
            return "stop" if token in self.end_tokens else None
        return "stop" if token in self.end_tokens and not self.options.forced_eos_token_id else "length"

    def _prepare_bans(self, vocabulary: int) -> None:
        words = self.options.bad_words_ids
        # Transformers does not let a bad word ban the end token on its own.
        banned = {word[0] for word in words if len(word) == 1} - self.end_tokens
        banned.update(self.options.suppress_tokens)
        if len(banned) == vocabulary:
            raise OptionError("suppress_tokens and bad_words_ids ban every token. Allow at least one.")
        many = len(banned) > _FEW_SUPPRESSED
        self.few_suppressed = [] if many else sorted(banned)
        self.many_suppressed = np.array(sorted(banned)) if many else None
        # Longer bad words, found by their next-to-last token.
        self.bad_words: dict[int, list[list[int]]] = {}
        for word in words:
            if len(word) > 1:
                self.bad_words.setdefault(word[-2], []).append(list(word))


@dataclass(eq=False, slots=True)
class Request:
    """One source to decode. It holds no search state while it waits."""

    source: Sequence[int]
    settings: Settings
    owner: Any = None  # the caller's own reference; decoding never reads it
    copy: int = 0  # which of the source's `settings.copies` this is
    outputs: list[Output] | None = None  # best first, once finished
    peek: Callable[[], list[int]] | None = None  # set by the scheduler while the request runs

    def settled(self) -> list[int]:
        """The tokens that the best output is by now certain to start with. For the scheduler's thread."""
        if self.outputs is not None:
            return self.outputs[0].token_ids
        return self.peek() if self.peek else []


def _check_token_ids(options: GenerationOptions, prefix: Sequence[int], vocabulary: int) -> None:
    named = {
        "decoder_start_token_id": [options.decoder_start_token_id or 0],
        "forced_bos_token_id": [options.forced_bos_token_id or 0],
        "forced_eos_token_id": options.forced_eos_token_id,
        "eos_token_id": options.eos_token_id,
        "suppress_tokens": options.suppress_tokens,
        "begin_suppress_tokens": options.begin_suppress_tokens,
        "bad_words_ids": chain.from_iterable(options.bad_words_ids),
        "target_prefix": prefix,
    }
    for name, ids in named.items():
        if (largest := max(ids, default=0)) >= vocabulary:
            raise OptionError(
                f"{name} holds the token id {largest}, which is outside the model's vocabulary. "
                f"Use ids from 0 to {vocabulary - 1}."
            )

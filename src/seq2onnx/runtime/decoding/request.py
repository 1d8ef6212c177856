"""What is asked of a scheduler, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from seq2onnx.errors import OptionError, OptionMessage
from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.decoding import processors
from seq2onnx.runtime.decoding.callbacks import CallBack, Callbacks
from seq2onnx.runtime.decoding.choices import FollowTrie, Trie
from seq2onnx.runtime.decoding.phrases import Phrase
from seq2onnx.runtime.decoding.stopping import StopStrings
from seq2onnx.runtime.protocol import Limits

FinishReason = Literal["stop", "length"]

NO_TOKEN_LEFT = (
    "The logits processors and constraints ban every token that could come next. Allow at least one."
)


class Output(NamedTuple):
    token_ids: list[int]  # without the start token
    score: float | None
    finish_reason: FinishReason
    token_logprobs: list[float] | None = None
    top_logprobs: list[list[tuple[int, float]]] | None = None


class DecodingSettings:
    """Options checked against one model and prepared for decoding. Any number of requests may share them."""

    def __init__(
        self,
        options: GenerationOptions,
        limits: Limits,
        prefix: Sequence[int] = (),
        *,
        choices: Trie | None = None,
        stop_strings: StopStrings | None = None,
        callbacks: Callbacks | None = None,
        text_of: Callable[[int], str] = lambda token: "",
    ) -> None:
        """`prefix`, `choices` and `stop_strings` are those options in tokens. `text_of` decodes a token."""
        start, first = options.decoder_start_token_id, options.forced_bos_token_id
        if start is None:
            raise OptionError.naming("The checkpoint names no start token. Pass `decoder_start_token_id`.")
        options.check_token_ids(limits.target_vocabulary, target_prefix=prefix)
        self.options, self.text_of = options, text_of
        self.vocabulary = limits.target_vocabulary
        self.beam_size = options.num_beams if options.num_beams > 1 else options.num_return_sequences
        # A forced first token is often a language code, so it stays ahead of the prefix.
        self.prompt = [start, first, *prefix] if prefix and first is not None else [start, *prefix]
        self.min_length, self.max_length = options.length_limits(len(self.prompt))
        if limits.target_length is not None:
            self.max_length = min(self.max_length, limits.target_length + 1)  # the last token is never fed
        if len(self.prompt) >= self.max_length:
            raise OptionError.naming(
                f"`target_prefix` leaves no room to generate: the output is limited to {self.max_length - 1} "
                "tokens. Shorten it, or raise `max_new_tokens` if the model allows more."
            )
        # Built-in bans may leave no token, as in Transformers. With these, that is the caller's mistake.
        self.needs_a_token = bool(choices or (callbacks and callbacks.sees_scores) or options.sequence_bias)
        self.end_tokens = frozenset(options.eos_token_id)
        self.first_free = len(self.prompt) + (
            first is not None and not prefix
        )  # the length before a free token
        self.callbacks = callbacks if callbacks and callbacks.sees_scores else None
        self.stopping_criteria: list[Callable[[list[int]], bool]] = [stop_strings] if stop_strings else []
        if callbacks and callbacks.stopping_criteria:
            self.stopping_criteria.append(callbacks.stops)
        self.max_time = None if choices else options.max_time  # a part of a choice is no choice
        self._shared_processors = list(self._stateless_processors(None if prefix else first))
        if choices:
            if problem := self.lack_of_room(choices.longest - 1, "The longest choice"):
                raise OptionError(problem)
            self._shared_processors.append(FollowTrie(choices, self.first_free, options.eos_token_id))

    def lack_of_room(self, tokens: int, what: str) -> str | None:
        """The message for when so many tokens and an end token cannot fit."""
        room = self.max_length - self.first_free - 1
        if tokens <= room:
            return None
        return OptionMessage(
            f"{what} needs {tokens:,} tokens, and the length limit leaves {max(room, 0):,}. "
            "Raise `max_new_tokens`, if the model allows more."
        )

    def finish_reason(self, token: int, length: int) -> FinishReason | None:
        """Why `token` ends an output that it brings to `length` tokens, if it does."""
        if length < self.max_length:
            return "stop" if token in self.end_tokens else None
        return "stop" if token in self.end_tokens and not self.options.forced_eos_token_id else "length"

    def logits_processors(self, source: Sequence[int], index: int = 0) -> processors.LogitsProcessorList:
        """A new list for one request."""
        chosen = list(self._shared_processors)
        if self.callbacks:
            chosen.append(CallBack(self.callbacks, index))
        penalty = self.options.encoder_repetition_penalty
        if penalty != 1 and (known := sorted({token for token in source if token < self.vocabulary})):
            chosen.insert(0, processors.EncoderRepetitionPenalty(penalty, known))
        if size := self.options.no_repeat_ngram_size:
            chosen.append(processors.NoRepeatNGram(size, self.prompt))
        if size := self.options.encoder_no_repeat_ngram_size:
            chosen.append(processors.EncoderNoRepeatNGram(size, source, self.vocabulary))
        return processors.LogitsProcessorList(chosen, len(self.prompt))

    def _stateless_processors(self, forced_first: int | None) -> Iterator[processors.LogitsProcessor]:
        options, first_free = self.options, self.first_free
        # Transformers does not let a bad word ban the end token on its own.
        banned = {word[0] for word in options.bad_words_ids if len(word) == 1} - self.end_tokens
        banned.update(options.suppress_tokens)
        if len(banned) == self.vocabulary:
            raise OptionError.naming(
                "`suppress_tokens` and `bad_words_ids` ban every token. Allow at least one."
            )
        if options.sequence_bias:
            yield processors.SequenceBias(options.sequence_bias)
        if options.exponential_decay_length_penalty and options.eos_token_id:
            start, factor = options.exponential_decay_length_penalty
            yield processors.ExponentialDecay(options.eos_token_id, len(self.prompt) + start, factor)
        if options.repetition_penalty != 1:
            yield processors.RepetitionPenalty(options.repetition_penalty)
        if banned:
            yield processors.SuppressTokens(banned)
        if longer := [word for word in options.bad_words_ids if len(word) > 1]:
            yield processors.BadWords(longer)
        if self.min_length:
            yield processors.SuppressTokens(self.end_tokens, range(self.min_length))
        if options.begin_suppress_tokens:
            yield processors.SuppressTokens(options.begin_suppress_tokens, range(first_free, first_free + 1))
        if forced_first is not None:
            yield processors.ForceTokens([forced_first], range(1, 2))
        if options.forced_eos_token_id:
            yield processors.ForceTokens(
                options.forced_eos_token_id, range(self.max_length - 1, self.max_length)
            )


@dataclass(eq=False, slots=True)
class Request:
    """One source to decode. It holds no search state while it waits."""

    source: Sequence[int]
    settings: DecodingSettings
    owner: Any = None  # the caller's own reference; decoding never reads it
    cancelled: bool = False
    outputs: list[Output] | None = None  # once finished: beams best first, samples as drawn
    peek: Callable[[int], list[int]] | None = None  # set by the scheduler while the request runs
    index: int = 0  # of its input, for the caller's callbacks
    phrases: Sequence[Phrase] = ()  # that the output must hold

    def settled(self, index: int = 0) -> list[int]:
        """The tokens that an output is by now certain to start with. For the scheduler's thread."""
        if self.outputs is not None:
            return self.outputs[index].token_ids
        return self.peek(index) if self.peek else []

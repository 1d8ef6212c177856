"""Generation options, checked against one model and prepared for decoding."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal

from seq2onnx.errors import OptionError, OptionMessage
from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.decoding import processors
from seq2onnx.runtime.decoding.callbacks import Callbacks
from seq2onnx.runtime.decoding.choices import FollowTrie, Trie
from seq2onnx.runtime.decoding.plan import LogitsProcessor, Rules
from seq2onnx.runtime.protocol import MOST_TOP_K, Limits, Need

FinishReason = Literal["stop", "length"]
StoppingCriterion = Callable[[list[int]], bool]
NO_TOKEN_LEFT = (
    "The logits processors and constraints ban every token that could come next. Allow at least one."
)
# Sampling also keeps the tokens that tie with the last of its `top_k`, which is common in fp16.
_SAMPLED_TIES = 12


class DecodingSettings:
    """The options of any number of requests, in the model's tokens.

    `prefix`, `choices` and `stop_strings` are those options once tokenized, and `text_of` decodes one token.
    """

    def __init__(
        self,
        options: GenerationOptions,
        limits: Limits,
        prefix: Sequence[int] = (),
        *,
        choices: Trie | None = None,
        stop_strings: StoppingCriterion | None = None,
        callbacks: Callbacks | None = None,
        text_of: Callable[[int], str] = lambda token: "",
    ) -> None:
        start, first = options.decoder_start_token_id, options.forced_bos_token_id
        if start is None:
            raise OptionError.naming("The checkpoint names no start token. Pass `decoder_start_token_id`.")
        options.check_token_ids(limits.target_vocabulary, target_prefix=prefix)
        self.options, self.text_of = options, text_of
        self.vocabulary = limits.target_vocabulary
        self.end_tokens = frozenset(options.eos_token_id)
        self.beam_size = options.num_beams if options.num_beams > 1 else options.num_return_sequences
        # Enough to refill every beam even if each of them also ends in every possible way.
        self.candidates_per_beam = max(2, 1 + len(options.eos_token_id))

        # A forced first token is often a language code, so it stays ahead of the prefix.
        self.prompt = [start, first, *prefix] if prefix and first is not None else [start, *prefix]
        self._forced_first = [] if prefix or first is None else [first]
        self.first_free = len(self.prompt) + len(self._forced_first)  # the length before a free token
        self.min_length, self.max_length = options.length_limits(len(self.prompt))
        if limits.target_length is not None:
            self.max_length = min(self.max_length, limits.target_length + 1)  # the last token is never fed
        if len(self.prompt) >= self.max_length:
            raise OptionError.naming(
                f"`target_prefix` leaves no room to generate: the output is limited to {self.max_length - 1} "
                "tokens. Shorten it, or raise `max_new_tokens` if the model allows more."
            )
        if choices and (problem := self.lack_of_room(choices.longest - 1, "The longest choice")):
            raise OptionError(problem)

        self.callbacks = callbacks if callbacks and callbacks.sees_scores else None
        # Built-in bans may leave no token, as in Transformers. With these, that is the caller's mistake.
        self.needs_a_token = bool(choices or self.callbacks or options.sequence_bias)
        self.max_time = None if choices else options.max_time  # a part of a choice is no choice
        self.stopping_criteria = [stop_strings] if stop_strings else []
        if callbacks and callbacks.stopping_criteria:
            self.stopping_criteria.append(callbacks.stops)
        # That code may block, fail or keep state, so its requests never share a batch with another caller's.
        self.runs_callers_code = bool(self.callbacks or (callbacks and callbacks.stopping_criteria))

        self.need = self._need(limits)
        self._choices = choices
        self._shared_rules: Rules | None = None
        rules = self.rules()
        if options.encoder_repetition_penalty == 1 and not (
            options.encoder_no_repeat_ngram_size or self.callbacks
        ):
            self._shared_rules = rules

    def lack_of_room(self, tokens: int, what: str) -> str | None:
        """Return an error's message if so many tokens and an end token cannot fit the length limit."""
        room = self.max_length - self.first_free - 1
        if tokens <= room:
            return None
        return OptionMessage(
            f"{what} needs {tokens:,} tokens, and the length limit leaves {max(room, 0):,}. "
            "Raise `max_new_tokens`, if the model allows more."
        )

    def finish_reason(self, token: int, length: int) -> FinishReason | None:
        """Tell why `token` ends an output that it brings to `length` tokens, if it does."""
        if length < self.max_length:
            return "stop" if token in self.end_tokens else None
        return "stop" if token in self.end_tokens and not self.options.forced_eos_token_id else "length"

    def is_forced(self, length: int) -> bool:
        """Tell whether the options force the next token of an output that has `length` tokens."""
        return length < self.first_free or (
            length == self.max_length - 1 and bool(self.options.forced_eos_token_id)
        )

    def rules(self, source: Sequence[int] = (), index: int = 0) -> Rules:
        """Return how the logits of one input become scores. Inputs share the rules unless they differ."""
        if self._shared_rules:
            return self._shared_rules
        options, callbacks = self.options, self.callbacks
        has_beams = options.num_beams > 1
        return Rules(
            self.need,
            list(self._processors(source)),
            normalizes=has_beams,
            renormalizes=has_beams and options.renormalize_logits and not options.do_sample,
            callback=partial(callbacks.process, index, len(self.prompt), self.is_forced)
            if callbacks
            else None,
        )

    def _need(self, limits: Limits) -> Need:
        """Work out which part of each step's logits the search reads."""
        options = self.options
        has_beams, has_logprobs = options.num_beams > 1, options.logprobs is not None
        is_scored = options.output_scores or options.num_return_sequences > 1 or has_logprobs
        top_k = self._top_k()
        if options.do_sample or options.num_beam_groups > 1 or self.callbacks:  # these take no estimates
            return Need(top_k, has_beams or is_scored)
        shortlist = limits.has_shortlist and not has_logprobs and top_k <= MOST_TOP_K
        return Need(
            top_k, has_beams or is_scored, estimates_tail=has_beams and not has_logprobs, shortlist=shortlist
        )

    def _top_k(self) -> int:
        """Count the best tokens of each row that the search reads. 0 means that it reads them all."""
        options = self.options
        # Diverse beams renormalize after penalizing tokens that are not known before the step.
        is_renormalized_late = options.num_beam_groups > 1 and options.renormalize_logits
        if self.callbacks or is_renormalized_late or (options.do_sample and not options.top_k):
            return 0
        # That is enough for a group of diverse beams too, even if every other beam's token is among them.
        count = self.candidates_per_beam * self.beam_size if options.num_beams > 1 else 1
        if options.do_sample:
            count = max(count, options.top_k + _SAMPLED_TIES)
        return max(count, options.logprobs or 0)

    def _processors(self, source: Sequence[int]) -> Iterator[LogitsProcessor]:
        """Yield the logits processors in the order in which they apply."""
        options, start = self.options, len(self.prompt)
        always = processors.from_length(start)
        # Transformers does not let a bad word ban the end token on its own.
        banned = {word[0] for word in options.bad_words_ids if len(word) == 1} - self.end_tokens
        banned.update(options.suppress_tokens)
        if len(banned) == self.vocabulary:
            raise OptionError.naming(
                "`suppress_tokens` and `bad_words_ids` ban every token. Allow at least one."
            )
        bad_words = [(word, processors.BANNED) for word in options.bad_words_ids if len(word) > 1]

        if start > 1:
            yield processors.FeedPrompt(self.prompt)
        if biases := [*options.sequence_bias, *bad_words]:
            yield processors.SequenceBias(always, biases)
        if options.encoder_repetition_penalty != 1:
            known = [token for token in set(source) if token < self.vocabulary]
            yield processors.RepetitionPenalty(always, 1 / options.encoder_repetition_penalty, known)
        if options.repetition_penalty != 1:
            yield processors.RepetitionPenalty(always, options.repetition_penalty)
        if size := options.no_repeat_ngram_size:
            yield processors.NoRepeatNGram(start, size)
        if size := options.encoder_no_repeat_ngram_size:
            yield processors.EncoderNoRepeatNGram(start, size, source, self.vocabulary)
        if banned:
            yield processors.SuppressTokens(always, banned)
        if self.min_length > start:
            yield processors.SuppressTokens(range(start, self.min_length), self.end_tokens)
        if tokens := options.begin_suppress_tokens:
            yield processors.SuppressTokens(range(self.first_free, self.first_free + 1), tokens)
        if self._choices:
            yield FollowTrie(processors.from_length(self.first_free), self._choices, options.eos_token_id)
        if self._forced_first:
            yield processors.ForceTokens(range(1, 2), self._forced_first)
        if tokens := options.forced_eos_token_id:
            yield processors.ForceTokens(range(self.max_length - 1, self.max_length), tokens)
        if options.exponential_decay_length_penalty and self.end_tokens:
            delay, factor = options.exponential_decay_length_penalty
            yield processors.ExponentialDecay(start + delay, factor, self.end_tokens)

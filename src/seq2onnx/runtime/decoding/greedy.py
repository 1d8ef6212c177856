"""Searches whose rows never depend on one another: greedy and sampling."""

from __future__ import annotations

from math import inf

from seq2onnx.errors import OptionError
from seq2onnx.runtime.decoding.logprobs import Trail, ask_for_logprobs, extended, with_logprobs
from seq2onnx.runtime.decoding.request import NO_TOKEN_LEFT, Output, Request
from seq2onnx.runtime.decoding.sampling import draw, random_stream
from seq2onnx.runtime.decoding.step import Step
from seq2onnx.runtime.decoding.stopping import stopping_for


class GreedySearch:
    """One output, growing by a token a step."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = request.settings.prompt[:1]
        self.outputs: list[Output] = []  # empty until finished
        self._settings = settings = request.settings
        self._processors = settings.logits_processors(request.source, request.index)
        self._scored = settings.options.output_scores or settings.options.num_return_sequences > 1
        self._score = 0.0
        self._stopping = stopping_for(settings)
        self._logprobs = settings.options.logprobs
        self._trail: Trail | None = None

    def plan(self, step: Step, row: int) -> None:
        self.plan_after(self.tokens, step, row)

    def plan_after(self, tokens: list[int], step: Step, row: int) -> None:
        step.tokens.append(tokens[-1])
        if len(tokens) not in self._processors.idle:
            self._processors(step, row, tokens)
            if self._scored:
                step.preserve(row)
        if self._scored:
            step.needs_logsumexp = True
        if self._logprobs is not None:
            ask_for_logprobs(step, row, self._logprobs, self._settings.prompt[len(tokens) : len(tokens) + 1])

    def advance(self, step: Step, row: int) -> None:
        self.take(step, row, step.best_tokens[row])

    def take(self, step: Step, row: int, token: int) -> None:
        """Take `token`, unless the prompt is still being fed."""
        tokens, settings = self.tokens, self._settings
        if is_prompt := len(tokens) < len(settings.prompt):
            token = settings.prompt[len(tokens)]
        elif settings.needs_a_token and step.logits[row].max() == -inf:
            raise OptionError(NO_TOKEN_LEFT)
        if self._logprobs is not None:
            self._trail = extended(self._trail, step, row, token, self._logprobs)
        if is_prompt:
            tokens.append(token)
            return
        if self._scored:
            self._score += step.log_probability(row, token)
        if self._stopping:
            self._stopping.look_at_clock()
            reason = self._stopping.reason(tokens, token)
        else:
            reason = settings.finish_reason(token, len(tokens) + 1)
        tokens.append(token)
        if reason:
            output = Output(tokens[1:], self._score if self._scored else None, reason)
            self.outputs = [with_logprobs(output, self._trail)]

    def settled(self, index: int = 0) -> list[int]:
        return self.tokens[1:]


class Sampling:
    """Independent samples of one source, a row each. They share its encoding and leave the batch together."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.outputs: list[Output] = []
        self._samples = [GreedySearch(request) for _ in range(request.settings.beam_size)]
        self._random = random_stream(request)

    def plan(self, step: Step, first_row: int) -> None:
        step.needs_all_logits = True
        for row, sample in enumerate(self._samples, first_row):
            if sample.outputs:
                step.tokens.append(sample.tokens[-1])
            else:
                sample.plan(step, row)

    def advance(self, step: Step, first_row: int) -> None:
        options = self.request.settings.options
        for row, sample in enumerate(self._samples, first_row):
            if not sample.outputs:
                sample.take(step, row, draw(step.logits[row], options, self._random))
        if all(sample.outputs for sample in self._samples):
            self.outputs = [sample.outputs[0] for sample in self._samples]

    def settled(self, index: int = 0) -> list[int]:
        return self._samples[index].settled()

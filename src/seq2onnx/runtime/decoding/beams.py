"""Beam search and beam sampling, ranked and stopped as Transformers does."""

from __future__ import annotations

from itertools import compress, count
from math import inf
from operator import ne

import numpy as np

from seq2onnx.errors import OptionError
from seq2onnx.runtime.decoding.candidates import Candidates
from seq2onnx.runtime.decoding.logprobs import Trail, ask_for_logprobs, extended, with_logprobs
from seq2onnx.runtime.decoding.request import NO_TOKEN_LEFT, FinishReason, Output, Request
from seq2onnx.runtime.decoding.sampling import random_stream, shortlist
from seq2onnx.runtime.decoding.step import Step, logsumexp
from seq2onnx.runtime.decoding.stopping import stopping_for

Child = tuple[float, int, int]  # score, parent beam, token


class BeamSearch:
    """One source's beams, each in the row that holds its cache. A beam that scores -inf is unused."""

    def __init__(self, request: Request, beam_size: int | None = None) -> None:
        self.request = request
        self.outputs: list[Output] = []  # empty until finished
        self._settings = settings = request.settings
        self._options = options = settings.options
        self._processors = settings.logits_processors(request.source, request.index)
        self._random = random_stream(request) if options.do_sample else None
        self._beam_size = beam_size or options.num_beams
        self._stopping = stopping_for(settings)
        self._rows = [settings.prompt[:1] for _ in range(self._beam_size)]
        self._trails: list[Trail | None] = [None] * self._beam_size
        self._finished: list[tuple[float, list[int], FinishReason, Trail | None]] = []  # best first
        self.scores = [0.0] + [-inf] * (self._beam_size - 1)
        # Enough to refill every beam even if each of them also ends in every possible way.
        self.candidate_count = max(2, 1 + len(options.eos_token_id)) * self._beam_size

    def plan(self, step: Step, first_row: int) -> None:
        step.needs_logsumexp = True
        step.needs_all_logits |= self._random is not None
        step.tokens += [tokens[-1] for tokens in self._rows]
        step.beam_scores[first_row] = self.scores
        step.top_k = max(step.top_k, self.candidate_count)
        length = len(self._rows[0])
        if self._options.logprobs is not None:
            for row in range(first_row, first_row + self._beam_size):
                ask_for_logprobs(
                    step, row, self._options.logprobs, self._settings.prompt[length : length + 1]
                )
        if length in self._processors.idle:
            return
        for row, tokens in enumerate(self._rows, first_row):
            step.normalized.add(row)
            self._processors(step, row, tokens)
        if self._options.renormalize_logits and not self._random:
            step.renormalized += range(first_row, first_row + self._beam_size)

    def advance(self, step: Step, first_row: int) -> None:
        prompt, length = self._settings.prompt, len(self._rows[0])
        if length < len(prompt):
            self._trails = [self._trail(step, first_row, 0, prompt[length])] * self._beam_size
            for tokens in self._rows:
                tokens.append(prompt[length])
            return
        if self._stopping:
            self._stopping.look_at_clock()
        self._extend(step, first_row)

    def settled(self, index: int = 0) -> list[int]:
        if index:
            return []
        contenders = [tokens for tokens, score in zip(self._rows, self.scores, strict=True) if score > -inf]
        contenders += [tokens for _, tokens, _, _ in self._finished[:1]]
        first = contenders[0]
        return first[1 : min(shared_length(first, other) for other in contenders)]

    def _extend(self, step: Step, first_row: int) -> None:
        if self._random:
            candidates = self._sample(step, first_row, self._random)
        else:
            candidates = step.candidates[first_row // self._beam_size]
        children = self._sift(candidates, step, first_row)
        if children and self._can_improve(children[0][0], len(self._rows[0]) + 1):
            self._place(children, step, first_row)
        else:
            self._finish()

    def _sift(self, candidates: Candidates, step: Step, first_row: int) -> list[Child]:
        """Record the candidates that end here and return the best of the others, best first."""
        length, finish_reason, stopping = len(self._rows[0]) + 1, self._settings.finish_reason, self._stopping
        children = []
        for rank, score, beam, token in zip(range(self.candidate_count), *candidates, strict=False):
            reason = stopping.reason(self._rows[beam], token) if stopping else finish_reason(token, length)
            if reason is None:
                children.append((score, beam, token))
            elif rank < self._beam_size:
                self._record(
                    score, [*self._rows[beam], token], reason, self._trail(step, first_row, beam, token)
                )
        if self._random:
            children.sort(reverse=True)
        return children[: self._beam_size]

    def _trail(self, step: Step, first_row: int, beam: int, token: int) -> Trail | None:
        count = self._options.logprobs
        return None if count is None else extended(self._trails[beam], step, first_row + beam, token, count)

    def _record(self, score: float, tokens: list[int], reason: FinishReason, trail: Trail | None) -> None:
        self._finished.append((self._penalized(score, len(tokens)), tokens, reason, trail))
        self._finished.sort(key=lambda hypothesis: -hypothesis[0])
        del self._finished[self._beam_size :]

    def _penalized(self, score: float, length: int) -> float:
        return float(score / max(1, length - len(self._settings.prompt)) ** self._options.length_penalty)

    def _can_improve(self, best_score: float, length: int) -> bool:
        if len(self._finished) < self._beam_size:
            return True
        if self._options.early_stopping is True:
            return False
        if self._options.early_stopping == "never" and self._options.length_penalty > 0:
            length = min(self._settings.max_length, 10**9)  # a larger one could overflow its power
        return self._penalized(best_score, length) > self._finished[-1][0]

    def _place(self, children: list[Child], step: Step, first_row: int) -> dict[int, Child]:
        """A beam's first child stays in its row. Further children take the rows of beams that had none."""
        rows = self._rows
        placed: dict[int, Child] = {}
        homeless = []
        for child in children:
            if placed.setdefault(child[1], child) is not child:
                homeless.append(child)
        free = [row for row in range(self._beam_size) if row not in placed]
        for row, child in zip(free, homeless, strict=False):
            parent = child[1]
            shared = shared_length(rows[row], rows[parent])
            if shared < len(rows[row]):
                step.forks.append((first_row + row, first_row + parent, shared))
                rows[row] = rows[parent].copy()
            placed[row] = child
        # An unused row follows the best beam's token, which spares a fork after a forced first token.
        unused = (-inf, 0, children[0][2])
        if self._options.logprobs is not None:
            self._trails = [
                self._trail(step, first_row, *placed[row][1:]) if row in placed else None
                for row in range(len(rows))
            ]
        for row, tokens in enumerate(rows):
            self.scores[row], _, token = placed.get(row, unused)
            tokens.append(token)
        return placed

    def _finish(self) -> None:
        if not self._finished:  # the logits processors banned every continuation
            if self._settings.needs_a_token or self.request.phrases:
                raise OptionError(NO_TOKEN_LEFT)
            best = self.scores.index(max(self.scores))
            self._record(self.scores[best], self._rows[best], "length", self._trails[best])
        self.outputs = [
            with_logprobs(Output(tokens[1:], score, reason), trail)
            for score, tokens, reason, trail in self._finished[: self._options.num_return_sequences]
        ]

    def _sample(self, step: Step, first_row: int, random: np.random.Generator) -> Candidates:
        """Candidates drawn without replacement from all the beams' continuations, in the order drawn."""
        options, parts = self._options, []
        for beam, total in enumerate(self.scores):
            if total > -inf:
                row = first_row + beam
                ids, scores = shortlist(step.logits[row], options, self.candidate_count // self._beam_size)
                norm = float(step.logsumexp[row]) / options.temperature
                scores += total - (logsumexp(scores) if options.renormalize_logits else norm)
                parts.append((scores, np.full(len(ids), beam), ids))
        scores, beams, ids = (np.concatenate(column) for column in zip(*parts, strict=True))
        drawn = np.argsort(-scores - random.gumbel(size=len(scores)))[: self.candidate_count]
        return Candidates(scores[drawn].tolist(), beams[drawn].tolist(), ids[drawn].tolist())


def shared_length(first: list[int], second: list[int]) -> int:
    """The length of the common prefix."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))

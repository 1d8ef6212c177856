"""Beam search and beam sampling, ranked and stopped as Transformers does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from seq2onnx.errors import OptionError
from seq2onnx.runtime.decoding.candidates import Candidate, Candidates
from seq2onnx.runtime.decoding.logprobs import Trail, extended, with_logprobs
from seq2onnx.runtime.decoding.request import Output, Request
from seq2onnx.runtime.decoding.sampling import drawable, random_stream
from seq2onnx.runtime.decoding.scores import Scores, logsumexp
from seq2onnx.runtime.decoding.search import Search
from seq2onnx.runtime.decoding.sequences import Move, Sequences
from seq2onnx.runtime.decoding.settings import NO_TOKEN_LEFT, FinishReason


class _Finished(NamedTuple):
    """A hypothesis that has ended, with its score after the length penalty."""

    score: float
    tokens: list[int]
    reason: FinishReason
    trail: Trail | None


class BeamSearch(Search):
    """Keeps the `num_beams` likeliest sequences at every step, and the best of those that have ended."""

    def __init__(self, request: Request, sequences: Sequences, own: range | None = None) -> None:
        """Start a beam search for one request. `own` limits it to some beams, as in diverse beam search."""
        super().__init__(request, sequences)
        self._own = own or range(sequences.beam_size)
        self._size = len(self._own)
        self._candidate_count = self._settings.candidates_per_beam * self._size
        self._trails: list[Trail | None] = [None] * self._size
        self._finished: list[_Finished] = []  # best first

    def first_totals(self) -> list[float]:
        return [0.0] + [-inf] * (self._size - 1)

    def choose(self, scores: Scores, candidates: Candidates) -> Move | None:
        beams, prompt = self._beams(), self._settings.prompt
        if len(beams[0]) < len(prompt):
            return self._move([Candidate(0.0, 0, prompt[len(beams[0])])], scores)
        self._stopping.look_at_clock()
        children = self._children(beams, scores, candidates)
        if not children:
            self._finish(beams)
            return None
        if len(self._finished) == self._size:  # any step may now be the last
            self.chooses_from = 0
        return self._move(children, scores)

    def settled(self, index: int = 0) -> list[int]:
        if index:
            return []
        contenders = [
            tokens for tokens, total in zip(self._beams(), self._totals(), strict=True) if total > -inf
        ]
        contenders += [hypothesis.tokens for hypothesis in self._finished[:1]]
        first = contenders[0]
        return first[1 : min(common_prefix_length(first, other) for other in contenders)]

    @property
    def _first_row(self) -> int:
        return super()._first_row + self._own.start

    def _beams(self) -> list[list[int]]:
        return super()._beams()[self._own.start : self._own.stop]

    def _totals(self) -> list[float]:
        totals: list[float] = self._sequences.totals[self.source, self._own.start : self._own.stop].tolist()
        return totals

    def _children(self, beams: list[list[int]], scores: Scores, candidates: Candidates) -> list[Candidate]:
        """Return the next beams, best first, or none if the search is over."""
        children = self._sift(candidates.of(self.source, self._candidate_count), beams, scores)[: self._size]
        return children if children and self._can_improve(children[0].total, len(beams[0]) + 1) else []

    def _sift(
        self, candidates: Iterable[Candidate], beams: list[list[int]], scores: Scores
    ) -> list[Candidate]:
        """Record the beam candidates that end their sequence at this step, and return those that continue."""
        going_on = []
        for rank, candidate in enumerate(candidates):
            reason = self._stopping.reason(beams[candidate.beam], candidate.token)
            if reason is None:
                going_on.append(candidate)
            elif rank < self._size:
                self._record(candidate, beams, scores, reason)
        return going_on

    def _record(self, last: Candidate, beams: list[list[int]], scores: Scores, reason: FinishReason) -> None:
        tokens = [*beams[last.beam], last.token]
        score = self._penalized(last.total, len(tokens))
        self._finished.append(_Finished(score, tokens, reason, self._trail(last, scores)))
        self._finished.sort(key=lambda hypothesis: -hypothesis.score)
        del self._finished[self._size :]

    def _trail(self, child: Candidate, scores: Scores) -> Trail | None:
        return extended(
            self._trails[child.beam], scores, self._first_row + child.beam, child.token, self._options
        )

    def _penalized(self, total: float, length: int) -> float:
        return float(total / max(1, length - len(self._settings.prompt)) ** self._options.length_penalty)

    def _can_improve(self, best_total: float, length: int) -> bool:
        """Tell whether a beam might still beat the worst finished hypothesis, as `early_stopping` judges."""
        if len(self._finished) < self._size:
            return True
        if self._options.early_stopping is True:
            return False
        if self._options.early_stopping == "never" and self._options.length_penalty > 0:
            length = min(self._settings.max_length, 10**9)  # a larger one could overflow its power
        return self._penalized(best_total, length) > self._finished[-1].score

    def _move(self, children: list[Candidate], scores: Scores) -> Move:
        """Turn chosen candidates into the next beams' tokens, parents and scores. Spare beams score -inf."""
        children = children + [children[0]._replace(total=-inf)] * (self._size - len(children))
        self._trails = [self._trail(child, scores) for child in children]
        totals, parents, tokens = zip(*children, strict=True)
        return Move(tokens, parents, totals)

    def _finish(self, beams: list[list[int]]) -> None:
        if not self._finished:  # the logits processors banned every continuation
            if self._settings.needs_a_token or self.request.phrases:
                raise OptionError(NO_TOKEN_LEFT)
            totals = self._totals()
            best = totals.index(max(totals))
            score = self._penalized(totals[best], len(beams[best]))
            self._finished.append(_Finished(score, beams[best], "length", self._trails[best]))
        self.outputs = [
            with_logprobs(Output(tokens[1:], score, reason), trail)
            for score, tokens, reason, trail in self._finished[: self._options.num_return_sequences]
        ]


class BeamSampling(BeamSearch):
    """A beam search whose candidates are drawn, without replacement, from all the beams' continuations."""

    def __init__(self, request: Request, sequences: Sequences) -> None:
        super().__init__(request, sequences)
        self.chooses_from = 0
        self._random = random_stream(request)

    def _children(self, beams: list[list[int]], scores: Scores, candidates: Candidates) -> list[Candidate]:
        children = sorted(self._sift(self._draw(scores), beams, scores), reverse=True)[: self._size]
        return children if children and self._can_improve(children[0].total, len(beams[0]) + 1) else []

    def _draw(self, scores: Scores) -> Iterable[Candidate]:
        options, parts = self._options, []
        for beam, total in enumerate(self._totals()):
            if total > -inf:
                tokens, row = scores.by_token(self._first_row + beam)
                ids, values = drawable(row, options, self._settings.candidates_per_beam)
                values += total - (logsumexp(values) if options.renormalize_logits else 0)
                parts.append((values, np.full(len(ids), beam), tokens[ids]))
        totals, parents, ids = (np.concatenate(column) for column in zip(*parts, strict=True))
        drawn = np.argsort(-totals - self._random.gumbel(size=len(totals)))[: self._candidate_count]
        return map(Candidate, totals[drawn].tolist(), parents[drawn].tolist(), ids[drawn].tolist())


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Count the tokens that two sequences share at their start."""
    for length, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return length
    return min(len(first), len(second))

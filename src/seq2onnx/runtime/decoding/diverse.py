"""Diverse beam search (Vijayakumar et al., 2016), ranked and stopped as in Transformers."""

from __future__ import annotations

from collections import Counter

import numpy as np

from seq2onnx.runtime.decoding.beams import BeamSearch
from seq2onnx.runtime.decoding.candidates import best_candidates
from seq2onnx.runtime.decoding.request import Output, Request
from seq2onnx.runtime.decoding.step import Step, logsumexp
from seq2onnx.runtime.protocol import Floats


class DiverseBeams:
    """Groups choose in turn, and each is penalized for the tokens that those before it have just taken."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.outputs: list[Output] = []
        options, taken = request.settings.options, Counter[int]()
        self._size, self._taken = options.num_beams // options.num_beam_groups, taken
        self._groups = [_Group(request, self._size, taken) for _ in range(options.num_beam_groups)]

    def plan(self, step: Step, first_row: int) -> None:
        step.needs_all_logits = True  # which tokens are penalized is not known before the step
        for index, group in enumerate(self._groups):
            group.plan(step, first_row + index * self._size)

    def advance(self, step: Step, first_row: int) -> None:
        self._taken.clear()
        for index, group in enumerate(self._groups):
            if not group.outputs:
                group.advance(step, first_row + index * self._size)
        if all(group.outputs for group in self._groups):
            found = sorted((each for group in self._groups for each in group.outputs), key=_rank)
            self.outputs = found[: self.request.settings.options.num_return_sequences]

    def settled(self, index: int = 0) -> list[int]:
        return []


def _rank(output: Output) -> float:
    return -(output.score or 0)


class _Group(BeamSearch):
    def __init__(self, request: Request, size: int, taken: Counter[int]) -> None:
        super().__init__(request, size)
        self._taken = taken

    def plan(self, step: Step, first_row: int) -> None:
        if self.outputs:
            step.tokens += [tokens[-1] for tokens in self._rows]
        else:
            super().plan(step, first_row)
        step.beam_scores.pop(first_row, None)  # a group ranks its own candidates

    def _extend(self, step: Step, first_row: int) -> None:
        rows = range(first_row, first_row + self._beam_size)
        scores = np.stack([self._diversified(step, row) for row in rows])
        norms = logsumexp(scores) if self._options.renormalize_logits else np.zeros(len(rows))
        totals = np.array([self.scores], np.float32)
        [candidates] = best_candidates(scores, norms.astype(np.float32), totals, self.candidate_count)
        length = len(self._rows[0]) + 1
        children = self._sift(candidates, step, first_row)
        # Even a group that ends here has chosen its tokens.
        going_on = [token for token in candidates.tokens if token not in self._settings.end_tokens]
        self._taken.update(going_on[: self._beam_size])
        if children and self._can_improve(candidates.scores[0], length):
            self._place(children, step, first_row)
        else:
            self._finish()

    def _diversified(self, step: Step, row: int) -> Floats:
        scores: Floats = step.logits[row] - step.given_logsumexp[row]
        for token, count in () if row in step.forced else self._taken.items():
            # Transformers takes this off before the repetition penalties multiply the score.
            factors = [factor for at, tokens, factor in step.penalized if at == row and token in tokens]
            scores[token] -= self._options.diversity_penalty * count * np.prod(factors)
        return scores

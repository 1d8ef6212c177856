"""Diverse beam search (Vijayakumar et al., 2016), ranked and stopped as in Transformers."""

from __future__ import annotations

from collections import Counter
from math import inf

import numpy as np

from seq2onnx.runtime.decoding.beams import BeamSearch
from seq2onnx.runtime.decoding.candidates import Candidate, Candidates, best_candidates
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.scores import Scores, logsumexp
from seq2onnx.runtime.decoding.search import Search
from seq2onnx.runtime.decoding.sequences import Move, Sequences
from seq2onnx.runtime.protocol import Floats, Ids


class DiverseBeams(Search):
    """A diverse beam search: each group of beams is penalized for the tokens earlier groups just chose."""

    def __init__(self, request: Request, sequences: Sequences) -> None:
        super().__init__(request, sequences)
        self.chooses_from = 0
        self.rules = self.rules._replace(renormalizes=False)  # each group does that, after its penalty
        self._size, self._taken = sequences.beam_size // self._options.num_beam_groups, Counter[int]()
        self._groups = {
            first: _Group(request, sequences, range(first, first + self._size), self._taken)
            for first in range(0, sequences.beam_size, self._size)
        }

    def first_totals(self) -> list[float]:
        return [total for group in self._groups.values() for total in group.first_totals()]

    def choose(self, scores: Scores, candidates: Candidates) -> Move | None:
        self._taken.clear()
        tokens = [beam[-1] for beam in self._beams()]
        parents, totals = list(range(len(tokens))), [-inf] * len(tokens)
        for first, group in self._groups.items():
            group.source, own = self.source, slice(first, first + self._size)
            if not group.outputs and (move := group.choose(scores, candidates)):
                tokens[own], totals[own] = move.tokens, move.totals
                parents[own] = [first + parent for parent in move.parents]
        finished = [first for first, group in self._groups.items() if group.outputs]
        self.idle_beams = [first + beam for first in finished for beam in range(self._size)]
        if len(finished) == len(self._groups):
            outputs = [output for group in self._groups.values() for output in group.outputs]
            outputs.sort(key=lambda output: -(output.score or 0))
            self.outputs = outputs[: self._options.num_return_sequences]
        return Move(tokens, parents, totals)

    def settled(self, index: int = 0) -> list[int]:
        return []


class _Group(BeamSearch):
    """A beam search over some of a source's beams. `taken` counts the earlier groups' tokens of this step."""

    def __init__(self, request: Request, sequences: Sequences, own: range, taken: Counter[int]) -> None:
        super().__init__(request, sequences, own)
        self._taken = taken

    def _children(self, beams: list[list[int]], scores: Scores, candidates: Candidates) -> list[Candidate]:
        own = slice(self._first_row, self._first_row + self._size)
        rows, ids = scores.values[own].copy(), None if scores.logits.ids is None else scores.logits.ids[own]
        if not self._settings.is_forced(len(beams[0])):
            for beam, tokens in enumerate(beams):
                self._diversify(rows[beam], None if ids is None else ids[beam], tokens)
        if self._options.renormalize_logits:
            rows -= logsumexp(rows)[:, None]
        totals = np.array([self._totals()], np.float32)
        best = best_candidates(rows, ids, totals, self._candidate_count).of(0, self._candidate_count)
        children = self._sift(best, beams, scores)[: self._size]
        # Even a group that ends here has chosen its tokens.
        going_on = [each.token for each in best if each.token not in self._settings.end_tokens]
        self._taken.update(going_on[: self._size])
        return children if children and self._can_improve(best[0].total, len(beams[0]) + 1) else []

    def _diversify(self, row: Floats, ids: Ids | None, tokens: list[int]) -> None:
        options = self._options
        for token, count in self._taken.items():
            # Transformers takes this off before the repetition penalties multiply the score.
            factor = options.repetition_penalty if token in tokens else 1
            factor /= options.encoder_repetition_penalty if token in self.request.source else 1
            row[token if ids is None else ids == token] -= options.diversity_penalty * count * factor

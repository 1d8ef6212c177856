"""Beam search for an output that must hold some phrases.

As in dynamic beam allocation (Post and Vilar, 2018), every beam is offered the next token of each phrase that
it lacks, and beams that have come further are kept beside likelier ones. So the model places each phrase.
"""

from __future__ import annotations

from math import inf
from typing import NamedTuple

from seq2onnx.runtime.decoding.beams import BeamSearch, Child
from seq2onnx.runtime.decoding.phrases import PhraseMatcher, Progress
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.step import Step

# About what a phrase's token costs in log-probability where it belongs. A beam that lacks it owes this.
_CREDIT = 2.0


class _Candidate(NamedTuple):
    child: Child
    progress: Progress
    missing: int  # tokens of phrases

    @property
    def promise(self) -> float:
        return self.child[0] - _CREDIT * self.missing


class ConstrainedBeams(BeamSearch):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._matcher, progress = PhraseMatcher(request.phrases), Progress()
        for token in request.settings.prompt[1:]:
            progress = self._matcher.after(progress, token) or progress
        self._progress = [progress] * self._beam_size

    def plan(self, step: Step, first_row: int) -> None:
        super().plan(step, first_row)
        for row, progress in enumerate(self._progress, first_row):
            if leads := self._matcher.outlook(progress)[1]:
                step.watched.append((row, leads))
                step.banned.get(row, set()).difference_update(leads)  # a phrase may repeat an n-gram

    def _extend(self, step: Step, first_row: int) -> None:
        beams = [beam for beam, score in enumerate(self.scores) if score > -inf]
        offers = [each for beam in beams for each in self._offers(step, first_row, beam)]
        chosen = self._choose(self._without_finished(offers, step, first_row))
        if not chosen or self._is_decided(max(each.child[0] for each in chosen)):
            self._finish()
            return
        progress = {each.child: each.progress for each in chosen}
        placed = self._place(sorted(progress, reverse=True), step, first_row)
        self._progress = [
            progress[placed[row]] if row in placed else Progress() for row in range(self._beam_size)
        ]

    def _offers(self, step: Step, first_row: int, beam: int) -> list[_Candidate]:
        matcher, progress, length = self._matcher, self._progress[beam], len(self._rows[beam]) + 1
        missing, leads = matcher.outlook(progress)
        scores = step.continuations(first_row + beam, self._beam_size + 1, leads)
        # A beam that has said all it wants to would only ramble if it went on freely.
        is_due = missing and next(iter(scores), None) in self._settings.end_tokens
        most = min(self._settings.max_length - length - 1, missing - 1 if is_due else inf)
        found = []
        for token, score in scores.items():
            if (after := matcher.after(progress, token)) and (left := matcher.outlook(after)[0]) <= max(
                most, 0
            ):
                found.append(_Candidate((self.scores[beam] + score, beam, token), after, left))
        return found

    def _without_finished(self, candidates: list[_Candidate], step: Step, first_row: int) -> list[_Candidate]:
        """Records those that end here. Nothing stops a beam that lacks a phrase."""
        going_on, complete = [], 0
        for each in sorted(candidates, reverse=True):
            score, beam, token = each.child
            tokens, stopping = self._rows[beam], self._stopping
            reason = (
                stopping.reason(tokens, token)
                if stopping
                else self._settings.finish_reason(token, len(tokens) + 1)
            )
            complete += not each.missing
            if reason is None or (each.missing and token not in self._settings.end_tokens):
                going_on.append(each)
            elif not each.missing and complete <= self._beam_size:
                self._record(score, [*tokens, token], reason, self._trail(step, first_row, beam, token))
        return going_on

    def _choose(self, candidates: list[_Candidate]) -> list[_Candidate]:
        """First those that no likelier one is as far as. The candidates come likeliest first."""
        ahead: list[_Candidate] = []
        others: list[_Candidate] = []
        for each in candidates:
            (others if ahead and ahead[-1].missing <= each.missing else ahead).append(each)
        by_promise = [
            each for part in (ahead, others) for each in sorted(part, key=lambda each: -each.promise)
        ]
        return by_promise[: self._beam_size]

    def _is_decided(self, best_score: float) -> bool:
        """Beams that hold every phrase are few, so the search does not wait for each row to finish."""
        wanted = self._options.num_return_sequences
        if len(self._finished) < wanted:
            return False
        return self._penalized(best_score, len(self._rows[0]) + 1) <= self._finished[wanted - 1][0]

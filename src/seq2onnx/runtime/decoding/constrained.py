"""Beam search for an output that must hold some phrases.

As in dynamic beam allocation (Post and Vilar, 2018), every beam is offered the next token of each phrase that
it lacks, and beams that have come further are kept beside likelier ones. So the model places each phrase.

After a phrase that it would never have written, a model tends to ramble or loop. So a beam that takes such a
token must finish that phrase, and may be only a little longer than what the model wrote freely.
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
_UNLIKELY = 3.0  # a token this far below the best one in log-probability is not the model's own choice
_SLACK_SHARE, _SLACK_TOKENS = 0.1, 1
_LONGEST_LOOP = 8
_STEPS_TO_CATCH_UP = 3  # a beam gets this many free tokens before it counts as beaten
_MOST_OFFERS = 17  # free tokens for each beam, so that a step's cost is linear in the beams


class _State(NamedTuple):
    """What the search knows of a beam, besides its tokens and its score."""

    progress: Progress = Progress()
    steered_until: int = 0  # its length at the end of the last phrase that had an unlikely token
    is_committed: bool = False  # it has not finished that phrase


class _Candidate(NamedTuple):
    """A beam with one more token."""

    child: Child
    state: _State
    missing: int  # tokens of phrases

    @property
    def promise(self) -> float:
        return self.child[0] - _CREDIT * self.missing


class ConstrainedBeams(BeamSearch):
    """A beam search in which no output can end without all of the request's phrases."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._matcher, progress = PhraseMatcher(request.phrases, request.settings.text_of), Progress()
        for token in request.settings.prompt[1:]:
            progress = self._matcher.after(progress, token) or progress
        self._states = [_State(progress)] * self._beam_size
        # The limit for steered beams, which is known once the likeliest beam has said all that it wants to.
        self._longest: int | None = None

    def plan(self, step: Step, first_row: int) -> None:
        super().plan(step, first_row)
        for beam, state in enumerate(self._states):
            row, leads = first_row + beam, self._matcher.outlook(state.progress)[1]
            if state.steered_until:
                step.ban(row, _tokens_that_loop(self._rows[beam], state.steered_until))
            step.watched.append((row, [*leads, *self._settings.end_tokens]))
            step.banned.get(row, set()).difference_update(leads)  # a phrase may repeat an n-gram

    def _extend(self, step: Step, first_row: int) -> None:
        beams = [beam for beam, score in enumerate(self.scores) if score > -inf]
        offers = [each for beam in beams for each in self._offers(step, first_row, beam)]
        chosen = self._choose(self._without_finished(offers, step, first_row))
        if not chosen or self._is_decided(max(each.child[0] for each in chosen)):
            self._finish()
            return
        states = {each.child: each.state for each in chosen}
        placed = self._place(sorted(states, reverse=True), step, first_row)
        self._states = [states[placed[row]] if row in placed else _State() for row in range(self._beam_size)]

    def _offers(self, step: Step, first_row: int, beam: int) -> list[_Candidate]:
        """List the ways in which one beam may go on."""
        matcher, state, length = self._matcher, self._states[beam], len(self._rows[beam]) + 1
        missing, leads = matcher.outlook(state.progress)
        ends = self._settings.end_tokens
        is_overdue = state.steered_until and length >= (self._longest or inf)
        also = [*leads, *ends] if is_overdue else leads
        scores = step.continuations(first_row + beam, min(self._beam_size + 1, _MOST_OFFERS), also)
        best_token, best_score = next(iter(scores.items()), (None, -inf))
        if best_token in ends and self._longest is None and self.scores[beam] == max(self.scores):
            self._longest = int(length * (1 + _SLACK_SHARE)) + _SLACK_TOKENS + missing
        if is_overdue and not missing:
            scores = {token: score for token, score in scores.items() if token in ends} or scores

        # A beam that has said all it wants to would only ramble if it went on freely.
        must_advance = best_token in ends or state.is_committed or length + missing > (self._longest or inf)
        most_missing = min(self._settings.max_length - length - 1, missing - 1 if must_advance else inf)
        found = []
        for token, score in scores.items():
            after = matcher.after(state.progress, token)
            if after and (left := matcher.outlook(after)[0]) <= max(most_missing, 0):
                is_steered = state.is_committed or (token in leads and score < best_score - _UNLIKELY)
                is_committed = is_steered and after.met == state.progress.met
                following = _State(after, length if is_steered else state.steered_until, is_committed)
                found.append(_Candidate((self.scores[beam] + score, beam, token), following, left))
        return found

    def _without_finished(self, candidates: list[_Candidate], step: Step, first_row: int) -> list[_Candidate]:
        """Record the candidates that end here, and return the others. None ends while it lacks a phrase."""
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
            elif not each.missing and (complete <= self._beam_size or not self._finished):
                self._record(score, [*tokens, token], reason, self._trail(step, first_row, beam, token))
        return going_on

    def _choose(self, candidates: list[_Candidate]) -> list[_Candidate]:
        """Choose the next beams, first those that are further than every likelier one.

        The candidates come likeliest first.
        """
        ahead: list[_Candidate] = []
        others: list[_Candidate] = []
        for each in candidates:
            (others if ahead and ahead[-1].missing <= each.missing else ahead).append(each)
        chosen = [*sorted(ahead, key=lambda each: -each.promise), *others][: self._beam_size]
        # The likeliest beam shows how long an output should be.
        if self._longest is None and len(chosen) > 1 and candidates[0] not in chosen:
            chosen[-1] = candidates[0]
        return chosen

    def _is_decided(self, best_score: float) -> bool:
        """Tell whether to stop. Beams that hold every phrase are few, so not every row has to finish."""
        wanted, length = self._options.num_return_sequences, len(self._rows[0]) + 1
        if not self._can_improve(best_score, length):
            return True
        if len(self._finished) < wanted or self._longest is None:
            return False
        return (
            self._penalized(best_score, max(length, self._longest) + _STEPS_TO_CATCH_UP)
            <= self._finished[wanted - 1][0]
        )


def _tokens_that_loop(tokens: list[int], phrase_end: int) -> list[int]:
    """List the tokens that would begin a short run for the third time in a row, right after a phrase."""
    sizes = range(max(1, (len(tokens) - phrase_end) // 2), min(_LONGEST_LOOP, len(tokens) // 2) + 1)
    return [tokens[-size] for size in sizes if tokens[-size:] == tokens[-2 * size : -size]]

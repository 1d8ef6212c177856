"""Implements constrained beam search, for an output that must contain some required phrases.

As in dynamic beam allocation (Post and Vilar, 2018), every beam is offered the next token of each phrase that
it lacks, and beams that have come further are kept beside likelier ones. So the model places each phrase.

After a phrase that it would never have written, a model tends to ramble or loop. So a beam that takes such a
token must finish that phrase, and may be only a little longer than what the model wrote freely.
"""

from __future__ import annotations

from math import inf
from typing import NamedTuple

import numpy as np

from seq2onnx.runtime.decoding.beams import BeamSearch
from seq2onnx.runtime.decoding.candidates import Candidate, Candidates
from seq2onnx.runtime.decoding.phrases import PhraseMatcher, Progress
from seq2onnx.runtime.decoding.plan import Edit
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.scores import Scores
from seq2onnx.runtime.decoding.sequences import Sequences

# About what a phrase's token costs in log-probability where it belongs. A beam that lacks it owes this.
_CREDIT = 2.0
_UNLIKELY = 3.0  # a token this far below the best one in log-probability is not the model's own choice
_SLACK_SHARE, _SLACK_TOKENS = 0.1, 1
_LONGEST_LOOP = 8
_STEPS_TO_CATCH_UP = 3  # a beam gets this many free tokens before it counts as beaten
_MOST_OFFERS = 17  # free tokens for each beam, so that a step's cost is linear in the beams


class _State(NamedTuple):
    """A beam's state in constrained search: its progress through the required phrases."""

    progress: Progress = Progress()
    steered_until: int = 0  # its length at the end of the last phrase that had an unlikely token
    is_committed: bool = False  # it has not finished that phrase


class _Offer(NamedTuple):
    """A candidate beam in constrained search, with its state and how many required tokens it lacks."""

    child: Candidate
    state: _State
    missing: int  # tokens of phrases

    @property
    def promise(self) -> float:
        return self.child.total - _CREDIT * self.missing


class ConstrainedBeams(BeamSearch):
    """A beam search in which no output can end without all of the request's phrases."""

    def __init__(self, request: Request, sequences: Sequences) -> None:
        super().__init__(request, sequences)
        self.chooses_from = 0
        if self._size == 1:  # the settings' rules are those of greedy search
            need = self.rules.need
            need = need._replace(top_k=need.top_k and max(need.top_k, self._candidate_count), logsumexp=True)
            self.rules = self.rules._replace(
                need=need, normalizes=True, renormalizes=self._options.renormalize_logits
            )
        self._matcher, progress = PhraseMatcher(request.phrases, request.settings.text_of), Progress()
        for token in request.settings.prompt[1:]:
            progress = self._matcher.after(progress, token) or progress
        self._states = [_State(progress)] * self._size
        # The limit for steered beams, which is known once the likeliest beam has said all that it wants to.
        self._longest: int | None = None

    def watched(self) -> Edit:
        ends = self._settings.end_tokens
        tokens = [[*self._matcher.outlook(state.progress)[1], *ends] for state in self._states]
        return Edit.of_lists(np.arange(self._size) + self._first_row, tokens)

    def _children(self, beams: list[list[int]], scores: Scores, candidates: Candidates) -> list[Candidate]:
        totals = self._totals()
        used = [beam for beam, total in enumerate(totals) if total > -inf]
        offers = [offer for beam in used for offer in self._offers(beam, beams[beam], totals, scores)]
        chosen = sorted(self._choose(self._without_finished(offers, beams, scores)), reverse=True)
        if not chosen or self._is_decided(chosen[0].child.total, len(beams[0]) + 1):
            return []
        self._states = [offer.state for offer in chosen] + [_State()] * (self._size - len(chosen))
        return [offer.child for offer in chosen]

    def _continuations(self, beam: int, tokens: list[int], scores: Scores) -> dict[int, float]:
        """Return the scores of a beam's best tokens, best first, and then of those that lead to a phrase."""
        state, row, settings = self._states[beam], self._first_row + beam, self._settings
        missing, leads = self._matcher.outlook(state.progress)
        is_overdue = state.steered_until and len(tokens) + 1 >= (self._longest or inf)
        also = [*leads, *settings.end_tokens] if is_overdue else leads
        found = scores.best(row, min(self._size + 1, _MOST_OFFERS), also)
        for token in _tokens_that_loop(tokens, state.steered_until) if state.steered_until else ():
            found[token] = found[token] if token in leads else -inf
        if not (settings.callbacks or settings.is_forced(len(tokens))):  # a phrase may repeat an n-gram
            found |= {token: scores.log_probability(row, token) for token in leads if found[token] == -inf}
        allowed = {token: score for token, score in found.items() if score > -inf}
        ending = {token: score for token, score in allowed.items() if token in settings.end_tokens}
        return ending if is_overdue and not missing and ending else allowed

    def _offers(self, beam: int, tokens: list[int], totals: list[float], scores: Scores) -> list[_Offer]:
        """List one beam's candidate next tokens that still leave room for all the required phrases."""
        matcher, state, length = self._matcher, self._states[beam], len(tokens) + 1
        missing, leads = matcher.outlook(state.progress)
        continuations = self._continuations(beam, tokens, scores)
        best_token, best_score = next(iter(continuations.items()), (None, -inf))
        wants_to_end = best_token in self._settings.end_tokens
        if wants_to_end and self._longest is None and totals[beam] == max(totals):
            self._longest = int(length * (1 + _SLACK_SHARE)) + _SLACK_TOKENS + missing

        # A beam that has said all it wants to would only ramble if it went on freely.
        must_advance = wants_to_end or state.is_committed or length + missing > (self._longest or inf)
        most_missing = min(self._settings.max_length - length - 1, missing - 1 if must_advance else inf)
        found = []
        for token, score in continuations.items():
            after = matcher.after(state.progress, token)
            if after and (left := matcher.outlook(after)[0]) <= max(most_missing, 0):
                is_steered = state.is_committed or (token in leads and score < best_score - _UNLIKELY)
                is_committed = is_steered and after.met == state.progress.met
                following = _State(after, length if is_steered else state.steered_until, is_committed)
                found.append(_Offer(Candidate(totals[beam] + score, beam, token), following, left))
        if continuations and not found and not missing:  # each likely token would repeat a stand-in
            ends = scores.best(self._first_row + beam, 0, list(self._settings.end_tokens))
            return [
                _Offer(Candidate(totals[beam] + ends[end], beam, end), state, 0)
                for end in ends
                if ends[end] > -inf
            ]
        return found

    def _without_finished(self, offers: list[_Offer], beams: list[list[int]], scores: Scores) -> list[_Offer]:
        """Record the candidate beams that end at this step, and return those that continue.

        None ends while it lacks a required phrase.
        """
        going_on, complete = [], 0
        for offer in sorted(offers, reverse=True):
            child = offer.child
            reason = self._stopping.reason(beams[child.beam], child.token)
            complete += not offer.missing
            if reason is None or (offer.missing and child.token not in self._settings.end_tokens):
                going_on.append(offer)
            elif not offer.missing and (complete <= self._size or not self._finished):
                self._record(child, beams, scores, reason)
        return going_on

    def _choose(self, offers: list[_Offer]) -> list[_Offer]:
        """Choose the next beams, favouring those that lack fewer required tokens than any likelier one.

        The offers come likeliest first.
        """
        ahead: list[_Offer] = []
        others: list[_Offer] = []
        for offer in offers:
            (others if ahead and ahead[-1].missing <= offer.missing else ahead).append(offer)
        chosen = [*sorted(ahead, key=lambda offer: -offer.promise), *others][: self._size]
        # The likeliest beam shows how long an output should be.
        if self._longest is None and len(chosen) > 1 and offers[0] not in chosen:
            chosen[-1] = offers[0]
        return chosen

    def _is_decided(self, best_total: float, length: int) -> bool:
        """Tell whether a constrained beam search can stop, as no running beam is likely to win.

        Beams that hold every phrase are few, so not every row has to finish.
        """
        wanted = self._options.num_return_sequences
        if not self._can_improve(best_total, length):
            return True
        if len(self._finished) < wanted or self._longest is None:
            return False
        horizon = max(length, self._longest) + _STEPS_TO_CATCH_UP
        return self._penalized(best_total, horizon) <= self._finished[wanted - 1].score


def _tokens_that_loop(tokens: list[int], phrase_end: int) -> list[int]:
    """List the tokens that would begin a short run for the third time in a row, right after a phrase."""
    sizes = range(max(1, (len(tokens) - phrase_end) // 2), min(_LONGEST_LOOP, len(tokens) // 2) + 1)
    return [tokens[-size] for size in sizes if tokens[-size:] == tokens[-2 * size : -size]]

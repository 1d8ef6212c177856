"""Builds one step of greedy or beam search as ONNX nodes, which rank and stop as Transformers does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from seq2onnx.convert.graph.builder import Builder, Value
from seq2onnx.convert.graph.single_file.inputs import LoopInputs
from seq2onnx.convert.graph.single_file.processors import process_logits
from seq2onnx.convert.graph.single_file.settings import LoopSettings

# Transformers' score for an unused beam, and for an empty place among the finished hypotheses.
_UNUSED = -1e9


class SearchState(NamedTuple):
    """Holds the tokens, scores and finished hypotheses that an in-graph search carries between steps.

    There is one row for each source at the first step, and one for each beam afterwards.
    """

    tokens: Value  # [rows, length]
    decoder_ids: Value  # [rows, count]: the tokens that the decoder has not read yet
    visible: Value  # [batch, 1, queries, keys]: the cache entries that each fed token attends to
    scores: Value  # [batch, beams]: summed log-probabilities
    is_open: Value  # [batch, 1]
    finished: Value  # [batch, beams]: the scores of finished hypotheses, best first
    best: Value  # [batch, length]: the best of those, padded
    best_length: Value  # [batch, 1]


# The type and rank of each field.
STATE_TYPES = (
    *((np.int64, 2), (np.int64, 2), (np.bool_, 4), (np.float32, 2)),
    *((np.bool_, 2), (np.float32, 2), (np.int64, 2), (np.int64, 2)),
)


class Searcher:
    """Adds greedy and beam search to an ONNX graph, which chooses between them by its beam count.

    What does not change from step to step is built once, in the graph around the loop.
    """

    def __init__(self, b: Builder, inputs: LoopInputs, settings: LoopSettings, vocabulary: int) -> None:
        self._inputs, self._settings, self._vocabulary = inputs, settings, vocabulary
        self._options = settings.options
        self.is_greedy = b("Equal", inputs.beams, 1)
        self._by_source, self._by_beam = b.join(inputs.batch, 1), b.join(inputs.batch, inputs.beams)
        self._ranks = b.count_to(inputs.beams)
        self._sources = b("Unsqueeze", b.count_to(inputs.batch), [1])
        itself = b("Equal", b("Unsqueeze", self._ranks, [1]), self._ranks)
        self._itself = b("Expand", itself, b.join(inputs.batch, 1, 1, 1))

    def start(self, b: Builder, visible: Value) -> SearchState:
        """Return the search's initial state, in which only the first beam of each source is in use."""
        prompt = self._inputs.prompt
        return SearchState(
            tokens=prompt,
            decoder_ids=prompt,
            visible=visible,
            scores=b("Expand", b("Where", b("Equal", self._ranks, 0), 0.0, _UNUSED), self._by_beam),
            is_open=b("Expand", np.array(True), self._by_source),
            finished=b("Expand", _UNUSED, self._by_beam),
            best=prompt,
            best_length=b("Expand", self._inputs.prompt_length, self._by_source),
        )

    def advance(self, b: Builder, state: SearchState, logits: Value) -> SearchState:
        """Choose the next tokens from `logits` [rows, vocabulary], and return the search's new state."""
        log_probs = b("LogSoftmax", logits, axis=-1)
        greedy, beams = b.subgraph("greedy"), b.subgraph("beams")
        for branch, step in ((greedy, self._greedy_step), (beams, self._beam_step)):
            for value, (dtype, _) in zip(step(branch, state, log_probs), STATE_TYPES, strict=True):
                branch.output(value, dtype)
        return SearchState(*b.choose(self.is_greedy, greedy, beams))

    def result(self, b: Builder, state: SearchState) -> Sequence[Value]:
        """Return the best sequence for each source, and its score."""
        greedy, beams = b.subgraph("greedy_result"), b.subgraph("beam_result")
        greedy.output(state.tokens, np.int64)
        greedy.output(greedy("Gather", state.scores, 0, axis=1), np.float32)
        longest = beams("Reshape", beams("ReduceMax", state.best_length), [1])
        beams.output(beams("Slice", state.best, [0], longest, [1]), np.int64)
        beams.output(beams("Gather", state.finished, 0, axis=1), np.float32)
        return b.choose(self.is_greedy, greedy, beams)

    def _greedy_step(self, b: Builder, state: SearchState, log_probs: Value) -> SearchState:
        allowed = process_logits(b, log_probs, state.tokens, self._inputs, self._options)
        _, token = b.multiple("TopK", 2, allowed, [1])
        score = b("GatherElements", log_probs, token, axis=1)
        token = b("Where", state.is_open, token, self._settings.pad)
        return state._replace(
            tokens=b("Concat", state.tokens, token, axis=1),
            decoder_ids=token,
            visible=b("Concat", b("Gather", state.visible, [-1], axis=2), self._itself, axis=3),
            scores=b("Add", state.scores, b("Where", state.is_open, score, 0.0)),
            is_open=b("And", state.is_open, b("Not", self._is_end(b, token))),
        )

    def _beam_step(self, b: Builder, state: SearchState, log_probs: Value) -> SearchState:
        inputs, vocabulary = self._inputs, self._vocabulary
        log_probs = process_logits(b, log_probs, state.tokens, inputs, self._options)
        if self._options.renormalize_logits:
            log_probs = b("LogSoftmax", log_probs, axis=-1)
        by_beam = b("Reshape", log_probs, b.join(inputs.batch, -1, vocabulary))
        totals = b("Reshape", b("Add", by_beam, b("Unsqueeze", state.scores, [2])), [0, -1])
        # Enough to refill every beam even if each of them also ends in every possible way.
        count = b("Mul", inputs.beams, min(max(2, 1 + len(self._options.eos_token_id)), vocabulary))
        scores, places = b.multiple("TopK", 2, totals, count)
        parents = b("Div", places, vocabulary)
        tokens = b("Sub", places, b("Mul", parents, vocabulary))
        # At the first step, all of a source's beams are its one row.
        rows = b("Add", b("Mul", self._sources, inputs.beams), parents)
        rows = b("Where", b("Equal", b.size(by_beam, 1), 1), self._sources, rows)
        length = b("Add", b.size(state.tokens, 1), 1)
        ends = b("Or", self._is_end(b, tokens), b("Equal", length, inputs.max_length))
        candidates = _Candidates(scores, rows, tokens, ends, length)
        state = self._continue(b, self._record(b, state, candidates), candidates)
        return state._replace(is_open=b("And", state.is_open, self._can_improve(b, state, length)))

    def _record(self, b: Builder, state: SearchState, candidates: _Candidates) -> SearchState:
        """Add the top beam candidates that end at this decoding step to the finished hypotheses."""
        beams = self._inputs.beams
        scores, ends = (b("Slice", part, [0], beams, [1]) for part in (candidates.scores, candidates.ends))
        finishes = b("And", ends, state.is_open)
        scores = b("Where", finishes, self._penalize(b, scores, candidates.length), _UNUSED)
        top_score, top = b.multiple("TopK", 2, scores, [1])
        rows = b("GatherElements", candidates.rows, top, axis=1)
        token = b("GatherElements", candidates.tokens, top, axis=1)
        newest = b("Concat", b("Gather", state.tokens, b("Reshape", rows, [-1])), token, axis=1)
        padded = b("Concat", state.best, b("Expand", [self._settings.beam_fill], self._by_source), axis=1)
        improved = b("Greater", top_score, b("Slice", state.finished, [0], [1], [1]))
        return state._replace(
            finished=b.multiple("TopK", 2, b("Concat", state.finished, scores, axis=1), beams)[0],
            best=b("Where", improved, newest, padded),
            best_length=b("Where", improved, candidates.length, state.best_length),
        )

    def _continue(self, b: Builder, state: SearchState, candidates: _Candidates) -> SearchState:
        """Make the best unfinished candidates the next beams. Each attends to its parent's KV cache."""
        inputs = self._inputs
        running = b("Add", candidates.scores, b("Where", candidates.ends, _UNUSED, 0.0))
        scores, kept = b.multiple("TopK", 2, running, inputs.beams)
        rows = b("Reshape", b("GatherElements", candidates.rows, kept, axis=1), [-1])
        decoder_ids = b("Reshape", b("GatherElements", candidates.tokens, kept, axis=1), [-1, 1])
        seen = b("Gather", b("Reshape", state.visible, b.join(b("Shape", state.decoder_ids), -1)), -1, axis=1)
        seen = b("Reshape", b("Gather", seen, rows), b.join(inputs.batch, 1, inputs.beams, -1))
        return state._replace(
            tokens=b("Concat", b("Gather", state.tokens, rows), decoder_ids, axis=1),
            decoder_ids=decoder_ids,
            visible=b("Concat", seen, self._itself, axis=3),
            scores=scores,
        )

    def _can_improve(self, b: Builder, state: SearchState, length: Value) -> Value:
        worst = b("Gather", state.finished, [-1], axis=1)
        if self._options.early_stopping is True:
            return b("LessOrEqual", worst, _UNUSED)
        if self._options.early_stopping == "never" and self._options.length_penalty > 0:
            length = self._inputs.max_length
        return b("Greater", self._penalize(b, b("Gather", state.scores, [0], axis=1), length), worst)

    def _penalize(self, b: Builder, scores: Value, length: Value) -> Value:
        generated = b.cast(b("Sub", length, self._inputs.prompt_length), np.float32)
        return b("Div", scores, b("Pow", generated, float(self._options.length_penalty)))

    def _is_end(self, b: Builder, tokens: Value) -> Value:
        matches = [b("Equal", tokens, end) for end in self._options.eos_token_id or (-1,)]
        return reduce(lambda first, second: b("Or", first, second), matches)


class _Candidates(NamedTuple):
    """Holds the best continuations of each source's beams, as [batch, candidates], best first."""

    scores: Value
    rows: Value
    tokens: Value
    ends: Value
    length: Value  # [1], with the candidate's token

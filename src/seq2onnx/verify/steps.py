"""Checks the KV cache, padding, beam reordering and logits of graphs that decode one step at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from seq2onnx.convert.tensor import Floats
from seq2onnx.runtime.protocol import ALL_LOGITS, Batch, Engine
from seq2onnx.verify.cases import Cases
from seq2onnx.verify.limits import KL_LIMITS, OWN_KL_LIMITS
from seq2onnx.verify.measures import Matches, Reference, Tally
from seq2onnx.verify.report import Finding
from seq2onnx.verify.subjects import StepGraphs

T = TypeVar("T")
_Run = tuple[list[int], list[int], Floats]  # a source, the decoder's input ids, and their logits

_BATCH = 4
_FORKED_STEPS = 4


class StepChecks:
    """Checks an engine's logits against a reference model's, and across caching, padding and beam forks."""

    def __init__(self, graphs: StepGraphs, engine: Engine, cases: Cases, reference: Reference | None) -> None:
        self._engine, self._cases, self._reference = engine, cases, reference
        limit = None if graphs.precision == "fp32" else KL_LIMITS[graphs.precision][1]
        # Other tools give a whole batch one scale, so a row depends on its neighbours as much as on rounding.
        own_limit = OWN_KL_LIMITS.get(graphs.precision) if graphs.is_ours else limit
        self._cache = Tally("cached against uncached", own_limit)
        self._padding = Tally("padded against alone", own_limit)
        self._fork = Tally("forked against parent", own_limit)
        name = reference.name if reference else ""
        self._texts = Tally(f"texts against {name}", limit)
        self._lengths = Tally(f"lengths against {name}", limit)
        self._matches = Matches(cases.tokenizer, graphs.precision)

    def run(self) -> list[Finding]:
        """Check the KV cache, padding, beam forks and match with the reference, and return the results."""
        for sources in batches(self._cases.texts):
            self._check_padding([self._check_text(source) for source in sources])
        self._check_padding([self._check_length(*pair) for pair in self._cases.lengths])
        self._check_fork()
        findings = [tally.finding() for tally in (self._cache, self._padding, self._fork)]
        if self._reference:
            if self._cases.texts:
                findings.append(self._matches.added_to(self._texts.finding()))
            findings.append(self._lengths.finding())
        return findings

    def compare(self, pairs: Sequence[tuple[list[int], list[int]]]) -> Finding:
        """Return only the finding against the reference, from one step over these sources and decoder ids."""
        assert self._reference
        scored = slice(self._cases.unscored, None)
        for pair, logits in zip(
            pairs, run_together(self._engine, *map(list, zip(*pairs, strict=True))), strict=True
        ):
            self._lengths.add(self._reference.logits(*pair)[scored], logits[scored])
        return self._lengths.finding()

    def _check_text(self, source: list[int]) -> _Run:
        tokens, logits = self._answer(source)
        decoder_ids, given = tokens[:-1], len(self._cases.prompt)
        self._cache.add(run_uncached(self._engine, source, decoder_ids), logits)
        if self._reference:
            expected = self._reference.logits(source, decoder_ids)
            self._texts.add(expected, logits)
            self._matches.add(tokens[given:], expected[given - 1 :])
        return source, decoder_ids, logits

    def _check_length(self, source: list[int], decoder_ids: list[int]) -> _Run:
        batch, opening = self._engine.open(1), max(1, len(decoder_ids) - self._cases.cached_steps)
        batch.add([source])
        steps = [decoder_ids[:opening], *([token] for token in decoder_ids[opening:])]
        logits = np.concatenate([_feed(batch, [ids])[0] for ids in steps])
        self._cache.add(run_uncached(self._engine, source, decoder_ids), logits)
        if self._reference:
            scored = slice(self._cases.unscored, None)
            self._lengths.add(self._reference.logits(source, decoder_ids)[scored], logits[scored])
        return source, decoder_ids, logits

    def _check_padding(self, alone: list[_Run]) -> None:
        steps = min(self._cases.cached_steps, max(len(decoder_ids) for _, decoder_ids, _ in alone))
        rows = [(decoder_ids + decoder_ids[-1:] * steps)[:steps] for _, decoder_ids, _ in alone]
        together = run_cached(self._engine, [source for source, _, _ in alone], rows)
        lengths = {len(source) for source, _, _ in alone}
        for (source, decoder_ids, expected), found in zip(alone, together, strict=True):
            # A row with no padding would only water the mean down.
            if len(source) < max(lengths) or len(lengths) == 1:
                self._padding.add(expected[:steps], found[: len(decoder_ids)])

    def _check_fork(self) -> None:
        """Check that a beam forked from another gives the same logits as its parent.

        The rows start unalike: a real search's beams are so alike that rounding can hide a lost fork.
        """
        ids = max((decoder_ids for _, decoder_ids in self._cases.lengths), key=len)
        *parent, last = ids[:_FORKED_STEPS]
        child = [ids[0], *reversed(ids)][: len(parent)]
        batch = self._engine.open(2)
        batch.add(self._cases.searched[:1])
        for tokens in zip(parent, child, strict=True):
            _feed(batch, [[token] for token in tokens])
        batch.reorder(np.zeros(2, np.int64))
        self._fork.add(*_feed(batch, [[last], [last]]))

    def _answer(self, source: list[int]) -> tuple[list[int], Floats]:
        """Decode a source greedily. Return the prompt and output, and the logits that led to each token."""
        cases, batch = self._cases, self._engine.open(1)
        batch.add([source])
        tokens = list(cases.prompt)
        logits: list[Floats] = []
        while len(logits) < cases.max_length:
            logits.append(_feed(batch, [[tokens[len(logits)]]])[0, 0])
            if len(logits) == len(tokens):
                tokens.append(int(logits[-1].argmax()))
                if tokens[-1] in cases.stops:
                    break
        return tokens, np.stack(logits)


def _feed(batch: Batch, tokens: Sequence[Sequence[int]]) -> Floats:
    """Feed tokens to a batch, and return all the logits after each: [rows, tokens, vocabulary]."""
    ids = np.array(tokens, np.int64)
    return batch.step(ids, ALL_LOGITS).values.reshape(*ids.shape, -1).copy()


def run_together(engine: Engine, sources: list[list[int]], decoder_ids: list[list[int]]) -> list[Floats]:
    """Compute each source's logits, [tokens, vocabulary], in one batch and one step over all the tokens."""
    batch, longest = engine.open(1), max(map(len, decoder_ids))
    batch.add(sources)
    logits = _feed(batch, [(ids + ids[-1:] * longest)[:longest] for ids in decoder_ids])
    return [rows[: len(ids)] for rows, ids in zip(logits, decoder_ids, strict=True)]


def run_uncached(engine: Engine, source: list[int], decoder_ids: list[int]) -> Floats:
    """Compute one source's logits in a single step, so that no KV cache is read."""
    return run_together(engine, [source], [decoder_ids])[0]


def run_cached(engine: Engine, sources: list[list[int]], decoder_ids: list[list[int]]) -> list[Floats]:
    """Compute each source's logits, [tokens, vocabulary], in one batch with one step for each token."""
    batch = engine.open(1)
    batch.add(sources)
    steps = [_feed(batch, [[token] for token in column]) for column in zip(*decoder_ids, strict=True)]
    return list(np.concatenate(steps, axis=1))


def batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """Split the test inputs of `verify` into small batches."""
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))

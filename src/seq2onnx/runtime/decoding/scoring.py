"""Computes the log-probabilities of given targets, by teacher forcing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from seq2onnx.runtime.decoding.scheduler import WINDOW, drop_sources
from seq2onnx.runtime.decoding.scores import refuse_nan
from seq2onnx.runtime.protocol import Batch, Engine, Need

Tokens = Sequence[int]

_MOST_LOGITS = 1 << 23  # 32 MB a step
_MOST_TOKENS = 64


def score_targets(
    engine: Engine, sources: Sequence[Tokens], targets: Sequence[Tokens], start: int
) -> list[list[float]]:
    """Return the log-probability of each token of each target. No target is empty."""
    results: list[list[float]] = [[] for _ in sources]
    order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
    rows_per_step = _MOST_LOGITS // engine.limits.target_vocabulary
    batch, done = engine.open(1), 0
    while done < len(order):
        window = order[done : done + WINDOW]
        group = window[: batch.room([len(sources[index]) for index in window])]
        batch.add([sources[index] for index in group])
        _score_group(batch, [(targets[index], results[index]) for index in group], start, rows_per_step)
        done += len(group)
    return results


def _score_group(batch: Batch, rows: list[tuple[Tokens, list[float]]], start: int, budget: int) -> None:
    """Teacher-force a batch of targets, and append their tokens' log-probabilities to each row's list.

    It leaves the batch empty.
    """
    longest = max(len(target) for target, _ in rows)
    tokens = np.full((len(rows), longest + 1), start, np.int64)
    for row, (target, _) in enumerate(rows):
        tokens[row, 1 : len(target) + 1] = target
    position = 0
    while rows:
        remaining = max(len(target) for target, _ in rows) - position
        end = position + max(1, min(budget // len(rows), _MOST_TOKENS, remaining))
        labels = tokens[:, position + 1 : end + 1].ravel()
        logits = batch.step(tokens[:, position:end].copy(), Need(1, logsumexp=True, named=labels[:, None]))
        assert logits.logsumexp is not None
        chosen = logits.values[np.arange(len(labels)), labels if logits.ids is None else 0]
        values = (chosen - logits.logsumexp).reshape(len(rows), -1)
        refuse_nan(values)
        for (target, result), row_values in zip(rows, values.tolist(), strict=True):
            result += row_values[: len(target) - position]
        position = end
        if finished := [row for row, (target, _) in enumerate(rows) if len(target) <= end]:
            order = drop_sources(batch, len(rows), finished)
            rows, tokens = [rows[row] for row in order], tokens[order]

"""Computes the log-probabilities of given targets, by teacher forcing."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

import numpy as np

from seq2onnx.runtime.decoding.scheduler import WINDOW, drop_sources
from seq2onnx.runtime.decoding.scores import refuse_nan
from seq2onnx.runtime.protocol import Batch, Engine, Need

Tokens = Sequence[int]
Row = tuple[Tokens, list[float]]  # a target, and the list that its tokens' log-probabilities go into

_MOST_LOGITS = 1 << 23  # 32 MB a step
_MOST_TOKENS = 64
_MOST_BEAMS = 32
_ONE_ROUND_TOKENS = 192


def score_targets(
    engine: Engine, sources: Sequence[Tokens], targets: Sequence[Tokens], start: int
) -> list[list[float]]:
    """Return the log-probability of each token of each target. No target is empty.

    Equal sources share one encoder pass.
    """
    rows: list[Row] = [(target, []) for target in targets]
    rows_of: dict[tuple[int, ...], list[Row]] = {}
    for source, row in zip(sources, rows, strict=True):
        rows_of.setdefault(tuple(source), []).append(row)
    # A batch has the same number of rows for each source, so sources go together by their number of targets.
    alike: dict[int, list[tuple[int, ...]]] = {}
    for source in sorted(rows_of, key=len, reverse=True):
        alike.setdefault(len(rows_of[source]), []).append(source)
    for group in alike.values():
        _score_sources(engine, group, [rows_of[source] for source in group], start)
    return [result for _, result in rows]


def _score_sources(engine: Engine, sources: Sequence[Tokens], rows: list[list[Row]], start: int) -> None:
    """Score sources that have the same number of targets, in rounds that each begin at the start token.

    A round takes one target of each source, many tokens at a step. Where the targets are many and short, it
    takes fewer steps to run them side by side as beams, one token at a step. A little work goes in one round
    if the engine can repeat a source, since every step reads all the decoder's weights.
    """
    count, longest = len(rows[0]), max(len(target) for target, _ in chain(*rows))
    repeats = (
        engine.limits.repeats_sources and count > 1 and len(sources) * count * longest <= _ONE_ROUND_TOKENS
    )
    beams = min(count, _MOST_BEAMS) if min(count, _MOST_BEAMS) > longest and not repeats else 1
    budget = _MOST_LOGITS // engine.limits.target_vocabulary if beams == 1 else 0
    batch, done = engine.open(beams), 0
    while done < len(sources):
        end = done + batch.room([len(source) for source in sources[done : done + WINDOW]])
        batch.add(sources[done:end])
        if repeats:
            batch.keep(np.arange(end - done, dtype=np.int64).repeat(count))
            rounds = [[[row] for row in chain(*rows[done:end])]]
        else:
            rounds = [[each[at : at + beams] for each in rows[done:end]] for at in range(0, count, beams)]
        for taken in rounds:
            _score_round(batch, taken, beams, start, budget, is_last=taken is rounds[-1])
        done = end


def _score_round(
    batch: Batch, sources: list[list[Row]], beams: int, start: int, budget: int, is_last: bool
) -> None:
    """Teacher-force each source's targets, up to `budget` tokens at a step, and fill in their results.

    The last round drops the sources as they finish. Any other rewinds the batch for the next one.
    """
    lengths = [max(len(target) for target, _ in rows) for rows in sources]
    tokens = np.full((len(sources), beams, max(lengths) + 1), start, np.int64)
    for index, rows in enumerate(sources):
        for beam, (target, _) in enumerate(rows):
            tokens[index, beam, 1 : len(target) + 1] = target
    position = 0
    while position < max(lengths, default=0):
        end = position + max(1, min(budget // len(sources), _MOST_TOKENS, max(lengths) - position))
        labels = tokens[:, :, position + 1 : end + 1].ravel()
        fed = tokens[:, :, position:end].reshape(-1, end - position).copy()
        logits = batch.step(fed, Need(1, logsumexp=True, named=labels[:, None]))
        assert logits.logsumexp is not None
        chosen = logits.values[np.arange(len(labels)), labels if logits.ids is None else 0]
        values = (chosen - logits.logsumexp).reshape(len(sources), beams, -1)
        refuse_nan(values)
        for rows, source_values in zip(sources, values.tolist(), strict=True):
            for (target, result), row_values in zip(rows, source_values, strict=False):
                result += row_values[: len(target) - len(result)]
        position = end
        if is_last and (finished := [index for index, length in enumerate(lengths) if length <= end]):
            order = drop_sources(batch, len(sources), finished)
            sources, lengths, tokens = [sources[i] for i in order], [lengths[i] for i in order], tokens[order]
    if not is_last:
        batch.rewind(position)

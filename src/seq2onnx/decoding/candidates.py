"""Each source's best continuations over all its beams, from one pass over the logits."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from seq2onnx.decoding.step import Floats
from seq2onnx.engine.protocol import Ids

_BLOCK = 256


class Candidates(NamedTuple):
    """One source's continuations. A score of -inf marks one that does not exist."""

    scores: list[float]
    beams: list[int]
    tokens: list[int]


def best_candidates(logits: Floats, log_norm: Floats, beam_scores: Floats, count: int) -> list[Candidates]:
    """The `count` highest of log-probability plus beam score [sources, width] per source, best first.

    They lie within the `count` blocks of the vocabulary that have the highest maxima, so only those are read
    a second time.
    """
    sources, width = beam_scores.shape
    vocabulary = logits.shape[1]
    size = min(_BLOCK, vocabulary)
    norms, totals = log_norm.reshape(-1, 1), beam_scores.reshape(-1, 1)
    maxima = np.maximum.reduceat(logits, np.arange(0, vocabulary, size), axis=1) - norms + totals
    beams, blocks = np.divmod(_highest(maxima.reshape(sources, -1), count), maxima.shape[1])

    each = np.arange(sources)[:, None]
    rows = each * width + beams
    starts = np.minimum(blocks * size, vocabulary - size)
    scores = _windows(logits, size)[rows, starts]  # [sources, count, size]
    # The last block was moved back to fit, so it overlaps the one before.
    scores[starts < blocks * size, : -vocabulary % size] = -np.inf
    scores -= norms[rows]
    scores += totals[rows]

    scores = scores.reshape(sources, -1)
    best = _highest(scores, count)
    best = best[each, np.argsort(-scores[each, best], axis=1, kind="stable")]
    picks, offsets = np.divmod(best, size)
    tokens = starts[each, picks] + offsets
    return list(map(Candidates, scores[each, best].tolist(), beams[each, picks].tolist(), tokens.tolist()))


def _highest(values: Floats, count: int) -> Ids:
    count = min(count, values.shape[1])
    return np.argpartition(values, -count, axis=1)[:, -count:]


def _windows(logits: Floats, size: int) -> Floats:
    """A view [rows, start, size] of every run of `size` logits."""
    rows, vocabulary = logits.shape
    return as_strided(logits, (rows, vocabulary - size + 1, size), (*logits.strides, logits.strides[1]))

"""Each source's best continuations over all its beams."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from seq2onnx.runtime.protocol import Floats, Ids

# NumPy pays about as much to start a block as to read 1,000 logits, so smaller blocks are slower.
_BLOCK = 1024
_LOWEST = np.finfo(np.float32).min


class Candidates(NamedTuple):
    """One source's continuations."""

    scores: list[float]
    beams: list[int]
    tokens: list[int]


def shortlisted_candidates(
    logits: Floats, ids: Ids, logsumexp: Floats, beam_scores: Floats, count: int
) -> list[Candidates]:
    """As `best_candidates`, from the logits of a few tokens of each row."""
    sources = np.arange(len(beam_scores))[:, None]
    totals = (logits - logsumexp[:, None] + beam_scores.reshape(-1, 1)).reshape(len(sources), -1)
    best = np.argsort(-totals, axis=1, kind="stable")[:, :count]
    scores = totals[sources, best]
    columns = (
        scores.tolist(),
        (best // ids.shape[1]).tolist(),
        ids.reshape(len(sources), -1)[sources, best].tolist(),
    )
    allowed = (scores > -np.inf).sum(axis=1).tolist()
    return [Candidates(*(column[source][:size] for column in columns)) for source, size in enumerate(allowed)]


def best_candidates(logits: Floats, logsumexp: Floats, beam_scores: Floats, count: int) -> list[Candidates]:
    """Per source, up to `count` highest of log-probability plus beam score [sources, beam_size], best first.

    They lie within the `count` blocks of the vocabulary that have the highest maxima, and none is below the
    lowest of those maxima. So only those blocks are read again, and only a few scores are sorted.
    """
    sources, beam_size = beam_scores.shape
    vocabulary = logits.shape[1]
    size = min(_BLOCK, vocabulary)
    norms, totals = logsumexp.reshape(-1, 1), beam_scores.reshape(-1, 1)
    maxima = np.maximum.reduceat(logits, np.arange(0, vocabulary, size), axis=1) - norms + totals
    chosen, floors = _best_blocks(maxima.reshape(sources, -1), count)
    rows, blocks = np.divmod(chosen, maxima.shape[1])

    starts = np.minimum(blocks * size, vocabulary - size)
    scores = _windows(logits, size)[rows, starts]
    # The last block was moved back to fit, so it overlaps the one before.
    scores[starts < blocks * size, : -vocabulary % size] = -np.inf
    scores -= norms[rows]
    scores += totals[rows]

    picks, offsets = np.divmod((scores.reshape(sources, -1) >= floors).ravel().nonzero()[0], size)
    owners, beams = np.divmod(rows[picks], beam_size)
    found = scores[picks, offsets]
    order = np.lexsort((-found, owners))
    columns = found[order], beams[order], (starts[picks] + offsets)[order]
    return [
        Candidates(*[column[start : min(end, start + count)].tolist() for column in columns])
        for start, end in pairwise(owners.searchsorted(np.arange(sources + 1)).tolist())
    ]


def _best_blocks(maxima: Floats, count: int) -> tuple[Ids, Floats]:
    """Flat indices of each source's best blocks, and the score [sources, 1] that a candidate needs."""
    sources, blocks = maxima.shape
    if count > blocks:
        return np.arange(maxima.size), np.full((sources, 1), _LOWEST)
    best = maxima.argpartition(-count, axis=1)[:, -count:] + np.arange(0, maxima.size, blocks)[:, None]
    return best.ravel(), np.maximum(maxima.ravel()[best[:, :1]], _LOWEST)


def _windows(logits: Floats, size: int) -> Floats:
    """A view [rows, start, size] of every run of `size` logits."""
    rows, vocabulary = logits.shape
    shape, strides = (rows, vocabulary - size + 1, size), (*logits.strides, logits.itemsize)
    return np.ndarray(shape, logits.dtype, logits.data, strides=strides)

"""Finds each source's best continuations over all its beams, for a whole batch at once."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from seq2onnx.runtime.decoding.sequences import Moves
from seq2onnx.runtime.protocol import Floats, Ids

# NumPy pays about as much to start a block as to read 1,000 scores, so smaller blocks are slower.
_BLOCK = 1024


class Candidate(NamedTuple):
    """A beam with one more token, and the beam score that it would then have."""

    total: float
    beam: int
    token: int


class Candidates(NamedTuple):
    """Each source's best continuations, best first, as arrays of [sources, count]. -inf marks a gap."""

    totals: Floats
    beams: Ids
    tokens: Ids

    def of(self, source: int, count: int) -> list[Candidate]:
        """List one source's best beam continuations, up to `count`."""
        totals, beams, tokens = (column[source, :count].tolist() for column in self)
        return [Candidate(*each) for each in zip(totals, beams, tokens, strict=True) if each[0] > -np.inf]

    def as_moves(self, sources: int, beam_size: int) -> Moves:
        """Take each source's best continuations as its next beams. The result shares these arrays' memory."""
        best = slice(sources), slice(beam_size)
        moves = Moves(self.totals[best], self.beams[best], self.tokens[best])
        if beam_size > 1 and -np.inf in moves.totals[:, -1].tolist():  # an unused beam follows the best one
            np.copyto(moves.tokens, moves.tokens[:, :1], where=moves.totals == -np.inf)
        return moves


def best_candidates(scores: Floats, ids: Ids | None, totals: Floats, count: int) -> Candidates:
    """Rank continuations by their log-probability in `scores` plus their beam's score in `totals`.

    `ids` names the token in each column of `scores`, and is None where the columns are the vocabulary.
    """
    if ids is None:
        scores, ids = _best_blocks(scores, count)
    sources, columns = len(totals), scores.shape[1]
    sums = (scores + totals.reshape(-1, 1)).reshape(sources, -1)
    best = (-sums).argsort(axis=1, kind="stable")[:, :count]
    places = best + np.arange(0, sums.size, sums.shape[1])[:, None]
    return Candidates(sums.take(places), best // columns, ids.take(places))


def _best_blocks(scores: Floats, count: int) -> tuple[Floats, Ids]:
    """Narrow rows of vocabulary scores to a few columns that hold their top `count`, with the token ids.

    None of those scores is below the lowest of the `count` highest maxima of the vocabulary's blocks.
    """
    rows, vocabulary = scores.shape
    maxima = np.maximum.reduceat(scores, np.arange(0, vocabulary, _BLOCK), axis=1)
    ranked = maxima if count <= maxima.shape[1] else scores
    floors = np.partition(ranked, -min(count, vocabulary), axis=1)[:, -min(count, vocabulary), None]
    owners, tokens = np.divmod(
        np.flatnonzero(scores >= np.maximum(floors, np.finfo(np.float32).min)), vocabulary
    )
    columns = np.arange(len(owners)) - owners.searchsorted(owners)
    shape = rows, max(count, columns.max(initial=0) + 1)
    kept, ids = np.full(shape, -np.inf, np.float32), np.zeros(shape, np.int64)
    kept[owners, columns], ids[owners, columns] = scores[owners, tokens], tokens
    return kept, ids

"""One decoder step: what the searches ask of it, and the edits that logits processors make to its logits."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from seq2onnx.errors import FolderError
from seq2onnx.runtime.decoding.candidates import Candidates, best_candidates
from seq2onnx.runtime.protocol import Floats, Ids, Need, Scores

_NO_SCORES = np.empty(0, np.float32)


class Step:
    """Searches fill in the first fields, the engine runs, and searches then read the scores.

    Edits are recorded first and applied for all rows at once. Beam search processes log-probabilities, where
    the others process logits, so in `normalized` rows an edit writes log-probability + logsumexp.
    """

    logits = logsumexp = _NO_SCORES

    def __init__(self, beam_size: int = 1, sources: int = 1) -> None:
        self.beam_size, self.sources = beam_size, sources
        self.tokens: list[int] = []  # the decoder's input ids, one for each row of logits
        self.need = Need.BEST
        self.banned: dict[int, set[int]] = {}
        self.suppressed: list[tuple[int, Ids]] = []  # bans that are too many for a set
        self.penalized: list[tuple[int, list[int], float]] = []  # row, tokens, penalty
        self.forced: dict[int, Sequence[int]] = {}
        self.normalized: set[int] = set()
        self.renormalized: list[int] = []
        self.unedited: dict[int, Floats] = {}
        self.beam_scores: dict[int, list[float]] = {}  # by a source's first row
        self.candidate_count = 0
        # What the searches then ask of the KV cache.
        self.forks: list[tuple[int, int, int]] = []  # row, parent row, tokens that they share
        self.rejected = 0  # speculated tokens to forget

    def require(self, need: Need) -> None:
        if need > self.need:
            self.need = need

    def ban(self, row: int, tokens: Iterable[int]) -> None:
        self.banned.setdefault(row, set()).update(tokens)

    def preserve(self, row: int) -> None:
        """Let `log_probability` see this row as the model gave it."""
        self.unedited[row] = _NO_SCORES

    def input_ids(self) -> Ids:
        return np.array(self.tokens, np.int64).reshape(self.sources * self.beam_size, -1)

    def process(self, scores: Scores) -> None:
        """Take the engine's scores and edit them in place."""
        self.logits = scores.logits
        # A NaN in a hidden state reaches every logit, and would reach other rows through the reused cache.
        refuse_nan(self.logits[:, 0])
        if scores.logsumexp is not None:
            self.logsumexp = scores.logsumexp
        for row in self.unedited:
            self.unedited[row] = self.logits[row].copy()
        rows = [row for row, tokens in self.banned.items() for _ in tokens]
        tokens = [token for tokens in self.banned.values() for token in tokens]
        removed = self._probability(rows, tokens) if self.renormalized else None
        self._edit(rows, tokens)
        if removed is not None:
            self._renormalize(removed)

    @cached_property
    def best_tokens(self) -> list[int]:
        return list(self.logits.argmax(axis=1).tolist())

    @cached_property
    def candidates(self) -> list[Candidates]:
        """For each source, its beams' best continuations."""
        size = self.beam_size
        totals = [self.beam_scores.get(row, [0.0] * size) for row in range(0, len(self.logits), size)]
        return best_candidates(
            self.logits, self.logsumexp, np.array(totals, np.float32), self.candidate_count
        )

    def log_probability(self, row: int, token: int) -> float:
        logits = self.unedited[row] if row in self.unedited else self.logits[row]
        return float(logits[token] - self.logsumexp[row])

    def _edit(self, banned_rows: list[int], banned_tokens: list[int]) -> None:
        logits = self.logits
        for row, tokens, penalty in self.penalized:
            ids, shift = np.array(tokens), self._shift(row)
            values = logits[row, ids] - shift
            logits[row, ids] = np.where(values < 0, values * penalty, values / penalty) + shift
        if banned_rows:
            logits[banned_rows, banned_tokens] = -np.inf
        for row, ids in self.suppressed:
            logits[row, ids] = -np.inf
        for row, allowed in self.forced.items():
            logits[row] = -np.inf
            logits[row, list(allowed)] = self._shift(row)

    def _shift(self, row: int) -> float:
        return float(self.logsumexp[row]) if row in self.normalized else 0.0

    def _probability(self, rows: list[int], tokens: list[int]) -> NDArray[np.float64]:
        """How much of each row's probability these tokens hold."""
        weights = np.exp(self.logits[rows, tokens] - self.logsumexp[rows])
        return np.bincount(np.array(rows, np.int64), weights, len(self.logits)).astype(np.float64)

    def _renormalize(self, removed: NDArray[np.float64]) -> None:
        # Subtracting what was banned saves a pass over the row, but is imprecise when little is left.
        rewritten = {*self.forced, *dict(self.suppressed), *(row for row, _, _ in self.penalized)}
        rewritten.update(np.flatnonzero(removed > 0.5).tolist())
        rows = [row for row in self.renormalized if row not in rewritten]
        self.logsumexp[rows] += np.log1p(-removed[rows])
        for row in rewritten.intersection(self.renormalized):
            self.logsumexp[row] = logsumexp(self.logits[row])


def refuse_nan(scores: NDArray[np.floating]) -> None:
    if np.isnan(scores).any():
        raise FolderError(
            "The model gave NaN scores: its weights are damaged, or they overflow in fp16. "
            "Export it again from a sound checkpoint, in fp32."
        )


def logsumexp(values: NDArray[np.floating]) -> float:
    """0 when every value is banned, so that subtracting it leaves them banned."""
    top = values.max(initial=-np.inf)
    return float(top + np.log(np.exp(values - top).sum())) if top > -np.inf else 0.0

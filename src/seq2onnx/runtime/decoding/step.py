"""One decoder step: what the searches feed and ask for, and the edits that their rules make to its logits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from seq2onnx.errors import FolderError
from seq2onnx.runtime.protocol import Batch, Ids, Need

Floats = NDArray[np.float32]

_NO_SCORES = np.empty(0, np.float32)


class Step:
    """Searches fill the lists, then `run` edits the logits in place, with one call for all rows' bans.

    Rows are those of the logits. Beam search applies its rules to log-probabilities, where the others apply
    them to logits: an edit that is `normalized` writes log-probability + log_norm.
    """

    logits = log_norm = _NO_SCORES

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.need = Need.BEST
        self.banned_rows: list[int] = []
        self.banned_tokens: list[int] = []
        self.suppressed: list[tuple[int, Ids]] = []
        self.penalized: list[tuple[int, list[int], float, bool]] = []  # row, tokens, penalty, normalized
        self.forced: list[tuple[int, Sequence[int], bool]] = []  # row, tokens, normalized
        self.renormalized: list[int] = []
        self.unedited: dict[int, Floats] = {}  # a search adds a key to get a copy of that row

    def require(self, need: Need) -> None:
        if need > self.need:
            self.need = need

    def preserve(self, row: int) -> None:
        """Let `log_probability` see this row as the model gave it."""
        self.unedited[row] = _NO_SCORES

    def log_probability(self, row: int, token: int) -> float:
        logits = self.unedited[row] if row in self.unedited else self.logits[row]
        return float(logits[token] - self.log_norm[row])

    def run(self, batch: Batch, count: int = 1) -> None:
        self.logits, log_norm = batch.step(np.array(self.tokens, np.int64).reshape(-1, count), self.need)
        # A NaN in a hidden state reaches every logit, and would reach other rows through the reused cache.
        if np.isnan(self.logits[:, 0]).any():
            raise FolderError(
                "The model gave NaN scores: its weights are damaged, or they overflow in fp16. "
                "Export it again from a sound checkpoint, in fp32."
            )
        if log_norm is not None:
            self.log_norm = log_norm
        for row in self.unedited:
            self.unedited[row] = self.logits[row].copy()
        removed = self._banned_probability() if self.renormalized else None
        self._edit()
        if removed is not None:
            self._renormalize(removed)

    def _edit(self) -> None:
        logits = self.logits
        for row, tokens, penalty, normalized in self.penalized:
            shift = self.log_norm[row] if normalized else 0
            ids = np.array(tokens)
            values = logits[row, ids] - shift
            logits[row, ids] = np.where(values < 0, values * penalty, values / penalty) + shift
        if self.banned_rows:
            logits[self.banned_rows, self.banned_tokens] = -np.inf
        for row, ids in self.suppressed:
            logits[row, ids] = -np.inf
        for row, allowed, normalized in self.forced:
            logits[row] = -np.inf
            logits[row, list(allowed)] = self.log_norm[row] if normalized else 0

    def _banned_probability(self) -> NDArray[np.float64]:
        """How much of each row's probability its single bans remove. No row bans a token twice."""
        rows = np.array(self.banned_rows, np.int64)
        weights = np.exp(self.logits[rows, self.banned_tokens] - self.log_norm[rows])
        return np.bincount(rows, weights, len(self.logits)).astype(np.float64)

    def _renormalize(self, removed: NDArray[np.float64]) -> None:
        # Subtracting what was banned saves a pass over the row, but is imprecise when little is left.
        rewritten = {edit[0] for edits in (self.penalized, self.suppressed, self.forced) for edit in edits}
        rewritten.update(np.flatnonzero(removed > 0.5).tolist())
        rows = [row for row in self.renormalized if row not in rewritten]
        self.log_norm[rows] += np.log1p(-removed[rows])
        for row in rewritten.intersection(self.renormalized):
            self.log_norm[row] = log_sum_exp(self.logits[row])


def log_sum_exp(values: NDArray[np.floating]) -> float:
    """0 when every value is banned, so that subtracting it leaves them banned."""
    top = values.max(initial=-np.inf)
    return float(top + np.log(np.exp(values - top).sum())) if top > -np.inf else 0.0

"""The scores that a search chooses by: a step's logits, after the logits processors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seq2onnx.errors import FolderError
from seq2onnx.runtime.protocol import Floats, Ids, Logits


class Scores(NamedTuple):
    """The processed scores of each row, beside the logits that the model gave.

    They are log-probabilities in the rows of a beam search, and logits in all others, as in Transformers.
    """

    values: Floats  # the same shape and columns as the logits
    logits: Logits

    def best_tokens(self) -> Ids:
        """Return each row's token of the highest score."""
        ids = self.logits.ids
        if ids is not None and ids.shape[1] == 1:
            return ids[:, 0].copy()
        columns = self.values.argmax(axis=1)
        tokens: Ids = columns if ids is None else ids[np.arange(len(columns)), columns]
        return tokens

    def by_token(self, row: int) -> tuple[Ids, Floats]:
        """Return a row's tokens in rising order, and their scores."""
        if self.logits.ids is None:
            return np.arange(self.values.shape[1]), self.values[row]
        ids = self.logits.ids[row]
        columns = ids.argsort()[np.count_nonzero(ids < 0) :]
        return ids[columns], self.values[row, columns]

    def best(self, row: int, count: int, also: Sequence[int] = ()) -> dict[int, float]:
        """Map a row's `count` best tokens to their scores, best first, followed by the tokens in `also`."""
        values = self.values[row]
        found = dict(self._best(row, values, count))
        found.update(zip(also, values[self._columns(row, also)].tolist(), strict=True))
        return found

    def log_probability(self, row: int, token: int) -> float:
        """Return a token's log-probability as the model gave it, before any logits processor."""
        [column] = self._columns(row, [token])
        return float(self._log_probabilities(row, column))

    def likeliest(self, row: int, count: int) -> list[tuple[int, float]]:
        """Return a row's likeliest tokens with their log-probabilities, before any logits processor."""
        return self._best(row, self._log_probabilities(row, slice(None)), count)

    def _log_probabilities(self, row: int, columns: int | slice) -> Floats:
        assert self.logits.logsumexp is not None
        return np.asarray(self.logits.values[row, columns] - self.logits.logsumexp[row])

    def _best(self, row: int, values: Floats, count: int) -> list[tuple[int, float]]:
        columns = np.argpartition(-values, min(count, len(values) - 1))[:count]
        columns = columns[np.lexsort((columns, -values[columns]))]
        tokens = columns if self.logits.ids is None else self.logits.ids[row, columns]
        return list(zip(tokens.tolist(), values[columns].tolist(), strict=True))

    def _columns(self, row: int, tokens: Sequence[int]) -> list[int]:
        if self.logits.ids is None:
            return list(tokens)
        return list(map(self.logits.ids[row].tolist().index, tokens))


def refuse_nan(scores: NDArray[np.floating]) -> None:
    """Raise an error if the model gave any NaN."""
    # argmax finds a NaN as max does, at a third of the cost for a small array.
    if math.isnan(scores.item(scores.argmax())):
        raise FolderError(
            "The model gave NaN scores: its weights are damaged, or they overflow in fp16. "
            "Export it again from a sound checkpoint, in fp32."
        )


def logsumexp(values: NDArray[np.floating]) -> NDArray[np.floating]:
    """Reduce the last axis. Where every value is banned it gives 0, which leaves them banned."""
    top = values.max(axis=-1, initial=-np.inf)
    top = np.where(top > -np.inf, top, 0)
    return np.asarray(top + np.log(np.maximum(np.exp(values - top[..., None]).sum(axis=-1), 1)))

"""What is asked of one decoder step: the logits that are needed, and the edits to make to them.

Logits processors depend on tokens alone, so they describe their edits before the step runs. The engine then
has to return only the tokens that the edits name, and the best few others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from seq2onnx.runtime.decoding.scores import Scores, logsumexp, refuse_nan
from seq2onnx.runtime.decoding.sequences import NO_TOKEN, Histories
from seq2onnx.runtime.protocol import MOST_NAMED, Floats, Ids, Logits, Need


class Edit(NamedTuple):
    """Describes how a logits processor replaces some tokens' scores, in some of a batch's sequences.

    `rows`, one for each sequence, and `tokens` broadcast into pairs.
    """

    rows: Ids
    tokens: Ids
    # The new score, or a function of the old ones. With None, the scores are only needed for reading.
    change: float | Callable[[Floats], Floats] | None = None
    closed_rows: Ids | None = None  # in these, every other token is banned

    @classmethod
    def of_lists(cls, rows: Ids, lists: Sequence[Sequence[int]]) -> Edit:
        """Build a score edit that applies to a separate list of tokens in each row of logits."""
        tokens = np.array([token for tokens in lists for token in tokens], np.int64)
        return cls(rows.repeat(list(map(len, lists))), tokens)

    def apply(self, scores: Floats, columns: Ids) -> None:
        """Apply this edit to an array of token scores. `columns` gives each edited token's column."""
        new = self.change if isinstance(self.change, float) else scores[self.rows, columns]
        if callable(self.change):
            new = self.change(np.asarray(new))
        if self.closed_rows is not None:
            scores[self.closed_rows] = -np.inf
        scores[self.rows, columns] = new


class LogitsProcessor(Protocol):
    """Something that forces, bans, favours or penalizes next tokens, in many rows at once."""

    @property
    def lengths(self) -> range:
        """The output lengths at which this logits processor applies."""

    def __call__(self, histories: Histories) -> Edit:
        """Return the change to make to the next-token logits, given each row's tokens so far."""


class Rules(NamedTuple):
    """The logits processors and normalization of a request. Requests with equal settings share one."""

    need: Need
    processors: Sequence[LogitsProcessor]
    normalizes: bool = False  # the processors see log-probabilities
    renormalizes: bool = False  # and their results are made log-probabilities again
    # Edits whole rows of scores after the processors, given the model's logits too.
    callback: Callable[[Histories, Floats, Floats], Floats] | None = None


class Plan:
    """The edits of one step. `need` is for the engine, and `process` turns its logits into scores."""

    def __init__(
        self,
        groups: Sequence[tuple[Rules, Histories]],
        rows: int,
        vocabulary: int,
        watched: Sequence[Edit] = (),
    ) -> None:
        self._groups = groups
        self._edits = [edit for rules, histories in groups for edit in _edits(rules, histories)]
        self._edits += watched
        needs = [rules.need for rules, _ in groups]
        self.need = needs[0]
        if len(needs) > 1:
            counts = [need.top_k for need in needs]
            self.need = Need(
                max(counts) if all(counts) else 0,
                any(need.logsumexp for need in needs),
                estimates_tail=all(need.estimates_tail for need in needs),
                shortlist=all(need.shortlist for need in needs),
            )
        self._columns: list[Ids] = []  # where each edit's tokens are among the named ones
        if self._edits and self.need.top_k:
            self._name_tokens(rows, vocabulary)

    def process(self, logits: Logits) -> Scores:
        """Apply the edits, in the processors' order. The logits themselves stay as they are."""
        refuse_nan(logits.values)
        shifts = self._shifts(logits)
        if shifts is not None:
            values = logits.values - shifts[:, None]
        elif self._edits or any(rules.callback for rules, _ in self._groups):
            values = logits.values.copy()
        else:
            return Scores(logits.values, logits)
        for index, edit in enumerate(self._edits):
            edit.apply(values, edit.tokens if logits.ids is None else self._columns[index])
        for rules, histories in self._groups:
            if rules.callback:
                rows = histories.rows
                values[rows] = rules.callback(histories, values[rows], logits.values[rows])
            if rules.renormalizes and (self._edits or rules.callback):
                values[histories.rows] -= self._logsumexp(values, logits)[histories.rows, None]
        return Scores(values, logits)

    def _name_tokens(self, rows: int, vocabulary: int) -> None:
        """Ask the engine for the logits of the tokens that processors edit, or for all if that is cheaper."""
        count = sum(np.broadcast(edit.rows, edit.tokens).size for edit in self._edits)
        # With a shortlist, whole rows would change the results of the batch's other requests.
        if count > MOST_NAMED * rows and not self.need.shortlist:
            self.need = self.need._replace(top_k=0)
            return
        pairs = [edit.rows * vocabulary + edit.tokens for edit in self._edits]
        keys = np.sort(np.concatenate(pairs, axis=None))
        keys = np.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]])
        key_rows, tokens = np.divmod(keys, vocabulary)
        columns = np.arange(len(keys)) - key_rows.searchsorted(key_rows)
        named = np.full((rows, columns.max(initial=0) + 1), NO_TOKEN, np.int64)
        named[key_rows, columns] = tokens
        self._columns = [columns[keys.searchsorted(each)] for each in pairs]
        self.need = self.need._replace(named=named)

    def _shifts(self, logits: Logits) -> Floats | None:
        """Return what to subtract from each row's logits: its logsumexp if it needs log-probabilities."""
        if len(self._groups) == 1:
            return logits.logsumexp if self._groups[0][0].normalizes else None
        plain = [histories.rows for rules, histories in self._groups if not rules.normalizes]
        if len(plain) == len(self._groups):
            return None
        shifts = logits.logsumexp
        if plain and shifts is not None:
            shifts = shifts.copy()
            shifts[np.concatenate(plain)] = 0
        return shifts

    def _logsumexp(self, values: Floats, logits: Logits) -> Floats:
        """Return the logsumexp of edited log-probabilities, over the tokens that were not returned too."""
        if logits.unnamed_logsumexp is None or logits.logsumexp is None:
            return logsumexp(values).astype(np.float32)
        is_open = values[:, -self.need.top_k] > -np.inf
        unnamed = np.where(is_open, logits.unnamed_logsumexp - logits.logsumexp, -np.inf)
        named = np.logaddexp.reduce(values[:, : -self.need.top_k], axis=1)
        return np.maximum(np.logaddexp(named, unnamed), np.finfo(np.float32).min, dtype=np.float32)


def _edits(rules: Rules, histories: Histories) -> list[Edit]:
    """Run each logits processor on the rows whose length it applies to, to get its score edits."""
    if not rules.processors:
        return []
    lengths, edits = histories.lengths.tolist(), []
    shortest, longest = min(lengths), max(lengths)
    for processor in rules.processors:
        start, stop = processor.lengths.start, processor.lengths.stop
        if start <= shortest and longest < stop:
            edits.append(processor(histories))
        elif start <= longest and shortest < stop:
            applies = [at for at, length in enumerate(lengths) if start <= length < stop]
            edits += [processor(histories.select(np.array(applies)))] if applies else []
    return [edit for edit in edits if edit.tokens.size or edit.closed_rows is not None]

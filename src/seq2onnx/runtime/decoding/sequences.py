"""Stores the tokens generated so far in each row of a batch, and each step's choice of new ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from seq2onnx.runtime.protocol import Floats, Ids

NO_TOKEN = -1
_FIRST_CAPACITY = 64


class Histories(NamedTuple):
    """The tokens generated so far in some rows of a batch, which are a logits processor's input."""

    rows: Ids
    lengths: Ids
    table: Ids  # [all the step's rows, any], with NO_TOKEN after each row's tokens

    def tokens(self) -> Ids:
        """Return the rows' tokens as [rows, longest], padded with NO_TOKEN."""
        return self.table[self.rows, : self.lengths.max()]

    def lists(self) -> list[list[int]]:
        """Return each row's tokens as a list."""
        return [row[:length] for row, length in zip(self.tokens().tolist(), self.lengths, strict=True)]

    def as_bytes(self) -> list[bytes]:
        """Return each row's tokens after the start token as bytes, which can be a dictionary's keys."""
        rows = zip(self.rows.tolist(), self.lengths.tolist(), strict=True)
        return [self.table[row, 1:length].tobytes() for row, length in rows]

    def last(self, count: int) -> Ids:
        """Return each row's last tokens as [rows, count]. Every row must have that many."""
        last: Ids = self.table[self.rows[:, None], self.lengths[:, None] + np.arange(-count, 0)]
        return last

    def select(self, chosen: np.ndarray) -> Histories:
        """Return the rows that a mask or a list of indices chooses."""
        return Histories(self.rows[chosen], self.lengths[chosen], self.table)

    @classmethod
    def of_prefixes(cls, tokens: Sequence[int], shortest: int) -> Histories:
        """Make a row for each prefix of one sequence, from the `shortest` to the whole."""
        lengths = np.arange(shortest, len(tokens) + 1)
        table = np.where(np.arange(len(tokens)) < lengths[:, None], np.array(tokens, np.int64), NO_TOKEN)
        return cls(np.arange(len(lengths)), lengths, table)


class Move(NamedTuple):
    """The result of one search step for one source: each new beam's token, parent beam and score."""

    tokens: Sequence[int]
    parents: Sequence[int] = (0,)
    totals: Sequence[float] = (0.0,)  # the beam scores. A beam that scores -inf is unused.
    accepted: Sequence[int] = ()  # drafted tokens that come before the new one


class Moves(NamedTuple):
    """The new tokens, parent beams and scores of one search step, as arrays of [sources, beam_size]."""

    totals: Floats
    parents: Ids
    tokens: Ids

    def set(self, source: int, move: Move) -> None:
        self.tokens[source], self.parents[source], self.totals[source] = move[:3]


class Sequences:
    """The tokens and the beam scores of a batch. Source `s` owns `beam_size` rows from `s * beam_size`."""

    def __init__(self, beam_size: int) -> None:
        self.beam_size = beam_size
        self.table: Ids = np.zeros((0, _FIRST_CAPACITY), np.int64)  # by row, padded with NO_TOKEN
        self.lengths: Ids = np.zeros(0, np.int64)  # by row
        self.last_tokens: Ids = np.zeros(0, np.int64)  # by row
        self.totals: Floats = np.zeros((0, beam_size), np.float32)  # by source
        self.rows: Ids = np.arange(0)
        self._room = _FIRST_CAPACITY - 1  # how many steps the table surely has room for

    def add(self, start_tokens: Sequence[int], totals: Sequence[Sequence[float]]) -> None:
        """Append sources, each with its start token and its beams' first scores."""
        starts = np.array(start_tokens, np.int64).repeat(self.beam_size)
        table = np.full((len(starts), self.table.shape[1]), NO_TOKEN, np.int64)
        table[:, 0] = starts
        self.table = np.concatenate([self.table, table])
        self.lengths = np.concatenate([self.lengths, [1] * len(starts)])
        self.last_tokens = np.concatenate([self.last_tokens, starts])
        self.totals = np.concatenate([self.totals, np.array(totals, np.float32)])
        self.rows = np.arange(len(self.table))

    def keep(self, sources: Ids) -> None:
        """Keep only these sources' tokens and beam scores in the batch, in this order."""
        rows = self.rows.reshape(-1, self.beam_size).take(sources, 0).ravel()
        self.table, self.lengths = self.table.take(rows, 0), self.lengths.take(rows)
        self.last_tokens, self.totals = self.last_tokens.take(rows), self.totals.take(sources, 0)
        self.rows = self.rows[: len(rows)]

    def histories(self) -> Histories:
        return Histories(self.rows, self.lengths, self.table)

    def beams(self, source: int) -> list[list[int]]:
        """Return the tokens of one source's beams."""
        first = source * self.beam_size
        beams: list[list[int]] = self.table[first : first + self.beam_size, : self.lengths[first]].tolist()
        return beams

    def reorder(self, parents: Ids) -> Ids:
        """Give each beam the tokens of its parent beam, and return each row's parent row."""
        rows = (parents + self.rows[:: self.beam_size, None]).ravel()
        self.table = self.table.take(rows, 0)
        return rows

    def append(self, tokens: Ids) -> None:
        """Add a token to every row."""
        if not self._room:
            self._make_room()
        self.table[self.rows, self.lengths] = self.last_tokens = tokens
        self.lengths += 1
        self._room -= 1

    def _make_room(self) -> None:
        longest = int(self.lengths.max())
        capacity = longest + max(_FIRST_CAPACITY, longest // 2)
        table = np.full((len(self.table), capacity), NO_TOKEN, np.int64)
        table[:, :longest] = self.table[:, :longest]
        self.table, self._room = table, capacity - longest

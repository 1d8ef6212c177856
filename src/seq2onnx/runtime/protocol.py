"""What decoding needs from a model, whichever graphs are behind it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]


class Need(IntEnum):
    """How much of a step's result will be used. A batch asks for the most that any row needs."""

    BEST = 0  # only the few highest logits have to be exact
    LOGITS = 1
    NORMALIZED = 2  # logsumexp as well


class Scores(NamedTuple):
    """The caller may change these arrays. They are valid until the batch's next call."""

    logits: Floats  # [rows * count, vocabulary], contiguous
    logsumexp: Floats | None  # [rows * count]: log-probability = logit - logsumexp


@dataclass(frozen=True)
class Limits:
    source_vocabulary: int
    target_vocabulary: int
    source_length: int | None = None
    target_length: int | None = None  # how many tokens the decoder can be fed, the start token included


class Batch(Protocol):
    """Sources being decoded together, by one thread.

    Source `s` owns `beam_size` rows from `s * beam_size`: its beams, or its samples.
    """

    def room(self, lengths: Sequence[int]) -> int:
        """How many of the waiting sources, from the first, to add now. At least 1 when the batch is empty.

        An engine that cannot hold rows at different positions answers 0 until it is empty.
        """

    def add(self, sources: Sequence[Sequence[int]]) -> None:
        """Prefill: encode the sources and append them, each row with an empty KV cache."""

    def step(self, tokens: Ids, need: Need) -> Scores:
        """Feed `tokens` [rows, count] and score what follows each one. A count above 1 needs one beam."""

    def fork(self, rows: Ids, parents: Ids, shared: Ids) -> None:
        """Make each of `rows` continue from its parent, a row of the same source that is not in `rows`.

        The first `shared[i]` tokens fed to `rows[i]` and to `parents[i]` were the same.
        """

    def keep(self, sources: Ids) -> None:
        """Keep these sources, in this order. Cheapest when the last ones move into the gaps."""

    def rewind(self, count: int) -> None:
        """Forget the last `count` tokens fed to every row."""


class Engine(Protocol):
    """A loaded model. Several threads may each open and run their own batches."""

    @property
    def limits(self) -> Limits: ...

    def workers(self, lengths: Sequence[int], beam_size: int) -> int:
        """How many threads, each with its own batch, should share sources of these lengths."""

    def open(self, beam_size: int, workers: int = 1) -> Batch:
        """An empty batch that uses its share of the cores and of the memory budget."""

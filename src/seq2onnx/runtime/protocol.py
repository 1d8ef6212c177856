"""What decoding needs from a model, whichever graphs are behind it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from seq2onnx.formats.manifest import Shapes

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]

ENGINES = ("native", "onnxruntime")


class Need(NamedTuple):
    """Which of a step's logits will be read. An engine may give all of them whatever is asked."""

    top_k: int = 0  # how many of each row's highest, besides the named ones; 0 asks for every logit
    logsumexp: bool = False
    named: Ids | None = None  # [rows * count, any]: each row's tokens in rising order, then -1


ALL_LOGITS = Need()


class Scores(NamedTuple):
    """The caller may change these arrays. They are valid until the batch's next call."""

    logits: Floats  # [rows * count, vocabulary or the columns of `ids`], contiguous
    logsumexp: Floats | None = None  # [rows * count]: log-probability = logit - logsumexp
    # For a shortlist: each row's named tokens, then its best others, best first. Without it, ids are columns.
    ids: Ids | None = None
    unnamed_logsumexp: Floats | None = None  # for a shortlist, over all the tokens that are not named


def all_scores(logits: NDArray[np.floating], need: Need) -> Scores:
    flat = np.ascontiguousarray(logits.reshape(-1, logits.shape[-1]), np.float32)
    if not need.logsumexp:
        return Scores(flat)
    best = flat.max(axis=1)
    return Scores(flat, best + np.log(np.exp(flat - best[:, None]).sum(axis=1)))


@dataclass(frozen=True)
class Limits:
    source_vocabulary: int
    target_vocabulary: int
    source_length: int | None = None
    target_length: int | None = None  # how many tokens the decoder can be fed, the start token included

    @classmethod
    def of(cls, shapes: Shapes) -> Limits:
        return cls(
            shapes.source_vocabulary, shapes.target_vocabulary, shapes.source_length, shapes.target_length
        )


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
    def name(self) -> str:
        """One of ENGINES."""

    @property
    def limits(self) -> Limits: ...

    def workers(self, lengths: Sequence[int], beam_size: int) -> int:
        """How many threads, each with its own batch, should share sources of these lengths."""

    def open(self, beam_size: int) -> Batch:
        """An empty batch."""

"""Defines the interface between decoding and an engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from seq2onnx.formats.manifest import Shapes

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]

ENGINES = ("native", "onnxruntime")
MOST_NAMED = 512  # for more tokens in each row than this, it is cheaper to return whole rows
MOST_TOP_K = 64  # the kernels keep the best tokens sorted, so the same holds for more of those than this


class Need(NamedTuple):
    """The part of a step's logits that will be read. An engine may give all of them whatever is asked."""

    top_k: int = 0  # how many of each row's highest, besides the named ones; 0 asks for every logit
    logsumexp: bool = False
    named: Ids | None = None  # [rows * count, any]: each row's tokens in rising order, then -1
    estimates_tail: bool = False  # whether the logsumexp may estimate its least likely tokens
    shortlist: bool = False  # whether the best of a shortlist's candidates will do
    heads: tuple[
        int, ...
    ] = ()  # the cross-attention heads whose weights are wanted, counted through the layers


ALL_LOGITS = Need()


class Logits(NamedTuple):
    """The logits that an engine returns from a decoder step. They are valid until the batch's next call."""

    values: Floats  # [rows * count, the vocabulary or the columns of `ids`]
    logsumexp: Floats | None = None  # [rows * count]: log-probability = logit - logsumexp
    # For a top-k: each row's named tokens, then its best others, best first. Without it, ids are columns.
    ids: Ids | None = None
    unnamed_logsumexp: Floats | None = None  # for a top-k, over all the tokens that are not named
    attention: Floats | None = None  # [rows * count, the heads needed, at least the row's source length]


def whole_rows(logits: NDArray[np.floating], need: Need) -> Logits:
    """Return every logit, with the logsumexp if that is needed."""
    flat = np.ascontiguousarray(logits.reshape(-1, logits.shape[-1]), np.float32)
    if not need.logsumexp:
        return Logits(flat)
    best = flat.max(axis=1)
    return Logits(flat, best + np.log(np.exp(flat - best[:, None]).sum(axis=1)))


@dataclass(frozen=True)
class Limits:
    """The sizes of a model's vocabularies, and the longest texts that it can take."""

    source_vocabulary: int
    target_vocabulary: int
    source_length: int | None = None
    target_length: int | None = None  # how many tokens the decoder can be fed, the start token included
    has_shortlist: bool = False  # whether the engine can cut the vocabulary down to a few candidates
    attention_heads: int = 0  # how many cross-attention heads can give their weights, in all layers together
    repeats_sources: bool = False  # whether `keep` may name a source several times, before the first step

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
        """Tell how many of the waiting sources, from the first, to add now: at least 1 to an empty batch.

        An engine that cannot hold rows at different positions answers 0 until it is empty.
        """

    def add(self, sources: Sequence[Sequence[int]]) -> None:
        """Prefill: encode the sources and append them, each row with an empty KV cache."""

    def step(self, tokens: Ids, need: Need) -> Logits:
        """Feed `tokens` [rows, count] and score what follows each one. A count above 1 needs one beam."""

    def reorder(self, parents: Ids) -> None:
        """Make each row continue from its parent, which is a row of the same source."""

    def keep(self, sources: Ids) -> None:
        """Keep only these sources in the batch, in this order. Cheapest when the last ones fill the gaps."""

    def rewind(self, count: int) -> None:
        """Forget the last `count` tokens fed to every row."""


class Engine(Protocol):
    """A loaded model. Several threads may each open and run their own batches."""

    @property
    def name(self) -> str:
        """The engine's name, which is one of ENGINES."""

    @property
    def limits(self) -> Limits: ...

    def workers(self, lengths: Sequence[int], beam_size: int) -> int:
        """Tell how many threads, each with its own batch, should share sources of these lengths."""

    def open(self, beam_size: int) -> Batch:
        """Open an empty batch."""


@runtime_checkable
class ClassifierEngine(Engine, Protocol):
    """A loaded model with a classification head. It generates no text."""

    def classify(self, sources: Sequence[Sequence[int]]) -> Floats:
        """Return the logits, [sources, labels], of one batch of sources that each hold the end token."""

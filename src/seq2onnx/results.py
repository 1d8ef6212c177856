"""Defines the results that a model returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Link = tuple[int, int, int, int]  # a source word's start and end, then an output word's, in characters


@dataclass(frozen=True)
class _Output:
    """The fields of every generated output: its text, token ids, score and finish reason."""

    text: str
    token_ids: list[int]
    score: float | None
    finish_reason: Literal["stop", "length"]


@dataclass(frozen=True)
class Hypothesis(_Output):
    """One output generated for an input. `token_ids` has the end token, but not the start token."""

    # With `logprobs`, one entry for each token, as the model gave them before any penalty or ban.
    token_logprobs: list[float] | None = field(default=None, repr=False)
    top_logprobs: list[list[tuple[int, float]]] | None = field(default=None, repr=False)
    alignments: list[Link] | None = field(
        default=None, repr=False
    )  # with `alignments`, in the output's order


# A class of its own, so that this field comes before Hypothesis' optional ones.
@dataclass(frozen=True)
class _Ranked(_Output):
    """A generated output that also lists every hypothesis for the same input."""

    hypotheses: list[Hypothesis]


@dataclass(frozen=True)
class Result(Hypothesis, _Ranked):
    """The best output generated for one input, and all its `num_return_sequences` hypotheses, best first."""


@dataclass(frozen=True)
class TargetScore:
    """The log-probabilities of a given target's tokens. `score` is their sum."""

    token_ids: list[int]
    token_logprobs: list[float]
    score: float

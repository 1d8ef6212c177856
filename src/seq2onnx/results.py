"""What a model returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Hypothesis:
    """One output. `token_ids` omits the decoder's start token and includes the end token."""

    text: str
    token_ids: list[int]
    score: float | None
    finish_reason: Literal["stop", "length"]


@dataclass(frozen=True)
class Result(Hypothesis):
    """The best output for one input, with all `num_return_sequences` of them, best first."""

    hypotheses: list[Hypothesis]


@dataclass(frozen=True)
class TargetScore:
    """How likely a given target is. `score` is the sum of `token_logprobs`."""

    token_ids: list[int]
    token_logprobs: list[float]
    score: float

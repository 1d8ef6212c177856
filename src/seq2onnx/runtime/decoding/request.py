"""Defines a decoding request for one source, and the finished outputs that it produces."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from seq2onnx.runtime.decoding.attention import Recorder
from seq2onnx.runtime.decoding.phrases import Phrase
from seq2onnx.runtime.decoding.settings import DecodingSettings, FinishReason


class Output(NamedTuple):
    """One finished sequence of generated tokens, with its score and the reason that it ended."""

    token_ids: list[int]  # without the start token
    score: float | None
    finish_reason: FinishReason
    token_logprobs: list[float] | None = None
    top_logprobs: list[list[tuple[int, float]]] | None = None


class Running(Protocol):
    """The interface to a request's search while it is being decoded, for reading its partial output."""

    def settled(self, index: int = 0) -> list[int]:
        """Return the tokens that the output with this index is by now certain to start with."""


class Follower(Protocol):
    """The interface to whoever waits for a request that is decoded in the background."""

    def advance(self) -> None:
        """Hear that the request has taken a step, and goes on."""

    def finish_one(self) -> None:
        """Hear that the request has its outputs."""

    def end(self, error: BaseException | None = None) -> None:
        """Stop waiting, because all the work is done or because of an error."""


@dataclass(eq=False, slots=True)
class Request:
    """A request to decode one tokenized source. It holds no search state while it waits in the queue."""

    source: Sequence[int]
    settings: DecodingSettings
    index: int = 0  # of its input, for the caller's callbacks
    phrases: Sequence[Phrase] = ()  # that the output must hold
    recorder: Recorder | None = None  # keeps the outputs' attention, for word alignments
    cancelled: bool = False
    seed: int | None = None  # drawn once if the options have none, so that a rerun repeats the samples
    follower: Follower | None = None
    running: Running | None = None
    outputs: list[Output] | None = None  # once finished: beams best first, samples as drawn

    def settled(self, index: int = 0) -> list[int]:
        """Return the tokens that an output is certain to start with. Only the decoding thread may ask."""
        if self.outputs is not None:
            return self.outputs[index].token_ids
        return self.running.settled(index) if self.running else []

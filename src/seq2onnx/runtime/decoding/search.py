"""Defines the base class of greedy search, sampling and beam search, which the scheduler drives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from seq2onnx.runtime.decoding.candidates import Candidates
from seq2onnx.runtime.decoding.plan import Edit
from seq2onnx.runtime.decoding.request import Output, Request
from seq2onnx.runtime.decoding.scores import Scores
from seq2onnx.runtime.decoding.sequences import Move, Sequences
from seq2onnx.runtime.decoding.stopping import Stopping


class Search(ABC):
    """The decoding of one request, which owns `beam_size` rows of a batch's sequences.

    At most steps, a search would simply take its best candidates. The scheduler does that for the whole
    batch at once, and calls `choose` only where a candidate is an end token, or from `chooses_from` on.
    """

    idle_beams: Sequence[int] = ()  # those that have finished, and wait for the others

    def __init__(self, request: Request, sequences: Sequences) -> None:
        self.request, self._sequences = request, sequences
        self.source = 0  # its place in the batch, which the scheduler keeps up to date
        self.outputs: list[Output] = []  # empty until finished
        self._settings = settings = request.settings
        self._options = settings.options
        self._stopping = Stopping(settings)
        self.rules = settings.rules(request.source, request.index)
        is_watched = (
            self._stopping.has_criteria or settings.needs_a_token or self._options.logprobs is not None
        )
        self.chooses_from = 0 if is_watched else settings.max_length - 1  # a length

    def first_totals(self) -> list[float]:
        """Return the beam scores to start with."""
        return [0.0] * self._sequences.beam_size

    def draft(self) -> list[int]:
        """Guess the next tokens, for a step that has no other source and can check them all at once."""
        return []

    def watched(self) -> Edit | None:
        """Name the tokens whose scores `choose` reads, likely or not. Asked where `chooses_from` is 0."""
        return None

    @abstractmethod
    def choose(self, scores: Scores, candidates: Candidates) -> Move | None:
        """Choose a request's next tokens, or set `outputs` if it ended. None takes the best candidates."""

    @abstractmethod
    def settled(self, index: int = 0) -> list[int]:
        """Return the tokens that the output with this index is by now certain to start with."""

    @property
    def _first_row(self) -> int:
        return self.source * self._sequences.beam_size

    def _beams(self) -> list[list[int]]:
        return self._sequences.beams(self.source)

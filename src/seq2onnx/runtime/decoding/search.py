"""The interface between the scheduler and a search, and the choice of search for a request."""

from __future__ import annotations

from typing import Protocol

from seq2onnx.runtime.decoding.beams import BeamSearch
from seq2onnx.runtime.decoding.constrained import ConstrainedBeams
from seq2onnx.runtime.decoding.diverse import DiverseBeams
from seq2onnx.runtime.decoding.greedy import GreedySearch, Sampling
from seq2onnx.runtime.decoding.lookup import PromptLookup
from seq2onnx.runtime.decoding.request import Output, Request
from seq2onnx.runtime.decoding.step import Step


class Search(Protocol):
    """One request's decoding. It owns `beam_size` rows of each step, from `first_row`."""

    request: Request
    outputs: list[Output]  # empty until finished

    def plan(self, step: Step, first_row: int) -> None:
        """Add the tokens to feed, and say what is needed of their logits."""

    def advance(self, step: Step, first_row: int) -> None:
        """Choose the next tokens."""

    def settled(self, index: int = 0) -> list[int]:
        """The tokens that this one of `outputs` is by now certain to start with."""


def start_search(request: Request) -> Search:
    options = request.settings.options
    if request.phrases:
        return ConstrainedBeams(request)
    if options.num_beam_groups > 1:
        return DiverseBeams(request)
    if options.num_beams > 1:
        return BeamSearch(request)
    if options.do_sample:
        return Sampling(request)
    # A caller's function should see each step once, and no drafted token.
    drafts = options.prompt_lookup_num_tokens and not request.settings.callbacks
    return PromptLookup(request) if drafts else GreedySearch(request)

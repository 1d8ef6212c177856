"""Speculative decoding by prompt lookup: draft what followed in the input, and check it in one step."""

from __future__ import annotations

from seq2onnx.runtime.decoding.greedy import GreedySearch
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.step import Step

# Longest first. A single token matches too often, and every wrong draft costs time.
_MATCH_SIZES = (4, 2)


class PromptLookup(GreedySearch):
    """A greedy search that can draft when it has a batch to itself."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._drafted: list[int] = []
        source = request.source
        # Backwards, so that an n-gram's first occurrence is the one kept.
        self._continues_at = {
            tuple(source[end - size : end]): end
            for size in _MATCH_SIZES
            for end in range(len(source) - 1, size - 1, -1)
        }

    def plan(self, step: Step, row: int) -> None:
        # Where source and target have separate vocabularies, a source id may not exist in the target's.
        draft = self._draft() if step.sources == 1 else []
        self._drafted = [token for token in draft if token < self.request.settings.vocabulary]
        for count in range(len(self._drafted) + 1):
            self.plan_after(self.tokens + self._drafted[:count], step, row + count)

    def advance(self, step: Step, row: int) -> None:
        super().advance(step, row)
        for accepted, token in enumerate(self._drafted):
            if self.outputs or self.tokens[-1] != token:
                step.rejected = len(self._drafted) - accepted
                return
            super().advance(step, row + accepted + 1)

    def _draft(self) -> list[int]:
        settings = self.request.settings
        count = min(settings.options.prompt_lookup_num_tokens, settings.max_length - len(self.tokens) - 1)
        for size in _MATCH_SIZES:
            if start := self._continues_at.get(tuple(self.tokens[-size:])):
                return list(self.request.source[start : start + count])
        return []

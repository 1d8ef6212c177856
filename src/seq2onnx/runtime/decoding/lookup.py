"""Prompt lookup: guess that the output goes on as the input did, and check several tokens in one step."""

from __future__ import annotations

from seq2onnx.runtime.decoding.greedy import Path
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.step import Step
from seq2onnx.runtime.protocol import Batch

# Longest first. A single token matches too often, and every wrong draft costs time.
_MATCH_SIZES = (4, 2)


class LookupPath(Path):
    """A greedy search that can draft when it has a batch to itself."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        source = request.source
        # Backwards, so that an n-gram's first occurrence is the one kept.
        self._continues_at = {
            tuple(source[end - size : end]): end
            for size in _MATCH_SIZES
            for end in range(len(source) - 1, size - 1, -1)
        }

    def step_alone(self, batch: Batch, vocabulary: int) -> None:
        # Where source and target have separate vocabularies, a source id may not exist in the target's.
        draft = [token for token in self._draft() if token < vocabulary]
        step = Step()
        for row in range(len(draft) + 1):
            self.plan_after(self.tokens + draft[:row], step, row)
        step.run(batch, len(draft) + 1)
        for row, token in enumerate(step.logits.argmax(axis=1).tolist()):
            self.advance(step, row, token)
            if self.outputs or row == len(draft):
                return
            if self.tokens[-1] != draft[row]:
                batch.rewind(len(draft) - row)
                return

    def _draft(self) -> list[int]:
        settings = self.request.settings
        count = min(settings.options.prompt_lookup_num_tokens, settings.max_length - len(self.tokens) - 1)
        for size in _MATCH_SIZES:
            if start := self._continues_at.get(tuple(self.tokens[-size:])):
                return list(self.request.source[start : start + count])
        return []

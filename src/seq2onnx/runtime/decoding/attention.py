"""Records the cross-attention of a few heads, while an output is generated or when it is given."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from seq2onnx.runtime.protocol import Engine, Floats, Need

_TOKENS_AT_ONCE = 64


class Heads(NamedTuple):
    """Some cross-attention heads, each with the decoder step at which it looks at a token's source."""

    numbers: tuple[int, ...]  # counted through the layers
    delays: tuple[int, ...]  # 0 for the step that writes the token, and 1 for the next one, which reads it

    def select(self, places: Sequence[int]) -> Heads:
        """Return the heads at these places, of which there must be some."""
        return Heads(*zip(*((self.numbers[at], self.delays[at]) for at in places), strict=True))

    def each(self, attention: Floats, tokens: int) -> Floats:
        """Turn [steps, heads, source] into [tokens, heads, source]. A step that never ran counts as zeros."""
        padded = np.zeros((tokens + 1, *attention.shape[1:]), np.float32)
        padded[: len(attention)] = attention
        chosen: Floats = padded[np.arange(tokens)[:, None] + self.delays, np.arange(len(self.delays))]
        return chosen


class Recorder:
    """Keeps a request's attention while it is decoded, and in the end that of its outputs alone.

    A step's attention depends only on the tokens fed so far, so it is filed under those. That serves every
    search, however it forks, drops or drafts its sequences.
    """

    def __init__(self, heads: Heads, source_length: int) -> None:
        self.heads, self._source_length = heads, source_length
        self._steps: dict[bytes, Floats] = {}
        # For each output's tokens, the heads' sum as [tokens, source]. No step has read the last token.
        self.outputs: dict[tuple[int, ...], Floats] = {}

    def record(self, sequences: list[bytes], attention: Floats, heads: tuple[int, ...]) -> None:
        """File one step's attention, [sequences, `heads`, any], which may have other requests' heads too."""
        own = attention[:, :, : self._source_length].take(list(map(heads.index, self.heads.numbers)), 1)
        self._steps.update(zip(sequences, own, strict=True))

    def finish(self, outputs: Iterable[list[int]]) -> None:
        for tokens in outputs:
            whole = np.array(tokens, np.int64).tobytes()
            steps = np.array([self._steps[whole[:end]] for end in range(0, len(whole), np.int64().nbytes)])
            self.outputs[tuple(tokens)] = self.heads.each(steps, len(tokens)).sum(1)
        self._steps.clear()


def given_attention(
    engine: Engine, heads: Heads, source: Sequence[int], start: int, target: Sequence[int]
) -> Floats:
    """Teacher-force a target, and return each head's weights as [target tokens, heads, source tokens]."""
    tokens = np.array([[start, *target][: engine.limits.target_length]], np.int64)
    batch, need = engine.open(1), Need(1, heads=tuple(set(heads.numbers)))
    batch.add([source])
    steps = []
    for first in range(0, tokens.size, _TOKENS_AT_ONCE):
        attention = batch.step(tokens[:, first : first + _TOKENS_AT_ONCE], need).attention
        assert attention is not None
        steps.append(attention.take(list(map(need.heads.index, heads.numbers)), 1))
    batch.keep(np.zeros(0, np.int64))
    return heads.each(np.concatenate(steps), len(target))

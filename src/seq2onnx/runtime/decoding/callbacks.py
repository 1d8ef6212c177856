"""The caller's own functions, which see whole rows of scores as NumPy arrays, for one input at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seq2onnx.errors import OptionError
from seq2onnx.runtime.decoding.processors import EVERY_LENGTH
from seq2onnx.runtime.decoding.step import Step
from seq2onnx.runtime.protocol import Floats, Ids


@dataclass(frozen=True)
class Callbacks:
    """Token ids begin with the start token. Under beam search, scores are log-probabilities."""

    # (ids [beams, length], scores [beams, vocabulary]) -> scores
    logits_processor: Sequence[Callable[[Ids, Floats], Any]] = ()
    # (the input's index, ids [length]) -> the tokens that may follow
    prefix_allowed_tokens_fn: Callable[[int, Ids], Any] | None = None
    # (ids [1, length], None) -> whether they are a whole output
    stopping_criteria: Sequence[Callable[[Ids, None], Any]] = ()
    # (the input's index, ids, the model's logits, the processed scores)
    on_scores: Callable[[int, Ids, Floats, Floats], None] | None = None
    # Several threads may decode, and the caller's code need not expect that.
    lock: threading.Lock = field(default_factory=threading.Lock, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("logits_processor", "stopping_criteria"):
            given = getattr(self, name)
            listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
            if not all(map(callable, listed)):
                raise OptionError(f"{name} must be a function or a list of functions.")
            object.__setattr__(self, name, tuple(listed))
        if not (self.prefix_allowed_tokens_fn is None or callable(self.prefix_allowed_tokens_fn)):
            raise OptionError("prefix_allowed_tokens_fn must be a function of an input's index and its ids.")

    @property
    def sees_scores(self) -> bool:
        return bool(self.logits_processor or self.prefix_allowed_tokens_fn or self.on_scores)

    def stops(self, tokens: list[int]) -> bool:
        with self.lock:
            return any(np.all(each(np.array([tokens], np.int64), None)) for each in self.stopping_criteria)


class CallBack:
    """The logits processor that runs one request's callbacks, after the built-in ones."""

    lengths = EVERY_LENGTH

    def __init__(self, callbacks: Callbacks, index: int) -> None:
        self._callbacks, self._index = callbacks, index

    def __call__(self, step: Step, row: int, tokens: list[int]) -> None:
        step.rewrites.setdefault(self._rewrite, {})[row] = tokens
        if self._callbacks.on_scores:
            step.preserve(row)

    def _rewrite(self, step: Step, tokens: dict[int, list[int]]) -> None:
        callbacks, rows, ids = self._callbacks, list(tokens), np.array(list(tokens.values()), np.int64)
        shifts = np.array([[step.shift(row)] for row in rows], np.float32)
        scores = step.logits[rows] - shifts
        with callbacks.lock:
            if allowed_after := callbacks.prefix_allowed_tokens_fn:
                for row, row_ids, row_scores in zip(rows, ids, scores, strict=True):
                    allowed = allowed_after(self._index, row_ids)
                    if row not in step.forced:  # which comes later in Transformers, and so wins
                        _keep_only(allowed, row_scores)
            for processor in callbacks.logits_processor:
                scores = _checked(processor(ids, scores), scores.shape)
            if callbacks.on_scores:
                callbacks.on_scores(self._index, ids, np.stack([step.unedited[row] for row in rows]), scores)
        step.logits[rows] = scores + shifts


def _keep_only(allowed: Any, scores: Floats) -> None:
    ids = np.array(list(allowed) if isinstance(allowed, set | frozenset) else allowed)
    if not ids.size:
        raise OptionError(
            "prefix_allowed_tokens_fn allowed no token. To end the output, allow the end token."
        )
    if ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= len(scores):
        raise OptionError(f"prefix_allowed_tokens_fn must return a list of token ids below {len(scores)}.")
    kept = scores[ids]
    scores[:] = -np.inf
    scores[ids] = kept


def _checked(returned: Any, shape: tuple[int, ...]) -> Floats:
    if getattr(returned, "shape", None) != shape:
        raise OptionError(f"A logits processor must return the scores, as an array of shape {shape}.")
    scores = np.asarray(returned, np.float32)
    if np.isnan(scores).any():
        raise OptionError("A logits processor returned NaN. To ban a token, give it the score -inf.")
    return np.minimum(scores, np.float32(1e30))  # an infinite score would turn into NaN

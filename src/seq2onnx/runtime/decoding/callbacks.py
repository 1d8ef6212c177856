"""Runs the caller's logits processors and stopping criteria on NumPy arrays, for one input at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seq2onnx.errors import OptionError
from seq2onnx.runtime.decoding.sequences import Histories
from seq2onnx.runtime.protocol import Floats, Ids


@dataclass(frozen=True)
class Callbacks:
    """The logits processors, stopping criteria and other hooks that a caller passes to `generate`.

    Token ids begin with the start token. Under beam search, scores are log-probabilities.
    """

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
        """Tell whether any stopping criterion ends the output here."""
        with self.lock:
            return any(np.all(each(np.array([tokens], np.int64), None)) for each in self.stopping_criteria)

    def process(
        self,
        index: int,
        prompt_length: int,
        is_forced: Callable[[int], bool],
        histories: Histories,
        scores: Floats,
        logits: Floats,
    ) -> Floats:
        """Run the caller's logits processors on one input's beams, and return the new scores."""
        ids = histories.tokens()
        if ids.shape[1] < prompt_length:
            return scores
        with self.lock:
            if allowed_after := self.prefix_allowed_tokens_fn:
                for row_ids, row_scores in zip(ids, scores, strict=True):
                    allowed = allowed_after(index, row_ids)
                    if not is_forced(len(row_ids)):  # which comes later in Transformers, and so wins
                        _keep_only(allowed, row_scores)
            for processor in self.logits_processor:
                scores = _checked(processor(ids, scores), scores.shape)
            if self.on_scores:
                self.on_scores(index, ids, logits, scores)
        return scores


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

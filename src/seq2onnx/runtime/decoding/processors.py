"""Logits processors: what a request forces, bans or penalizes next.

They depend on tokens alone, so they run before the step and record their edits in it.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from seq2onnx.runtime.decoding.step import FEW_TOKENS, Step

EVERY_LENGTH = range(sys.maxsize)
_LARGEST_EXPONENT = 80  # within float32


class LogitsProcessor(Protocol):
    @property
    def lengths(self) -> range:
        """The lengths of the output at which it applies."""

    def __call__(self, step: Step, row: int, tokens: list[int]) -> None:
        """Record the edits for the row of logits that follows `tokens`."""


class LogitsProcessorList:
    def __init__(self, processors: list[LogitsProcessor], prompt_length: int) -> None:
        self._processors, self._prompt_length = processors, prompt_length
        opening = [each.lengths.stop for each in processors if each.lengths.start <= prompt_length + 1]
        ending = [each.lengths.start for each in processors if each.lengths.start > prompt_length + 1]
        # Lengths at which none applies, so that a search can skip the call.
        self.idle = range(max(opening, default=0), min(ending, default=sys.maxsize))

    def __call__(self, step: Step, row: int, tokens: list[int]) -> None:
        length = len(tokens)
        if length < self._prompt_length:
            return
        for processor in self._processors:
            if length in processor.lengths:
                processor(step, row, tokens)


@dataclass(frozen=True)
class ForceTokens:
    """One of these tokens comes next, whatever else bans it."""

    allowed: Sequence[int]
    lengths: range

    def __call__(self, step: Step, row: int, tokens: list[int]) -> None:
        step.forced[row] = self.allowed


class SuppressTokens:
    def __init__(self, banned: Collection[int], lengths: range = EVERY_LENGTH) -> None:
        self._banned, self.lengths = banned, lengths
        self._many = np.array(sorted(banned)) if len(banned) > FEW_TOKENS else None

    def __call__(self, step: Step, row: int, tokens: list[int]) -> None:
        if self._many is None:
            step.ban(row, self._banned)
        else:
            step.suppressed.append((row, self._many))


@dataclass(frozen=True)
class RepetitionPenalty:
    penalty: float
    lengths: ClassVar[range] = EVERY_LENGTH

    def __call__(self, step: Step, row: int, tokens: list[int]) -> None:
        step.penalized.append((row, tokens, self.penalty))


@dataclass(frozen=True)
class EncoderRepetitionPenalty:
    penalty: float
    source: Sequence[int]
    lengths: ClassVar[range] = EVERY_LENGTH

    def __call__(self, step: Step, row: int, tokens: list[int]) -> None:
        step.penalized.append((row, self.source, 1 / self.penalty))


@dataclass(frozen=True)
class ExponentialDecay:
    """Favours the end tokens more with every step past `start`."""

    end_tokens: Sequence[int]
    start: int
    factor: float

    @property
    def lengths(self) -> range:
        return range(self.start + 1, sys.maxsize)

    def __call__(self, step: Step, row: int, tokens: list[int]) -> None:
        exponent = (len(tokens) - self.start) * math.log(self.factor) if self.factor else -math.inf
        step.boosted.append((row, self.end_tokens, math.expm1(min(exponent, _LARGEST_EXPONENT))))


class SequenceBias:
    lengths = EVERY_LENGTH

    def __init__(self, biases: Sequence[tuple[Sequence[int], float]]) -> None:
        self._standing = {ids[0]: bias for ids, bias in biases if len(ids) == 1}
        self._by_next_to_last: dict[int, list[tuple[list[int], float]]] = {}
        for ids, bias in biases:
            if len(ids) > 1:
                self._by_next_to_last.setdefault(ids[-2], []).append((list(ids), bias))

    def __call__(self, step: Step, row: int, tokens: list[int]) -> None:
        if self._standing:
            step.biased.append((row, self._standing))
        for ids, bias in self._by_next_to_last.get(tokens[-1], ()):
            if _leads_up_to(tokens, ids):
                step.biased.append((row, {ids[-1]: bias}))


def _leads_up_to(tokens: list[int], sequence: list[int]) -> bool:
    # As in Transformers, the start token cannot be a sequence's beginning.
    return len(sequence) <= len(tokens) and tokens[1 - len(sequence) :] == sequence[:-1]


class BadWords:
    """Bans the last token of sequences of two or more."""

    lengths = EVERY_LENGTH

    def __init__(self, words: Sequence[Sequence[int]]) -> None:
        self._by_next_to_last: dict[int, list[list[int]]] = {}
        for word in words:
            self._by_next_to_last.setdefault(word[-2], []).append(list(word))

    def __call__(self, step: Step, row: int, tokens: list[int]) -> None:
        for word in self._by_next_to_last.get(tokens[-1], ()):
            if _leads_up_to(tokens, word):
                step.ban(row, word[-1:])


class NoRepeatNGram:
    """One index serves all of a request's rows, so that no output is scanned again.

    It lists the positions at which any row had each context, and a row checks those against its own tokens.
    So forking a beam or rejecting a speculated token copies nothing.
    """

    lengths = EVERY_LENGTH

    def __init__(self, size: int, prompt: list[int]) -> None:
        self._context = size - 1
        self._positions: dict[tuple[int, ...], set[int]] = {}
        for end in range(size - 1, len(prompt)):
            self._positions.setdefault(tuple(prompt[end - size + 1 : end]), set()).add(end)

    def __call__(self, step: Step, row: int, tokens: list[int]) -> None:
        end, size = len(tokens), self._context
        if end < size:
            return
        context = tokens[end - size :]
        positions = self._positions.setdefault(tuple(context), set())
        positions.add(end)
        if len(positions) > 1:
            step.ban(row, [tokens[at] for at in positions if at < end and tokens[at - size : at] == context])


class EncoderNoRepeatNGram:
    lengths = EVERY_LENGTH

    def __init__(self, size: int, source: Sequence[int], vocabulary: int) -> None:
        self._context = size - 1
        self._following: dict[tuple[int, ...], set[int]] = {}
        for at in range(size - 1, len(source)):
            if source[at] < vocabulary:  # the source's vocabulary may be a larger one
                self._following.setdefault(tuple(source[at - size + 1 : at]), set()).add(source[at])

    def __call__(self, step: Step, row: int, tokens: list[int]) -> None:
        start = len(tokens) - self._context
        if start >= 0 and (banned := self._following.get(tuple(tokens[start:]))):
            step.ban(row, banned)

"""The built-in logits processors. Each describes its edit for many rows at once."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from seq2onnx.runtime.decoding.plan import Edit
from seq2onnx.runtime.decoding.sequences import NO_TOKEN, Histories
from seq2onnx.runtime.protocol import Floats, Ids

BANNED, CERTAIN = -math.inf, 0.0
_LARGEST_EXPONENT = 80  # within float32
_LARGEST_GAIN = np.float32(1e30)


def from_length(length: int) -> range:
    """Return the range of all output lengths from this one upward."""
    return range(length, sys.maxsize)


class FeedPrompt:
    """Forces the prompt's tokens, one at each step."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self.lengths, self._prompt = range(1, len(prompt)), np.array(prompt, np.int64)

    def __call__(self, histories: Histories) -> Edit:
        return Edit(histories.rows, self._prompt[histories.lengths], CERTAIN, histories.rows)


class ForceTokens:
    """Makes one of these tokens come next, whatever else bans it."""

    def __init__(self, lengths: range, tokens: Collection[int]) -> None:
        self.lengths, self._tokens = lengths, _array(tokens)

    def __call__(self, histories: Histories) -> Edit:
        return Edit(histories.rows[:, None], self._tokens, CERTAIN, histories.rows)


class SuppressTokens:
    """Bans a fixed set of tokens."""

    def __init__(self, lengths: range, tokens: Collection[int]) -> None:
        self.lengths, self._tokens = lengths, _array(tokens)

    def __call__(self, histories: Histories) -> Edit:
        return Edit(histories.rows[:, None], self._tokens, BANNED)


@dataclass(frozen=True)
class RepetitionPenalty:
    """Penalizes the tokens that are already in the output, or with `source` those of the input."""

    lengths: range
    penalty: float
    source: Sequence[int] | None = None

    def __call__(self, histories: Histories) -> Edit:
        if self.source is not None:
            return Edit(histories.rows[:, None], _array(self.source), self._penalized)
        tokens = histories.tokens()
        return Edit(histories.rows.repeat(histories.lengths), tokens[tokens != NO_TOKEN], self._penalized)

    def _penalized(self, scores: Floats) -> Floats:
        return np.where(scores < 0, scores * self.penalty, scores / self.penalty)


class ExponentialDecay:
    """Favours the end tokens more with every step past `start`."""

    def __init__(self, start: int, factor: float, end_tokens: Collection[int]) -> None:
        self.lengths, self._end_tokens = from_length(start + 1), _array(end_tokens)
        self._start, self._rate = start, math.log(factor) if factor else -math.inf

    def __call__(self, histories: Histories) -> Edit:
        exponents = (histories.lengths[:, None] - self._start) * self._rate
        shares = np.expm1(np.minimum(exponents, _LARGEST_EXPONENT)).astype(np.float32)

        def boosted(scores: Floats) -> Floats:
            with np.errstate(over="ignore"):
                gains = np.abs(np.nan_to_num(scores, neginf=0)) * shares
            return np.asarray(scores + np.minimum(gains, _LARGEST_GAIN))

        return Edit(histories.rows[:, None], self._end_tokens, boosted)


class SequenceBias:
    """Adds a bias to the token that would complete a sequence. A bad word is one with a bias of -inf."""

    def __init__(self, lengths: range, biases: Sequence[tuple[Sequence[int], float]]) -> None:
        self.lengths = lengths
        self._standing = {ids[0]: bias for ids, bias in biases if len(ids) == 1}
        self._by_next_to_last: dict[int, list[tuple[list[int], float]]] = {}
        for ids, bias in biases:
            if len(ids) > 1:
                self._by_next_to_last.setdefault(ids[-2], []).append((list(ids), bias))

    def __call__(self, histories: Histories) -> Edit:
        by_row = list(map(self._biases_after, histories.lists()))
        amounts = np.array([bias for biases in by_row for bias in biases.values()], np.float32)
        edit = Edit.of_lists(histories.rows, list(map(list, by_row)))
        return edit._replace(change=lambda scores: scores + amounts)

    def _biases_after(self, tokens: list[int]) -> dict[int, float]:
        biases = dict(self._standing)
        for ids, bias in self._by_next_to_last.get(tokens[-1], ()):
            # As in Transformers, the start token cannot be a sequence's beginning.
            if len(ids) <= len(tokens) and tokens[1 - len(ids) :] == ids[:-1]:
                biases[ids[-1]] = biases.get(ids[-1], 0) + bias
        return biases


class NoRepeatNGram:
    """Bans each token that would repeat a run of `size` tokens of the output."""

    def __init__(self, first_length: int, size: int) -> None:
        self.lengths, self._context = from_length(max(first_length, size)), size - 1

    def __call__(self, histories: Histories) -> Edit:
        tokens, context = histories.tokens(), histories.last(self._context)
        following = tokens[:, self._context :]
        repeats = following != NO_TOKEN
        for offset in range(self._context):
            repeats &= tokens[:, offset : offset + following.shape[1]] == context[:, offset, None]
        return Edit(histories.rows[repeats.nonzero()[0]], following[repeats], BANNED)


class EncoderNoRepeatNGram:
    """Bans each token that would copy a run of `size` tokens from the input."""

    def __init__(self, first_length: int, size: int, source: Sequence[int], vocabulary: int) -> None:
        self.lengths, self._context = from_length(max(first_length, size - 1)), size - 1
        self._following: dict[tuple[int, ...], list[int]] = {}
        for at in range(size - 1, len(source)):
            if source[at] < vocabulary:  # the source's vocabulary may be a larger one
                self._following.setdefault(tuple(source[at - size + 1 : at]), []).append(source[at])

    def __call__(self, histories: Histories) -> Edit:
        contexts = histories.last(self._context).tolist()
        banned = [self._following.get(tuple(context), ()) for context in contexts]
        return Edit.of_lists(histories.rows, banned)._replace(change=BANNED)


def _array(tokens: Collection[int]) -> Ids:
    return np.array(list(tokens), np.int64)

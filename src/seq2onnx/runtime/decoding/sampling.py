"""Draws tokens, after the temperature and filters such as top-k and top-p."""

from __future__ import annotations

import math
import os
import zlib

import numpy as np
from numpy.typing import NDArray

from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.scores import logsumexp
from seq2onnx.runtime.protocol import Floats, Ids

Doubles = NDArray[np.float64]
Mask = NDArray[np.bool_]


def random_stream(request: Request) -> np.random.Generator:
    """Make a request's random numbers from its seed and its source, so that inputs' draws are unrelated."""
    seed = request.settings.options.seed
    if seed is None:
        seed = request.seed = request.seed or int.from_bytes(os.urandom(8), "little")
    return np.random.default_rng([seed, zlib.crc32(np.array(request.source, "<i8").tobytes())])


def drawable(logits: Floats, options: GenerationOptions, at_least: int = 1) -> tuple[Ids, Doubles]:
    """Return the tokens that may be drawn, in order of id, and their logits over the temperature."""
    floor = np.finfo(np.float32).min
    count = max(options.top_k, at_least)
    if options.top_k and count < len(logits):
        floor = max(floor, np.partition(logits, -count)[-count])
    ids = np.flatnonzero(logits >= floor)
    scores = logits[ids].astype(np.float64) / options.temperature
    if len(ids) > at_least and (options.top_p < 1 or options.min_p > 0):
        kept = scores >= _lowest_kept(scores, options, at_least)
        ids, scores = ids[kept], scores[kept]
    for is_on, keep in (
        (options.typical_p < 1, _typical),
        (0 < options.epsilon_cutoff < 1, _epsilon),
        (0 < options.eta_cutoff < 1, _eta),
    ):
        if is_on and len(ids) > at_least:
            kept = keep(scores - logsumexp(scores), options, at_least)
            ids, scores = ids[kept], scores[kept]
    return ids, scores


def _entropy(logprobs: Doubles) -> float:
    return float(-(np.exp(logprobs) * logprobs).sum())


def _typical(logprobs: Doubles, options: GenerationOptions, at_least: int) -> Mask:
    distances = np.abs(logprobs + _entropy(logprobs))
    order = np.argsort(distances)
    last = int(np.searchsorted(np.exp(logprobs[order]).cumsum(), options.typical_p))
    return np.less_equal(distances, float(distances[order[min(max(last, at_least - 1), len(order) - 1)]]))


def _epsilon(logprobs: Doubles, options: GenerationOptions, at_least: int) -> Mask:
    return _at_least(options.epsilon_cutoff, logprobs, at_least)


def _eta(logprobs: Doubles, options: GenerationOptions, at_least: int) -> Mask:
    cutoff = options.eta_cutoff
    return _at_least(min(cutoff, math.sqrt(cutoff) * math.exp(-_entropy(logprobs))), logprobs, at_least)


def _at_least(probability: float, logprobs: Doubles, count: int) -> Mask:
    """Mark the tokens of at least this probability, and the `count` likeliest in any case."""
    return np.greater_equal(logprobs, min(math.log(probability), np.partition(logprobs, -count)[-count]))


def _lowest_kept(scores: Doubles, options: GenerationOptions, at_least: int) -> float:
    rising = np.sort(scores)
    weights = np.exp(rising - rising[-1])
    totals = weights.cumsum()
    dropped = max(
        int(np.searchsorted(totals, (1 - options.top_p) * totals[-1], side="right")),
        int(np.searchsorted(weights, options.min_p)),
    )
    return float(rising[min(dropped, len(rising) - at_least)])


def draw(logits: Floats, options: GenerationOptions, random: np.random.Generator) -> int:
    """Draw one token from a row of logits."""
    ids, scores = drawable(logits, options)
    if not len(ids):
        return int(logits.argmax())  # every token is banned: do as greedy does
    totals = np.exp(scores - scores.max()).cumsum()
    return int(ids[np.searchsorted(totals[:-1], random.random() * totals[-1], side="right")])

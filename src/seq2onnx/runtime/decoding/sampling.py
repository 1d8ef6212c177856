"""Temperature, top-k, top-p and min-p, and drawing from what they leave."""

from __future__ import annotations

import zlib

import numpy as np
from numpy.typing import NDArray

from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.protocol import Floats, Ids

Doubles = NDArray[np.float64]


def random_stream(request: Request) -> np.random.Generator:
    """Depends on the seed and the source alone. The source keeps different inputs' draws unrelated."""
    seed = request.settings.options.seed
    if seed is None:
        return np.random.default_rng()
    return np.random.default_rng([seed, zlib.crc32(np.array(request.source, "<i8").tobytes())])


def shortlist(logits: Floats, options: GenerationOptions, at_least: int = 1) -> tuple[Ids, Doubles]:
    """The tokens that may be drawn, in order of id, and their logits over the temperature."""
    floor = np.finfo(np.float32).min
    count = max(options.top_k, at_least)
    if options.top_k and count < len(logits):
        floor = max(floor, np.partition(logits, -count)[-count])
    ids = np.flatnonzero(logits >= floor)
    scores = logits[ids].astype(np.float64) / options.temperature
    if len(ids) > at_least and (options.top_p < 1 or options.min_p > 0):
        kept = scores >= _lowest_kept(scores, options, at_least)
        return ids[kept], scores[kept]
    return ids, scores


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
    ids, scores = shortlist(logits, options)
    if not len(ids):
        return int(logits.argmax())  # every token is banned: do as greedy does
    totals = np.exp(scores - scores.max()).cumsum()
    return int(ids[np.searchsorted(totals[:-1], random.random() * totals[-1], side="right")])

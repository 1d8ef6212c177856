"""Records each token's log-probability and its likeliest rivals, for the `logprobs` option."""

from __future__ import annotations

from dataclasses import dataclass

from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.decoding.request import Output
from seq2onnx.runtime.decoding.scores import Scores


@dataclass(frozen=True, slots=True)
class Trail:
    """A node in a linked list of an output's token log-probabilities. Beams share their common prefix."""

    earlier: Trail | None
    logprob: float
    likeliest: list[tuple[int, float]]


def extended(
    trail: Trail | None, scores: Scores, row: int, token: int, options: GenerationOptions
) -> Trail | None:
    """Append a token's log-probability to an output's linked list of them, if `logprobs` is set."""
    if options.logprobs is None:
        return None
    return Trail(trail, scores.log_probability(row, token), scores.likeliest(row, options.logprobs))


def with_logprobs(output: Output, trail: Trail | None) -> Output:
    """Return a finished output with the log-probabilities that were recorded for its tokens."""
    entries = []
    while trail is not None:
        entries.append(trail)
        trail = trail.earlier
    if not entries:
        return output
    entries.reverse()
    return output._replace(
        token_logprobs=[entry.logprob for entry in entries],
        top_logprobs=[entry.likeliest for entry in entries],
    )

"""Each token's log-probability and its likeliest rivals, for the `logprobs` option."""

from __future__ import annotations

from dataclasses import dataclass

from seq2onnx.runtime.decoding.request import Output
from seq2onnx.runtime.decoding.step import Step


@dataclass(frozen=True, slots=True)
class Trail:
    """An output's last token, linked to those before it, so that beams share what they have in common."""

    earlier: Trail | None
    logprob: float
    likeliest: list[tuple[int, float]]


def ask_for_logprobs(step: Step, row: int, count: int, prompt_token: list[int]) -> None:
    """`prompt_token` holds the next token, while that is still the prompt's."""
    step.needs_logsumexp, step.top_k = True, max(step.top_k, count)
    step.preserve(row)
    step.watched.append((row, prompt_token))


def extended(trail: Trail | None, step: Step, row: int, token: int, count: int) -> Trail:
    return Trail(trail, step.log_probability(row, token), step.likeliest(row, count))


def with_logprobs(output: Output, trail: Trail | None) -> Output:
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

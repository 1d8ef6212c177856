"""Judging a search's output by feeding its tokens to an engine again, and reading all the logits."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from seq2onnx.convert.reference import log_softmax
from seq2onnx.convert.tensor import Floats
from seq2onnx.runtime.decoding.request import DecodingSettings
from seq2onnx.runtime.decoding.step import Step
from seq2onnx.runtime.protocol import Scores


@dataclass(frozen=True)
class Generated:
    source: list[int]
    tokens: list[int]  # from the start token to the end token
    score: float | None
    settings: DecodingSettings


def replay_error(generated: Generated, logits: Floats) -> float:
    """The worse of the score's error, and of how far the tokens are below those that the search may choose.

    Both are in log-probability per token. The score's error is absolute above -1, and relative below.
    """
    options, given = generated.settings.options, len(generated.settings.prompt)
    chosen = generated.tokens[given:]
    taken = np.arange(len(chosen)), chosen
    allowed = process_logits(generated, logits)[given - 1 :]
    if options.num_beams == 1:
        expected, divisor, choices = float(log_softmax(logits[given - 1 :])[taken].sum()), 1.0, 1
    else:
        expected, divisor = float(allowed[taken].sum()), len(chosen) ** options.length_penalty
        choices = options.num_beams * max(2, 1 + len(options.eos_token_id))
    choices = min(options.top_k if options.do_sample else choices, allowed.shape[1])
    with np.errstate(invalid="ignore"):  # a NaN fails the check
        regret = float(np.maximum(np.partition(allowed, -choices)[:, -choices] - allowed[taken], 0).sum())
    error = 0.0 if generated.score is None else abs(expected - generated.score * divisor)
    # Unlike max, np.max keeps a NaN.
    return float(np.max([error / max(len(chosen), -expected), regret / len(chosen)]))


def process_logits(generated: Generated, logits: Floats) -> Floats:
    """What the search chooses by: the logits, or for beams the log-probabilities, once processed."""
    options = generated.settings.options
    processors, step = generated.settings.logits_processors(generated.source), Step()
    for row in range(len(logits)):
        processors(step, row, generated.tokens[: row + 1])
    step.process(Scores(logits.copy() if options.num_beams == 1 else log_softmax(logits), None))
    return log_softmax(step.logits) if options.renormalize_logits else step.logits

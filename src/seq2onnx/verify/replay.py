"""Judging a search's output by feeding its tokens to an engine again, and reading all the logits."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from seq2onnx.convert.reference import log_softmax
from seq2onnx.convert.tensor import Floats
from seq2onnx.runtime.decoding.plan import Plan, Rules
from seq2onnx.runtime.decoding.sequences import Histories
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.protocol import ALL_LOGITS, Logits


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
    settings, options = generated.settings, generated.settings.options
    rules = Rules(ALL_LOGITS, settings.rules(generated.source).processors)
    plan = Plan([(rules, Histories.of_prefixes(generated.tokens[: len(logits)], 1))], *logits.shape)
    scores = plan.process(Logits(logits if options.num_beams == 1 else log_softmax(logits))).values
    return log_softmax(scores) if options.renormalize_logits else scores

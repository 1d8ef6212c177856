"""Checks generated tokens by feeding them to the model again and recomputing their scores from the logits."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from seq2onnx.convert.reference import log_softmax
from seq2onnx.convert.tensor import Floats
from seq2onnx.runtime.decoding.plan import Plan, Rules
from seq2onnx.runtime.decoding.sequences import Histories
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.protocol import ALL_LOGITS, Engine, Logits
from seq2onnx.verify.limits import SEARCH_TOLERANCES, SINGLE_FILE_TOLERANCES
from seq2onnx.verify.measures import judge_error
from seq2onnx.verify.report import Finding
from seq2onnx.verify.steps import run_cached


@dataclass(frozen=True)
class Generated:
    """A token sequence from greedy, beam or sampled decoding, with its score, source and settings."""

    source: list[int]
    tokens: list[int]  # from the start token to the end token
    score: float | None
    settings: DecodingSettings


def judge_outputs(check: str, outputs: list[Generated], engine: Engine, precision: str) -> Finding:
    """Check the outputs of an in-graph decoding loop by rescoring them on an engine of the same precision."""
    rounds_to_fp16 = precision == "fp16" and engine.name != "native"  # which the single file never does
    limit = (SEARCH_TOLERANCES if rounds_to_fp16 else SINGLE_FILE_TOLERANCES)[precision]
    errors = [
        replay_error(each, run_cached(engine, [each.source], [each.tokens[:-1]])[0]) for each in outputs
    ]
    return judge_error(check, errors, limit)


def replay_error(generated: Generated, logits: Floats) -> float:
    """Measure how far a generated output disagrees with recomputed logits, in log-probability per token.

    That is the worse of the score's error, and of how far the tokens are below those that the search may
    choose. The score's error is absolute above -1, and relative below.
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
        worst_choice = np.partition(allowed, -choices)[:, -choices]
        regret = float(np.maximum(worst_choice - allowed[taken], 0).sum())
    error = 0.0 if generated.score is None else abs(expected - generated.score * divisor)
    # Unlike max, np.max keeps a NaN.
    return float(np.max([error / max(len(chosen), -expected), regret / len(chosen)]))


def process_logits(generated: Generated, logits: Floats) -> Floats:
    """Apply an output's logits processors to replayed logits, giving the scores that its search chose by."""
    settings, options = generated.settings, generated.settings.options
    rules = Rules(ALL_LOGITS, settings.rules(generated.source).processors)
    plan = Plan([(rules, Histories.of_prefixes(generated.tokens[: len(logits)], 1))], *logits.shape)
    scores = plan.process(Logits(logits if options.num_beams == 1 else log_softmax(logits))).values
    return log_softmax(scores) if options.renormalize_logits else scores

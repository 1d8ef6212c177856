"""Checks on model.onnx, which shows no logits: its outputs are replayed through the step graphs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from seq2onnx.convert.reference import log_softmax
from seq2onnx.convert.tensor import Floats
from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.decoding.request import DecodingSettings
from seq2onnx.runtime.decoding.step import Step
from seq2onnx.runtime.ort.arrays import padded
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.protocol import Engine, Limits, Scores
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.verify.cases import Cases
from seq2onnx.verify.measures import Matches, Reference
from seq2onnx.verify.report import CheckResult
from seq2onnx.verify.steps import batches, run_stepwise

# The most that `replay_error` may be against the step graphs of the same precision. Integer matmuls round
# their inputs, which magnifies the last-digit differences between two graphs.
LOOP_TOLERANCES = {"fp32": 1e-3, "fp16": 1e-3, "int8": 0.15, "int4": 0.15}

_BEAMS, _BEAM_STEPS, _SHORT = 3, 12, 6


@dataclass(frozen=True)
class Generated:
    source: list[int]
    tokens: list[int]  # from the start token to the end token
    score: float
    settings: DecodingSettings


class LoopRunner:
    def __init__(
        self,
        path: Path,
        session: SessionSettings,
        tokenizer: Tokenizer,
        defaults: GenerationOptions,
        limits: Limits,
    ) -> None:
        self._session, self._limits = session.open(path), limits
        self._options = tokenizer.apply_target_language(defaults)

    def generate(self, sources: Sequence[list[int]], beams: int, new_tokens: int) -> list[Generated]:
        """The sources as one padded batch."""
        ids, mask = padded(sources)
        nothing = np.zeros((0, 0), np.int64)
        feed = {
            "input_ids": ids,
            "attention_mask": mask,
            "max_new_tokens": np.array([new_tokens], np.int64),
            "num_beams": np.array([beams], np.int64),
            "decoder_input_ids": nothing,
            "decoder_attention_mask": nothing,
        }
        sequences, scores = self._session.run(["sequences", "scores"], feed)
        settings = DecodingSettings(
            replace(self._options, num_beams=beams, max_new_tokens=new_tokens), self._limits
        )
        return [
            Generated(source, _unpadded(tokens, settings), score, settings)
            for source, tokens, score in zip(sources, sequences.tolist(), scores.tolist(), strict=True)
        ]


def replay_error(generated: Generated, engine: Engine) -> float:
    """The worse of the score's error, and of how much better greedy search could have chosen.

    Both are in log-probability per token: absolute above -1, and relative below.
    """
    options, chosen = generated.settings.options, generated.tokens[1:]
    log_probs = log_softmax(run_stepwise(engine, generated.source, generated.tokens[:-1]))
    allowed = process_logits(generated, log_probs)
    taken = np.arange(len(chosen)), chosen
    if options.num_beams == 1:
        expected, found = float(log_probs[taken].sum()), generated.score
        regret = float((allowed.max(-1) - allowed[taken]).sum())
    else:
        expected, found = float(allowed[taken].sum()), generated.score * len(chosen) ** options.length_penalty
        regret = 0.0 if np.isfinite(expected) else np.inf
    scale = max(len(chosen), -float(log_probs[taken].sum()) if options.num_beams == 1 else -found)
    return float(np.max([abs(expected - found), regret])) / scale  # unlike max, this keeps a NaN


def process_logits(generated: Generated, log_probs: Floats) -> Floats:
    """By our runtime's logits processors, which share no code with the graph's."""
    processors, step = generated.settings.logits_processors(generated.source), Step()
    for row in range(len(log_probs)):
        processors(step, row, generated.tokens[: row + 1])
    step.process(Scores(log_probs.copy(), None))
    return log_softmax(step.logits) if generated.settings.options.renormalize_logits else step.logits


def _unpadded(tokens: list[int], settings: DecodingSettings) -> list[int]:
    ends = (length for length, token in enumerate(tokens[1:], 2) if token in settings.end_tokens)
    return tokens[: next(ends, len(tokens))]


def judge_outputs(
    name: str, check: str, outputs: list[Generated], engine: Engine, precision: str
) -> CheckResult:
    """`engine` has the same precision."""
    limit = LOOP_TOLERANCES[precision]
    error = float(np.max([replay_error(output, engine) for output in outputs]))
    summary = f"largest error per token {error:.2g} (limit {limit:g})"
    return CheckResult(name, check, error <= limit, summary, {"largest_error": error, "error_limit": limit})


def check_loop(
    name: str, runner: LoopRunner, engine: Engine, cases: Cases, reference: Reference | None, matches: Matches
) -> list[CheckResult]:
    judge = partial(judge_outputs, name, engine=engine, precision=matches.precision)
    alone = [runner.generate([source], 1, cases.max_length)[0] for source in cases.texts]
    greedy = judge("greedy against step graphs", alone)
    if reference:
        for output in alone:
            log_probs = log_softmax(reference.logits(output.source, output.tokens[:-1]))
            matches.add(output.tokens[1:], process_logits(output, log_probs))
        greedy = matches.added_to(greedy)
    sources = [source for source, _ in cases.lengths]
    longest = max(len(decoder_ids) for _, decoder_ids in cases.lengths)
    padded = [*runner.generate(sources, 1, _SHORT), *runner.generate(sources[-1:], 1, longest)]
    beams = [
        output for texts in batches(cases.texts) for output in runner.generate(texts, _BEAMS, _BEAM_STEPS)
    ]
    return [greedy, judge("lengths against step graphs", padded), judge("beams against step graphs", beams)]

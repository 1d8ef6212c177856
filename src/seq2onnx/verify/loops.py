"""Checks on model.onnx, which shows no logits: its outputs are replayed through models that do."""

from __future__ import annotations

from functools import partial

import numpy as np

from seq2onnx.convert.reference import log_softmax
from seq2onnx.runtime.protocol import Engine
from seq2onnx.verify.cases import Cases
from seq2onnx.verify.measures import Matches
from seq2onnx.verify.references import Reference
from seq2onnx.verify.report import Finding
from seq2onnx.verify.self_check import run_stepwise
from seq2onnx.verify.single_file import LOOP_TOLERANCES, Generated, LoopRunner, apply_rules, replay
from seq2onnx.verify.steps import batches

_BEAMS = 3
_BEAM_STEPS = 12
_SHORT = 6


def check_loop(
    name: str, runner: LoopRunner, engine: Engine, cases: Cases, reference: Reference | None, matches: Matches
) -> list[Finding]:
    """`engine` has the same precision."""

    def judge(check: str, outputs: list[Generated]) -> Finding:
        limit = LOOP_TOLERANCES[matches.precision]
        error = float(np.max([replay(output, partial(run_stepwise, engine)).error for output in outputs]))
        summary = f"largest error per token {error:.2g} (limit {limit:g})"
        return Finding(name, check, error <= limit, summary, {"largest_error": error, "error_limit": limit})

    alone = [runner.generate([source], 1, cases.max_length)[0] for source in cases.texts]
    greedy = judge("greedy against step graphs", alone)
    if reference:
        for output in alone:
            log_probs = log_softmax(reference.logits(output.source, output.tokens[:-1]))
            matches.add(output.tokens[1:], apply_rules(output, log_probs))
        greedy = matches.added_to(greedy)
    sources = [source for source, _ in cases.lengths]
    longest = max(len(fed) for _, fed in cases.lengths)
    padded = [*runner.generate(sources, 1, _SHORT), *runner.generate(sources[-1:], 1, longest)]
    beams = [
        output for texts in batches(cases.texts) for output in runner.generate(texts, _BEAMS, _BEAM_STEPS)
    ]
    return [greedy, judge("lengths against step graphs", padded), judge("beams against step graphs", beams)]

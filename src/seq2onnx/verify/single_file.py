"""Checks on model.onnx, which shows no logits: its outputs are replayed through the step graphs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.ort.single_file import ids_feed, run, without_padding
from seq2onnx.runtime.protocol import Engine, Limits
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.verify.cases import Cases
from seq2onnx.verify.limits import LOOP_TOLERANCES, SEARCH_TOLERANCES
from seq2onnx.verify.measures import Matches, Reference
from seq2onnx.verify.replay import Generated, process_logits, replay_error
from seq2onnx.verify.report import CheckResult
from seq2onnx.verify.steps import batches, run_stepwise

_BEAMS, _BEAM_STEPS, _SHORT = 3, 12, 6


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
        self._options = replace(
            tokenizer.apply_target_language(defaults), do_sample=False, num_return_sequences=1
        )

    def generate(self, sources: Sequence[list[int]], beams: int, new_tokens: int) -> list[Generated]:
        """The sources as one padded batch."""
        outputs = run(self._session, ids_feed(sources), new_tokens, beams)
        sequences, scores = outputs["sequences"], outputs["scores"]
        settings = DecodingSettings(
            replace(self._options, num_beams=beams, max_new_tokens=new_tokens), self._limits
        )
        return [
            Generated(source, without_padding(tokens, settings.options.eos_token_id), score, settings)
            for source, tokens, score in zip(sources, sequences.tolist(), scores.tolist(), strict=True)
        ]


def judge_outputs(
    name: str, check: str, outputs: list[Generated], engine: Engine, precision: str
) -> CheckResult:
    """`engine` has the same precision."""
    rounds_to_fp16 = precision == "fp16" and engine.name != "native"  # which the single file never does
    limit = (SEARCH_TOLERANCES if rounds_to_fp16 else LOOP_TOLERANCES)[precision]
    errors = [replay_error(each, run_stepwise(engine, each.source, each.tokens[:-1])) for each in outputs]
    error = float(np.max(errors))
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
            logits = reference.logits(output.source, output.tokens[:-1])
            matches.add(output.tokens[1:], process_logits(output, logits))
        greedy = matches.added_to(greedy)
    sources = [source for source, _ in cases.lengths]
    longest = max(len(decoder_ids) for _, decoder_ids in cases.lengths)
    padded = [*runner.generate(sources, 1, _SHORT), *runner.generate(sources[-1:], 1, longest)]
    beams = [
        output for texts in batches(cases.texts) for output in runner.generate(texts, _BEAMS, _BEAM_STEPS)
    ]
    return [greedy, judge("lengths against step graphs", padded), judge("beams against step graphs", beams)]

"""Running model.onnx, and replaying what it generated through a model that scores one step at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from seq2onnx.convert.reference import log_softmax
from seq2onnx.convert.tensor import Floats
from seq2onnx.options import read_defaults
from seq2onnx.runtime.decoding.processors import Rules
from seq2onnx.runtime.decoding.request import Request, Settings
from seq2onnx.runtime.decoding.step import Step
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.ort.tuned import limits_of
from seq2onnx.storage.manifest import Manifest
from seq2onnx.tokenizer import Tokenizer

# The most that `Replay.error` may be against the step graphs of the same precision. Integer products round
# their inputs, which magnifies the last-digit differences between two graphs.
LOOP_TOLERANCES = {"fp32": 1e-3, "fp16": 1e-3, "int8": 0.15, "int4": 0.15}

# From a source and the tokens fed to the decoder, to logits [tokens, vocabulary].
Scorer = Callable[[list[int], list[int]], Floats]


@dataclass(frozen=True)
class Generated:
    source: list[int]
    tokens: list[int]  # from the start token to the end token
    score: float
    settings: Settings


@dataclass(frozen=True)
class Replay:
    """Both figures are log-probabilities per token. Below -1 a token, they are shares of the score."""

    score_error: float
    regret: float  # how much better greedy search could have chosen; for beams, 0 unless a rule is broken

    @property
    def error(self) -> float:
        return float(np.max([self.score_error, self.regret]))  # unlike max, this keeps a NaN


class LoopRunner:
    def __init__(self, folder: Path, manifest: Manifest, precision: str, settings: SessionSettings) -> None:
        name = manifest.precisions[precision].single_file
        assert name
        self._session = settings.open(folder / name)
        self._limits = limits_of(manifest.shapes)
        options = read_defaults(folder)
        start, forced = Tokenizer.load(folder).target_start(
            options.tgt_lang, options.decoder_start_token_id or 0, options.forced_bos_token_id
        )
        self._options = replace(options, decoder_start_token_id=start, forced_bos_token_id=forced)

    def generate(self, sources: Sequence[list[int]], beams: int, new_tokens: int) -> list[Generated]:
        """The sources as one padded batch."""
        ids = np.zeros((len(sources), max(map(len, sources))), np.int64)
        mask = np.zeros_like(ids)
        for row, source in enumerate(sources):
            ids[row, : len(source)], mask[row, : len(source)] = source, 1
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
        settings = Settings(replace(self._options, num_beams=beams, max_new_tokens=new_tokens), self._limits)
        return [
            Generated(source, _unpadded(tokens, settings), score, settings)
            for source, tokens, score in zip(sources, sequences.tolist(), scores.tolist(), strict=True)
        ]


def replay(generated: Generated, scorer: Scorer) -> Replay:
    options, chosen = generated.settings.options, generated.tokens[1:]
    log_probs = log_softmax(scorer(generated.source, generated.tokens[:-1]))
    allowed = apply_rules(generated, log_probs)
    taken = np.arange(len(chosen)), chosen
    if options.num_beams == 1:
        expected, found = float(log_probs[taken].sum()), generated.score
        regret = float((allowed.max(-1) - allowed[taken]).sum())
    else:
        expected, found = float(allowed[taken].sum()), generated.score * len(chosen) ** options.length_penalty
        regret = 0.0 if np.isfinite(expected) else np.inf
    scale = max(len(chosen), -float(log_probs[taken].sum()) if options.num_beams == 1 else -found)
    return Replay(abs(expected - found) / scale, regret / scale)


def apply_rules(generated: Generated, log_probs: Floats) -> Floats:
    """By our runtime's rules, which share no code with the graph's."""
    rules, step = Rules(Request(generated.source, generated.settings)), Step()
    for row in range(len(log_probs)):
        rules.plan(step, row, generated.tokens[: row + 1])
    allowed = log_probs.copy()
    allowed[step.banned_rows, step.banned_tokens] = -np.inf
    for row, tokens in step.suppressed:
        allowed[row, tokens] = -np.inf
    for row, forced, _ in step.forced:
        allowed[row] = -np.inf
        allowed[row, list(forced)] = 0
    return log_softmax(allowed) if generated.settings.options.renormalize_logits else allowed


def _unpadded(tokens: list[int], settings: Settings) -> list[int]:
    ends = (length for length, token in enumerate(tokens[1:], 2) if token in settings.end_tokens)
    return tokens[: next(ends, len(tokens))]

"""An export's self-check: every graph against the NumPy forward pass, and against itself."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from seq2onnx.convert import samples
from seq2onnx.convert.reference import Forward, log_softmax
from seq2onnx.convert.spec import Spec
from seq2onnx.convert.tensor import Floats
from seq2onnx.errors import CheckError, Seq2OnnxWarning
from seq2onnx.options import read_defaults
from seq2onnx.runtime.cores import usable_cores
from seq2onnx.runtime.engines import open_portable, open_tuned
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.protocol import Engine, Need
from seq2onnx.storage.manifest import Manifest
from seq2onnx.verify.single_file import LOOP_TOLERANCES, Generated, LoopRunner, replay

# In fp32, the most that a log-probability may differ. Below -1 it is a share of that log-probability.
FP32_TOLERANCE = 1e-3
# Otherwise, the mean KL divergence above which an export warns, and above which it fails.
KL_LIMITS = {"fp16": (0.002, 0.02), "int8": (0.02, 0.1), "int4": (0.15, 1.5)}

_LOSSY_REMEDY = "Try --calibration with your own texts, or a higher precision."
_TOKENS = 48
_CACHED_STEPS = 4
_LOOP_STEPS = 6


@dataclass(frozen=True)
class Comparison:
    kl: float
    top1: float
    largest_error: float

    @classmethod
    def of(cls, expected: Floats, found: Floats) -> Comparison:
        """Both are logits, [positions, vocabulary]."""
        expected, found = log_softmax(expected), log_softmax(found)
        kl = np.sum(np.exp(expected) * (expected - found), axis=-1, dtype=np.float64).mean()
        errors = np.abs(expected - found) / np.maximum(1, -expected)
        top1 = np.mean(expected.argmax(-1) == found.argmax(-1))
        return cls(abs(float(kl)), float(top1), float(errors.max()))


def check_export(spec: Spec, folder: Path, manifest: Manifest) -> dict[str, dict[str, float]]:
    """Each precision's figures against the checkpoint, rounded so that they do not vary between runs."""
    sources, fed = samples.encode_pairs(folder, samples.CHECK, manifest.shapes, _TOKENS)
    # Nothing reads the scores for a forced first token, and a model is free to make them erratic.
    forced = int(read_defaults(folder).forced_bos_token_id is not None)
    expected = [logits[forced:] for logits in Forward(spec).logits(sources, fed)]
    if not all(np.isfinite(logits).all() for logits in expected):
        raise CheckError("The checkpoint itself gives NaN or infinite scores. Its weights are damaged.")
    figures = {}
    for precision in manifest.precisions:
        # Unpacked weights cost no memory, but int4's kernel would expand them again at every step.
        settings = SessionSettings(usable_cores(), pack_weights=precision == "int4")
        generated = _run_loop(folder, manifest, precision, settings, sources)
        for name, open_engine in (("portable", open_portable), ("tuned", open_tuned)):
            engine = open_engine(folder, manifest, precision, settings)
            result = _check_engine(engine, precision, f"{precision} {name} graphs", sources, fed, expected)
            if name == "tuned":
                _check_loop(generated, engine, precision)
            del engine  # before the next one loads
        figures[precision] = {"kl": round(result.kl, 5), "top1_agreement": round(result.top1, 3)}
        if precision != "fp32" and result.kl > KL_LIMITS[precision][0]:
            warnings.warn(
                f"{precision} follows fp32 poorly (KL divergence {result.kl:.3f}, the same best token at "
                f"{result.top1:.0%} of positions). {_LOSSY_REMEDY}",
                Seq2OnnxWarning,
                stacklevel=2,
            )
    return figures


def _check_engine(
    engine: Engine,
    precision: str,
    name: str,
    sources: list[list[int]],
    fed: list[list[int]],
    expected: list[Floats],
) -> Comparison:
    """`expected` has the logits of each text's last positions."""
    alone = [run_uncached(engine, source, tokens) for source, tokens in zip(sources, fed, strict=True)]
    found = np.concatenate([ours[-len(theirs) :] for ours, theirs in zip(alone, expected, strict=True)])
    result = _require(precision, f"The {name} differ from the checkpoint", np.concatenate(expected), found)
    steps = min(_CACHED_STEPS, *map(len, fed))
    cached = run_cached(engine, sources[-1:], [fed[-1][:steps]])
    _require(precision, f"The {name} change their output with a cache", alone[-1][:steps], cached[0])
    together = run_cached(engine, sources, [tokens[:steps] for tokens in fed])
    each_alone = np.concatenate([logits[:steps] for logits in alone])
    _require(precision, f"The {name} change their output with padding", each_alone, np.concatenate(together))
    return result


def _run_loop(
    folder: Path, manifest: Manifest, precision: str, settings: SessionSettings, sources: list[list[int]]
) -> list[Generated]:
    if not manifest.precisions[precision].single_file:
        return []
    runner = LoopRunner(folder, manifest, precision, settings)
    cases = ((sources[-1:], 1), (sources, 1), (sources, 2))
    return [output for batch, beams in cases for output in runner.generate(batch, beams, _LOOP_STEPS)]


def _check_loop(generated: list[Generated], engine: Engine, precision: str) -> None:
    for output in generated:
        error, limit = replay(output, partial(run_stepwise, engine)).error, LOOP_TOLERANCES[precision]
        if not error <= limit:
            raise CheckError(
                f"The {precision} single file differs from the other graphs: log-probability error "
                f"{error:.3g}, limit {limit:g}. This is a fault in seq2onnx: please report it with the "
                "model's config.json. --no-check skips this check."
            )


def run_uncached(engine: Engine, source: list[int], fed: list[int]) -> Floats:
    """[tokens, vocabulary], from one step over all the tokens."""
    batch = engine.open(1)
    batch.add([source])
    return batch.step(np.array([fed], np.int64), Need.LOGITS).logits.copy()


def run_cached(engine: Engine, sources: list[list[int]], fed: list[list[int]]) -> list[Floats]:
    """For each source of one batch, [tokens, vocabulary], from one step for each token."""
    batch, tokens = engine.open(1), np.array(fed, np.int64)
    batch.add(sources)
    steps = [batch.step(tokens[:, [i]], Need.LOGITS).logits.copy() for i in range(tokens.shape[1])]
    return list(np.stack(steps, axis=1))


def run_stepwise(engine: Engine, source: list[int], fed: list[int]) -> Floats:
    return run_cached(engine, [source], [fed])[0]


def _require(precision: str, failure: str, expected: Floats, found: Floats) -> Comparison:
    result = Comparison.of(expected, found)
    if precision == "fp32":
        measure, value, limit = "log-probability error", result.largest_error, FP32_TOLERANCE
        remedy = "This is a fault in seq2onnx: please report it with the model's config.json."
    else:
        measure, value, limit = "KL divergence", result.kl, KL_LIMITS[precision][1]
        remedy = _LOSSY_REMEDY
    if not value <= limit:  # NaN fails too
        raise CheckError(
            f"{failure}: {measure} {value:.3g}, limit {limit:g}. {remedy} --no-check skips this check."
        )
    return result

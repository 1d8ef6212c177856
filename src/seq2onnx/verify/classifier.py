"""Checks a classifier's export on each engine, for the export's self-check and for `verify`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from seq2onnx.convert.checkpoint import open_checkpoint
from seq2onnx.convert.families import build_spec
from seq2onnx.convert.reference import Forward
from seq2onnx.convert.tensor import Floats
from seq2onnx.errors import CheckpointError
from seq2onnx.runtime.protocol import ClassifierEngine
from seq2onnx.sources.hub import Source
from seq2onnx.verify.limits import KL_LIMITS
from seq2onnx.verify.measures import Tally
from seq2onnx.verify.report import Finding
from seq2onnx.verify.steps import batches
from seq2onnx.verify.subjects import StepGraphs


def checkpoint_logits(source: Source, sources: Sequence[list[int]]) -> Floats:
    """Compute the logits of a classifier's checkpoint with the NumPy forward pass."""
    spec = build_spec(open_checkpoint(source))
    if not spec.classifier:
        raise CheckpointError(f"{source.name} has no classification head, so it is not the export's source.")
    return np.concatenate([Forward(spec).classify(batch) for batch in batches(sources)])


def classifier_logits(graphs: StepGraphs, sources: Sequence[list[int]]) -> Floats:
    """Open a classifier, and compute the logits of sources in padded batches."""
    engine = graphs.open()
    assert isinstance(engine, ClassifierEngine)
    return np.concatenate([engine.classify(batch) for batch in batches(sources)])


def compare_logits(check: str, precision: str, expected: Floats, found: Floats) -> Finding:
    """Say whether a classifier's logits are within a precision's limit of the expected ones."""
    tally = Tally(check, None if precision == "fp32" else KL_LIMITS[precision][1])
    # A lone output has probability 1 whatever it is, so it is set against a zero, as a sigmoid does.
    padding = [(0, 0), (0, int(expected.shape[1] == 1))]
    tally.add(np.pad(expected, padding), np.pad(found, padding))
    return tally.finding()

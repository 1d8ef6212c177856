"""A tiny random model, for measuring everything but the model."""

from pathlib import Path

import seq2onnx


def export_tiny_model(work: Path) -> Path:
    from tests.support.checkpoints import make_checkpoint

    seq2onnx.export(make_checkpoint(work / "tiny-checkpoint"), work / "tiny")
    return work / "tiny"

"""Builds a spec, a model's layers and weights, from a checkpoint. Each architecture has one module here."""

from __future__ import annotations

from importlib import import_module

from seq2onnx.convert.checkpoint import Checkpoint
from seq2onnx.convert.spec import Spec
from seq2onnx.formats.families import FAMILIES


def build_spec(checkpoint: Checkpoint) -> Spec:
    """Describe a checkpoint's layers and weights as a `Spec`, using the builder class for its model type."""
    family = FAMILIES[checkpoint.config["model_type"]]
    builder = getattr(import_module(f"{__name__}.{family.architecture}"), family.name)
    spec: Spec = builder(checkpoint).build()
    return spec

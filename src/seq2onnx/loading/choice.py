"""Defines `ModelChoice`, which holds the arguments of `load` as one value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from seq2onnx.formats.manifest import parse_precision
from seq2onnx.loading.api import absolute_name, load
from seq2onnx.loading.fingerprint import model_fingerprint
from seq2onnx.model import Model
from seq2onnx.runtime.devices import precision_on
from seq2onnx.sources.location import find_location


@dataclass(frozen=True)
class ModelChoice:
    """The arguments of `load` as one value, which can be fingerprinted or sent to another machine."""

    model: str
    precision: str | None = None
    device: str = "cpu"
    threads: int | None = None
    revision: str | None = None
    tokenizer: str | None = None
    engine: str | None = None

    def load(self, progress: Callable[[str, int, int], None] | None = None) -> Model:
        """Load the chosen model."""
        return load(**vars(self), progress=progress)

    def with_absolute_paths(self) -> ModelChoice:
        """Return a choice that means the same in any working directory."""
        tokenizer = self.tokenizer and absolute_name(self.tokenizer)
        return replace(self, model=absolute_name(self.model), tokenizer=tokenizer)

    def fingerprint(self) -> str:
        """Return the chosen model's fingerprint, without loading the model."""
        precision = self.precision and parse_precision(self.precision)
        location = find_location(self.model, self.revision)
        if location.kind == "export":
            precision = precision_on(self.device, precision, location.source.manifest().precisions)
        return model_fingerprint(location, precision, self.tokenizer)

"""`load`'s arguments as one value, which can be fingerprinted or sent to another machine."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from seq2onnx.loading.api import load
from seq2onnx.loading.cache import fingerprints
from seq2onnx.model import Model
from seq2onnx.storage.hub import locate
from seq2onnx.storage.location import find_location
from seq2onnx.storage.manifest import CARD_NAME, Manifest, parse_precision


@dataclass(frozen=True)
class ModelChoice:
    model: str
    precision: str | None = None
    device: str = "cpu"
    threads: int | None = None
    revision: str | None = None
    tokenizer: str | None = None

    def load(self, progress: Callable[[str, int, int], None] | None = None) -> Model:
        return load(**vars(self), progress=progress)

    def with_absolute_paths(self) -> ModelChoice:
        def absolute(name: str) -> str:
            return str(Path(name).resolve()) if Path(name).exists() else name

        return replace(
            self, model=absolute(self.model), tokenizer=self.tokenizer and absolute(self.tokenizer)
        )

    def fingerprint(self) -> str:
        """Changes with the model or its precision. An export keeps its own when it is moved or copied."""
        location = find_location(self.model, self.revision)
        source, precision = location.source, self.precision and parse_precision(self.precision)
        if location.kind != "export":
            facts = fingerprints(source, locate(self.tokenizer) if self.tokenizer else None)
            return _digest([precision or "default", location.file or location.folder, *facts])
        manifest = Manifest.of(source)
        facts = [precision or manifest.default_precision]
        for name, record in sorted(manifest.files.items()):
            if name.endswith(".json"):  # settings may be edited after the export
                facts.append(hashlib.sha256(source.fetch(name).read_bytes()).hexdigest())
            elif name != CARD_NAME:
                facts.append(record.sha256)
        return _digest(facts)


def _digest(facts: list[str]) -> str:
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()

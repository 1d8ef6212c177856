"""Telling whether a name still means the same model."""

from __future__ import annotations

import hashlib
from pathlib import Path

from seq2onnx.loading.cache import fingerprints
from seq2onnx.storage.hub import locate
from seq2onnx.storage.location import Location
from seq2onnx.storage.manifest import CARD_NAME, Manifest


def model_fingerprint(location: Location, precision: str | None, tokenizer: str | Path | None) -> str:
    """Changes with the model or its precision. An export keeps its own when it is moved or copied."""
    source = location.source
    if location.kind != "export":
        facts = fingerprints(source, locate(tokenizer) if tokenizer else None)
        return _digest([precision or "default", location.file or location.folder, *facts])
    manifest = Manifest.of(source)
    facts = [precision or manifest.default_precision]
    for name, record in sorted(manifest.files.items()):
        if name.endswith(".json") and not name.startswith("onnx/"):  # settings may be edited after the export
            facts.append(hashlib.sha256(source.fetch(name).read_bytes()).hexdigest())
        elif name != CARD_NAME:
            facts.append(record.sha256)
    return _digest(facts)


def _digest(facts: list[str]) -> str:
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()

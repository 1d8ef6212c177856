"""Texts in and outcomes out: the part of a job that runs here, or on another machine."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from seq2onnx.errors import InputError, OptionError
from seq2onnx.loading.api import load
from seq2onnx.loading.cache import fingerprints
from seq2onnx.model import Model
from seq2onnx.runtime.runner import Progress
from seq2onnx.storage.hub import locate
from seq2onnx.storage.location import find_place
from seq2onnx.storage.manifest import MANIFEST_NAME, Manifest
from seq2onnx.storage.precisions import parse_precision


class Outcome(NamedTuple):
    text: str | None  # None when there is an error
    tokens: int = 0
    finish_reason: str | None = None
    error: str | None = None


# Turns each list of texts into a list of outcomes, in order. It may read a few lists ahead.
Backend = Callable[[Iterator[list[str]], Progress], Iterator[list[Outcome]]]


@dataclass(frozen=True)
class ModelChoice:
    """`load`'s arguments, in a form that can be sent to another machine."""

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
        place = find_place(self.model, self.revision)
        source, precision = place.source, self.precision and parse_precision(self.precision)
        if place.is_foreign() or MANIFEST_NAME not in source.files():
            facts = fingerprints(source, locate(self.tokenizer) if self.tokenizer else None)
            return _digest([precision or "default", place.file or place.folder, *facts])
        manifest = Manifest.read(source.fetch(MANIFEST_NAME).parent)
        facts = [precision or next(iter(manifest.precisions))]
        for name, record in sorted(manifest.files.items()):
            if name.endswith(".json"):  # settings may be edited after the export
                facts.append(hashlib.sha256(source.fetch(name).read_bytes()).hexdigest())
            elif name != "README.md":
                facts.append(record.sha256)
        return _digest(facts)


class Generator:
    """A model with fixed options. It is also the backend that works in this process."""

    def __init__(self, model: Model, options: Mapping[str, Any]) -> None:
        if (options.get("num_return_sequences") or 1) > 1:
            raise OptionError("Each row gets one result. Leave out num_return_sequences.")
        self._runner = model.runner
        self._settings = model.runner.settings(options)
        # A missing source language would otherwise be found only once the output has been opened.
        self._runner.sources(self._settings.options).read(["a"])

    def __call__(self, chunks: Iterator[list[str]], progress: Progress) -> Iterator[list[Outcome]]:
        return (self.generate(texts, progress) for texts in chunks)

    def generate(self, texts: Sequence[object], progress: Progress | None = None) -> list[Outcome]:
        """A blank text gives an empty result, and an unusable one gives an error."""
        outcomes = [Outcome("")] * len(texts)
        filled = [index for index, text in enumerate(texts) if not isinstance(text, str) or text.strip()]
        results = self._runner.generate_each([texts[index] for index in filled], self._settings, progress)
        for index, result in zip(filled, results, strict=True):
            if isinstance(result, InputError):
                outcomes[index] = Outcome(None, error=str(result))
            else:
                outcomes[index] = Outcome(result.text, len(result.token_ids), result.finish_reason)
        return outcomes


def _digest(facts: list[str]) -> str:
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()

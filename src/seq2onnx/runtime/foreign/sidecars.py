"""The config and the tokenizer of another tool's export: its own, or those of the model the user names."""

from __future__ import annotations

import posixpath
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from seq2onnx.errors import FolderError, TokenizerError
from seq2onnx.options import GenerationOptions, read_defaults
from seq2onnx.storage.hub import Source
from seq2onnx.storage.location import Place
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.config import FILE_NAMES, VOCABULARY_FILES, Json, read_object, read_settings

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"

_NAME_THE_MODEL = "Name the checkpoint that it was exported from with --tokenizer, as a Hub id or a folder."


@dataclass(frozen=True)
class Sidecars:
    place: Place
    graph: str  # the files are looked for near this one
    supplier: Source | None = None

    def own(self, wanted: Collection[str]) -> dict[str, Path]:
        folder = self.place.folder_with(wanted, self.graph)
        return {} if folder is None else _fetch(self.place.source, folder, wanted)

    def config(self) -> Json:
        if files := self.own([CONFIG]) or self._supplied([CONFIG]):
            return read_object(files[CONFIG])
        if self.supplier:
            raise FolderError(
                f"Neither {self.place.label} nor {self.supplier.name} has a {CONFIG}. {_NAME_THE_MODEL}"
            )
        raise FolderError(f"{self.place.label} has no {CONFIG}. {_NAME_THE_MODEL}")

    def defaults(self) -> GenerationOptions:
        return read_defaults(next(iter(self._settings().values())).parent)

    def tokenizer(self) -> Tokenizer:
        files = self._supplied(FILE_NAMES) if self.supplier else self.own(FILE_NAMES)
        config, settings = self.config(), self._settings()
        if not has_vocabulary(files, config):
            label = self.supplier.name if self.supplier else self.place.label
            raise TokenizerError(f"{label} has no tokenizer. {_NAME_THE_MODEL}")
        generation = read_object(settings[GENERATION_CONFIG]) if GENERATION_CONFIG in settings else config
        return Tokenizer(files, config, generation)

    def _settings(self) -> dict[str, Path]:
        """Optimum's quantizer leaves generation_config.json behind, so a supplied one is better than none."""
        self.config()
        own = self.own([CONFIG, GENERATION_CONFIG])
        supplied = {} if len(own) == 2 else self._supplied([CONFIG, GENERATION_CONFIG])
        return supplied if CONFIG not in own or len(supplied) == 2 else own

    def _supplied(self, wanted: Collection[str]) -> dict[str, Path]:
        return _fetch(self.supplier, "", wanted) if self.supplier else {}


def has_vocabulary(files: dict[str, Path], config: Json) -> bool:
    """ByT5 needs no file for it."""
    return (
        bool(files.keys() & {"tokenizer.json", *VOCABULARY_FILES})
        or read_settings(files, config).kind == "ByT5"
    )


def _fetch(source: Source, folder: str, wanted: Collection[str]) -> dict[str, Path]:
    present = set(source.files())
    paths = {name: posixpath.join(folder, name) for name in wanted}
    return {name: source.fetch(path) for name, path in paths.items() if path in present}

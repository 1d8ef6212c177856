"""The config and the tokenizer of another tool's export: its own, or those of the model the user names."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from seq2onnx.errors import FolderError, TokenizerError
from seq2onnx.formats.json_files import Json, read_object
from seq2onnx.options import GenerationOptions, read_defaults
from seq2onnx.sources.hub import Source
from seq2onnx.sources.location import Location
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.config import FILE_NAMES, has_vocabulary

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"

_NAME_THE_MODEL = "Name the checkpoint that it was exported from with --tokenizer, as a Hub id or a folder."


@dataclass(frozen=True)
class Sidecars:
    location: Location
    graph: str  # the files are looked for near this one
    supplier: Source | None = None

    def own(self, wanted: Collection[str]) -> dict[str, Path]:
        folder = self.location.folder_with(wanted, self.graph)
        return {} if folder is None else self.location.source.fetch_present(wanted, folder)

    def config(self) -> Json:
        if files := self.own([CONFIG]) or self._supplied([CONFIG]):
            return read_object(files[CONFIG])
        if self.supplier:
            raise FolderError(
                f"Neither {self.location.label} nor {self.supplier.name} has a {CONFIG}. {_NAME_THE_MODEL}"
            )
        raise FolderError(f"{self.location.label} has no {CONFIG}. {_NAME_THE_MODEL}")

    def defaults(self) -> GenerationOptions:
        return read_defaults(next(iter(self._settings().values())).parent)

    def tokenizer(self) -> Tokenizer:
        files = self._supplied(FILE_NAMES) if self.supplier else self.own(FILE_NAMES)
        config, settings = self.config(), self._settings()
        if not has_vocabulary(files, config):
            label = self.supplier.name if self.supplier else self.location.label
            raise TokenizerError(f"{label} has no tokenizer. {_NAME_THE_MODEL}")
        generation = read_object(settings[GENERATION_CONFIG]) if GENERATION_CONFIG in settings else config
        return Tokenizer(files, config, generation)

    def _settings(self) -> dict[str, Path]:
        """Locate config.json and generation_config.json, in the export or in a model that the user names.

        Optimum's quantizer leaves generation_config.json behind, so a supplied one is better than none.
        """
        self.config()
        own = self.own([CONFIG, GENERATION_CONFIG])
        supplied = {} if len(own) == 2 else self._supplied([CONFIG, GENERATION_CONFIG])
        return supplied if CONFIG not in own or len(supplied) == 2 else own

    def _supplied(self, wanted: Collection[str]) -> dict[str, Path]:
        return self.supplier.fetch_present(wanted) if self.supplier else {}

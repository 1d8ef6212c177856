"""Finds the files that go with another tool's graphs: their external data, config and tokenizer."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath

from seq2onnx.errors import FolderError, TokenizerError
from seq2onnx.formats.json_files import Json, read_object
from seq2onnx.options import GenerationOptions, read_defaults
from seq2onnx.runtime.foreign.graphs import Graph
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


def data_names(location: Location, graph: Graph) -> list[str]:
    """List an ONNX graph's external data files, checked as far as they can be without a download."""
    return [_data_name(location, graph, *entry) for entry in graph.data_files.items()]


def fetch_whole(location: Location, graphs: Iterable[Graph]) -> Path:
    """Fetch ONNX graphs and their external data into a folder that ONNX Runtime can load, and return it."""
    names = []
    for graph in graphs:
        data = data_names(location, graph)
        for name, size in zip(data, graph.data_files.values(), strict=True):
            _check_size(location.source.fetch(name), size, graph)
        names += [graph.name, *data]
    return location.source.fetch_folder(names)


def _data_name(location: Location, graph: Graph, stored_as: str, size: int) -> str:
    relative = PurePosixPath(stored_as.replace("\\", "/"))
    if relative.is_absolute() or PureWindowsPath(stored_as).drive or ".." in relative.parts:
        raise _outside(location, graph, stored_as)
    name = posixpath.join(posixpath.dirname(graph.name), str(relative))
    path = Path(location.source.name, name)
    is_there = os.path.isfile(path) if location.source.is_local else name in location.source.listing  # noqa: PTH113
    if not is_there:
        raise FolderError(
            f"{location.describe(graph.name)} keeps its weights in {stored_as}, which is missing. "
            "Copy that file from the original export, under that name, into the same folder."
        )
    if location.source.is_local:
        if _is_linked_elsewhere(path, graph.path):
            raise _outside(location, graph, f"{stored_as}, a link to {path.resolve()}")
        _check_size(path, size, graph)
    return name


def _outside(location: Location, graph: Graph, stored_as: str) -> FolderError:
    return FolderError(
        f"{location.describe(graph.name)} reads its weights from {stored_as}, which is outside its folder. "
        "That could expose any file on this machine, so it is refused. Use a copy of the model that has "
        "its data files beside its graphs."
    )


def _is_linked_elsewhere(data: Path, graph: Path) -> bool:
    """Tell whether a graph's external data file is a link to somewhere outside the graph's folder.

    The Hub's cache is allowed, where the graph and its data are both links into one store of blobs.
    """
    target, real_graph = data.resolve(), graph.resolve()
    stores = [parent for parent in real_graph.parents if parent.name == "blobs" and graph.is_symlink()]
    return not any(map(target.is_relative_to, [graph.parent.resolve(), real_graph.parent, *stores]))


def _check_size(path: Path, needed: int, graph: Graph) -> None:
    if (size := path.stat().st_size) < needed:
        raise FolderError(
            f"{path} is cut short: it has {size:,} bytes, and {graph.name} needs {needed:,}. "
            "Copy or download it again (in a Git clone, run `git lfs pull`)."
        )

"""Where another tool's files are: a folder or one file, on disk or on the Hub."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath

from seq2onnx.errors import FolderError, HubError
from seq2onnx.runtime.foreign.graphs import Graph
from seq2onnx.runtime.foreign.reader import read_outline
from seq2onnx.storage.hub import Source, locate
from seq2onnx.storage.manifest import MANIFEST_NAME

_HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+\.onnx)", re.ASCII | re.IGNORECASE)
_CHECKPOINT = re.compile(r"(model\.safetensors|pytorch_model\.bin)(\.index\.json)?|adapter_config\.json")


@dataclass(frozen=True)
class Place:
    source: Source
    file: str | None = None  # the graph that the user named, if they named one
    folder: str = ""  # the subfolder that the user named

    @property
    def label(self) -> str:
        return self.describe(self.file or self.folder)

    def describe(self, name: str) -> str:
        if self.source.is_local:
            return str(Path(self.source.name, name))
        return f"{self.source.name}/{name}".rstrip("/")

    def is_foreign(self) -> bool:
        """A manifest or a checkpoint wins over the ONNX files beside it, unless the user named those."""
        if self.file or self.folder:
            return True
        names = self.source.files()
        is_claimed = MANIFEST_NAME in names or any(map(_CHECKPOINT.fullmatch, names))
        return not is_claimed and any(map(_is_graph, names))

    def graph_names(self) -> list[str]:
        names = list(filter(_is_graph, self.source.files()))
        if self.file:
            folder = posixpath.dirname(self.file)
            return [self.file, *(n for n in names if n != self.file and posixpath.dirname(n) == folder)]
        return [name for name in names if not self.folder or name.startswith(f"{self.folder}/")]

    def read(self, name: str) -> Graph:
        return Graph(name, read_outline(self.source.fetch(name)))

    def folder_with(self, wanted: Collection[str], graph: str) -> str | None:
        """Settings lie beside the graphs, or at the root as transformers.js keeps them."""
        names = set(self.source.files())
        for folder in (posixpath.dirname(graph), ""):
            if any(posixpath.join(folder, name) in names for name in wanted):
                return folder
        return None

    def data_names(self, graph: Graph) -> list[str]:
        """The graph's external data files, checked as far as can be without downloading them."""
        return [self._data_name(graph, *entry) for entry in graph.outline.data_files.items()]

    def fetch_whole(self, graphs: Iterable[Graph]) -> Path:
        """A folder from which ONNX Runtime can load these graphs, by their names."""
        names = []
        for graph in graphs:
            data = self.data_names(graph)
            for name, size in zip(data, graph.outline.data_files.values(), strict=True):
                _check_size(self.source.fetch(name), size, graph)
            names += [graph.name, *data]
        return self.source.fetch_folder(names)

    def _data_name(self, graph: Graph, location: str, size: int) -> str:
        relative = PurePosixPath(location.replace("\\", "/"))
        if relative.is_absolute() or PureWindowsPath(location).drive or ".." in relative.parts:
            raise self._outside(graph, location)
        name = posixpath.join(posixpath.dirname(graph.name), str(relative))
        path = Path(self.source.name, name)
        is_there = os.path.isfile(path) if self.source.is_local else name in self.source.listing  # noqa: PTH113
        if not is_there:
            raise FolderError(
                f"{self.describe(graph.name)} keeps its weights in {location}, which is missing. "
                "Copy that file from the original export, under that name, into the same folder."
            )
        if self.source.is_local:
            if _is_linked_elsewhere(path, graph.outline.path):
                raise self._outside(graph, f"{location}, a link to {path.resolve()}")
            _check_size(path, size, graph)
        return name

    def _outside(self, graph: Graph, location: str) -> FolderError:
        return FolderError(
            f"{self.describe(graph.name)} reads its weights from {location}, which is outside its folder. "
            "That could expose any file on this machine, so it is refused. Use a copy of the model that has "
            "its data files beside its graphs."
        )


def find_place(model: str | Path, revision: str | None = None) -> Place:
    """As `hub.locate`, and also a file on disk or `org/repository/path/file.onnx` on the Hub."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
        source, folder = _with_root(locate(path.absolute().parent, revision))
        return Place(source, posixpath.join(folder, path.name))
    if _is_graph(path.name) and not os.path.isdir(path):  # noqa: PTH112
        on_hub = _HUB_FILE.fullmatch(model) if isinstance(model, str) else None
        if on_hub and not os.path.isdir(path.parts[0]):  # noqa: PTH112
            return _hub_file(locate(on_hub[1], revision), on_hub[2])
        if not (isinstance(model, str) and model.count("/") == 1 and not os.path.isdir(path.parent)):  # noqa: PTH112
            raise HubError(f"There is no file {model}. Check the path.")
    source = locate(model, revision)
    if source.is_local and Place(source).is_foreign():
        source, folder = _with_root(source)
        return Place(source, folder=folder)
    return Place(source)


def _with_root(source: Source) -> tuple[Source, str]:
    """An `onnx` folder without a config belongs to the folder above it."""
    path = Path(source.name)
    if path.name == "onnx" and not (path / "config.json").exists() and (path.parent / "config.json").exists():
        return Source(str(path.parent)), path.name
    return source, ""


def _hub_file(source: Source, name: str) -> Place:
    if name not in source.listing:
        others = ", ".join(filter(_is_graph, source.listing)) or "none"
        raise HubError(f"{source.name} has no file {name}. Its ONNX files are: {others}.")
    return Place(source, name)


def _is_graph(name: str) -> bool:
    # macOS leaves a "._" file beside each file that it copies to another file system.
    return name.lower().endswith(".onnx") and not posixpath.basename(name).startswith("._")


def _is_linked_elsewhere(data: Path, graph: Path) -> bool:
    """In the Hub's cache, the graph and its data are both links into one store of blobs."""
    target, real_graph = data.resolve(), graph.resolve()
    stores = [parent for parent in real_graph.parents if parent.name == "blobs" and graph.is_symlink()]
    return not any(map(target.is_relative_to, [graph.parent.resolve(), real_graph.parent, *stores]))


def _check_size(path: Path, needed: int, graph: Graph) -> None:
    if (size := path.stat().st_size) < needed:
        raise FolderError(
            f"{path} is cut short: it has {size:,} bytes, and {graph.name} needs {needed:,}. "
            "Copy or download it again (in a Git clone, run `git lfs pull`)."
        )

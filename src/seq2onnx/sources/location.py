"""Works out what a path or a Hub id names: our export, a checkpoint, or another tool's ONNX files."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from seq2onnx.caching import cached_property
from seq2onnx.errors import HubError
from seq2onnx.formats.manifest import MANIFEST_NAME
from seq2onnx.sources.archive import is_archive
from seq2onnx.sources.hub import Source, locate

_HUB_FILE = re.compile(r"\A(\w[\w.-]*/\w[\w.-]*)/(.+\.onnx)", re.ASCII | re.IGNORECASE)
_CHECKPOINT = re.compile(r"(model\.safetensors|pytorch_model\.bin)(\.index\.json)?|adapter_config\.json")


@dataclass(frozen=True)
class Location:
    """Points to a model: a local folder or Hub repository, and optionally an ONNX file or subfolder in it."""

    source: Source
    file: str | None = None  # the graph that the user named, if they named one
    folder: str = ""  # the subfolder that the user named

    @property
    def label(self) -> str:
        """Return the full path or Hub name of the model's folder or file, for use in a message."""
        return self.describe(self.file or self.folder)

    def describe(self, name: str) -> str:
        """Return the full name of one of the model's files, for use in a message."""
        if self.source.is_local:
            return str(Path(self.source.name, name))
        return f"{self.source.name}/{name}".rstrip("/")

    @cached_property
    def kind(self) -> Literal["export", "checkpoint", "foreign"]:
        """Say whether the user named our export, a checkpoint or another tool's ONNX files.

        A manifest or a checkpoint wins over the ONNX files beside it, unless the user named those.
        """
        if self.file or self.folder:
            return "foreign"
        names = self.source.files()
        if MANIFEST_NAME in names:
            return "export"
        is_foreign = any(map(_is_graph, names)) and not any(map(_CHECKPOINT.fullmatch, names))
        return "foreign" if is_foreign else "checkpoint"

    def graph_names(self) -> list[str]:
        """List the candidate ONNX files at a path. A file that was named comes before those beside it."""
        names = list(filter(_is_graph, self.source.files()))
        if self.file:
            folder = posixpath.dirname(self.file)
            return [self.file, *(n for n in names if n != self.file and posixpath.dirname(n) == folder)]
        return [name for name in names if not self.folder or name.startswith(f"{self.folder}/")]

    def folder_with(self, wanted: Collection[str], graph: str) -> str | None:
        """Find the folder that has any of the wanted files: the graph's own, or else the model's root."""
        names = set(self.source.files())
        for folder in (posixpath.dirname(graph), ""):
            if any(posixpath.join(folder, name) in names for name in wanted):
                return folder
        return None


def find_location(model: str | Path, revision: str | None = None) -> Location:
    """Find what a name means: a folder, a file on disk, a Hub id or `org/repository/path/file.onnx`."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if os.path.isfile(path) and not is_archive(path):  # noqa: PTH113 (is_file raises on an overlong name)
        source, folder = _with_root(locate(path.absolute().parent, revision))
        return Location(source, posixpath.join(folder, path.name))
    if _is_graph(path.name) and not os.path.isdir(path):  # noqa: PTH112
        on_hub = _HUB_FILE.fullmatch(model) if isinstance(model, str) else None
        if on_hub and not os.path.isdir(path.parts[0]):  # noqa: PTH112
            return _hub_file(locate(on_hub[1], revision), on_hub[2])
        may_be_hub_id = isinstance(model, str) and model.count("/") == 1
        if not may_be_hub_id or os.path.isdir(path.parent):  # noqa: PTH112
            raise HubError(f"There is no file {model}. Check the path.")
    source = locate(model, revision)
    if source.is_local and Location(source).kind == "foreign":
        source, folder = _with_root(source)
        return Location(source, folder=folder)
    return Location(source)


def _with_root(source: Source) -> tuple[Source, str]:
    """Split a local folder into the model's root and a subfolder. A bare `onnx` folder is a subfolder."""
    path = Path(source.name)
    if path.name == "onnx" and not (path / "config.json").exists() and (path.parent / "config.json").exists():
        return Source(str(path.parent)), path.name
    return source, ""


def _hub_file(source: Source, name: str) -> Location:
    if name not in source.listing:
        others = ", ".join(filter(_is_graph, source.listing)) or "none"
        raise HubError(f"{source.name} has no file {name}. Its ONNX files are: {others}.")
    return Location(source, name)


def _is_graph(name: str) -> bool:
    # macOS leaves a "._" file beside each file that it copies to another file system.
    return name.lower().endswith(".onnx") and not posixpath.basename(name).startswith("._")

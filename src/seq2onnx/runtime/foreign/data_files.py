"""Finds, checks and fetches the external data files of ONNX graphs that another tool exported."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath

from seq2onnx.errors import FolderError
from seq2onnx.runtime.foreign.graphs import Graph
from seq2onnx.sources.location import Location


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

"""Fetches, checks and opens a folder that seq2onnx exported."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from seq2onnx.errors import FolderError
from seq2onnx.formats.manifest import CARD_NAME, MANIFEST_NAME, Manifest, faulty_files
from seq2onnx.model import Model
from seq2onnx.options import read_defaults
from seq2onnx.runtime.engines import open_engine
from seq2onnx.sources.hub import Source
from seq2onnx.tokenizer import Tokenizer


def fetch_export(source: Source, precision: str | None) -> Path:
    """Return a local folder with one precision of an export, and download its files if need be."""
    manifest = source.manifest()
    names = [MANIFEST_NAME, *_needed_files(source.name, manifest, precision)]
    if source.is_local:
        # Missing files are left for check_files to list.
        names = [name for name in names if Path(source.name, name).is_file()]
    else:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(source.fetch, names))
    return source.fetch_folder(names)


def check_files(folder: Path, precision: str | None) -> Manifest:
    """Refuse an export with a missing file, a changed graph or layout, or weights of the wrong size.

    Hashing the weights would take longer than the rest of start-up. Settings may be edited.
    """
    manifest = Manifest.read(folder)
    faults, hashed = [], {}
    for name in _needed_files(str(folder), manifest, precision):
        path, record = folder / name, manifest.files.get(name)
        if record is None or not path.is_file():
            faults.append(f"{name} is missing")
        # Git may change the line endings of a layout, and with them its size.
        elif _is_graph(name) and not name.endswith(".json") and path.stat().st_size != record.size:
            faults.append(f"{name} has {path.stat().st_size:,} bytes instead of {record.size:,}")
        elif _is_graph(name) and name.endswith((".json", ".onnx")):
            hashed[name] = record
    faults += faulty_files(folder, hashed).values()
    if faults:
        raise FolderError(
            f"{folder} is damaged: {'; '.join(faults)}. Export or download the model again "
            "(in a Git clone, run `git lfs pull`)."
        )
    return manifest


def open_export(
    folder: Path,
    precision: str | None,
    device: str = "cpu",
    threads: int | None = None,
    engine: str | None = None,
) -> Model:
    """Check the files of a local export, and open one of its precisions as a model."""
    manifest = check_files(folder, precision)
    tokenizer, defaults = Tokenizer.load(folder), read_defaults(folder)
    return Model(open_engine(folder, manifest, precision, device, threads, engine), tokenizer, defaults)


def _needed_files(label: str, manifest: Manifest, precision: str | None) -> list[str]:
    """List the files that one precision needs: its graphs, their weights, the settings and the tokenizer."""
    graphs = manifest.precisions.get(precision or manifest.default_precision)
    if graphs is None:
        raise FolderError(
            f"{label} holds {', '.join(manifest.precisions)}, not {precision}. Choose one of those, "
            f"or export the checkpoint again with --precision {precision}."
        )
    files = graphs.encoder, graphs.decoder, graphs.layout, graphs.prefill, graphs.step, graphs.shortlist
    names = [name for name in files if name]
    data = [name for name in manifest.files if name.rpartition("_data")[0] in names]
    settings = [name for name in manifest.files if not _is_graph(name) and name != CARD_NAME]
    return list(dict.fromkeys([*names, *data, *settings]))


def _is_graph(name: str) -> bool:
    return name.startswith("onnx/") or ".onnx" in name

"""Chooses and opens the engine for one of our exported folders."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from seq2onnx.errors import FolderError, OptionError, notify
from seq2onnx.formats.manifest import Manifest
from seq2onnx.runtime.cores import thread_count
from seq2onnx.runtime.native.classifier import NativeClassifier
from seq2onnx.runtime.native.engine import NativeEngine
from seq2onnx.runtime.native.instruction_sets import load_kernels
from seq2onnx.runtime.protocol import ENGINES, Engine, Limits

if TYPE_CHECKING:
    from seq2onnx.runtime.ort.sessions import SessionSettings


def parse_engine(name: object) -> str | None:
    engine = name.strip().lower() if isinstance(name, str) else name
    if engine is not None and engine not in ENGINES:
        raise OptionError(f"There is no engine {name!r}. Choose from {', '.join(ENGINES)}.")
    return None if engine is None else str(engine)


def open_engine(
    folder: Path,
    manifest: Manifest,
    precision: str | None,
    device: str,
    threads: int | None,
    engine: str | None = None,
) -> Engine:
    """Open a folder with the named engine, or else with the fastest that works."""
    precision, threads = precision or manifest.default_precision, thread_count(threads)
    if str(device).lower() != "cpu":
        if engine == "native":
            raise OptionError(
                f'The native engine runs on "cpu", not {device!r}. Use the engine "onnxruntime".'
            )
    elif engine != "onnxruntime":
        obstacle = native_obstacle(manifest, precision)
        if obstacle is None:
            return open_native(folder, manifest, precision, threads)
        if engine == "native":
            raise FolderError(f"The native engine cannot run {folder}. {obstacle}")
        notify(f"{folder} runs on ONNX Runtime, which is slower than the native engine. {obstacle}")
    if manifest.precisions[precision].shortlist:
        notify(f"The shortlist of {folder} is not used: only the native engine, on a CPU, can use one.")
    # Importing onnxruntime would take a fifth of the native engine's start-up.
    from seq2onnx.runtime.ort.sessions import Device, SessionSettings

    settings = SessionSettings(threads, Device.named(device))
    if manifest.precisions[precision].step:
        return open_step(folder, manifest, precision, settings)
    if settings.device.kind == "cuda" and not manifest.is_classifier:
        notify(
            f"{folder} has no step graph, so every step copies its KV cache and logits off the GPU, which is "
            "slow. Export it again."
        )
    return open_portable(folder, manifest, precision, settings)


def native_obstacle(manifest: Manifest, precision: str) -> str | None:
    """Say why the native engine cannot run this precision, and the remedy, or return None if it can."""
    if manifest.precisions[precision].layout is None:
        return "It was exported before that engine existed: export it again."
    try:
        load_kernels()
    except OSError as error:
        return f"That engine's library cannot load ({error}): install seq2onnx again on this machine."
    return None


def open_native(
    folder: Path, manifest: Manifest, precision: str, threads: int, scratch: Path | None = None
) -> NativeEngine:
    graphs = manifest.precisions[precision]
    assert graphs.layout is not None
    data_files = [folder / name for name in (*graphs.data_files, graphs.shortlist) if name]
    limits = Limits.of(manifest.shapes)
    kind = NativeClassifier if manifest.is_classifier else NativeEngine
    return kind(folder / graphs.layout, data_files, limits, load_kernels(), threads, scratch)


def open_step(folder: Path, manifest: Manifest, precision: str, settings: SessionSettings) -> Engine:
    from seq2onnx.runtime.ort.step import StepEngine

    return StepEngine(folder, manifest.precisions[precision], manifest.shapes, settings)


def open_portable(folder: Path, manifest: Manifest, precision: str, settings: SessionSettings) -> Engine:
    """Open the graphs that other runtimes use: an encoder and a decoder, or a classifier's one graph."""
    from seq2onnx.runtime.foreign.engine import ForeignEngine
    from seq2onnx.runtime.foreign.plans import Plan
    from seq2onnx.runtime.foreign.reader import read_graph
    from seq2onnx.runtime.ort.classifier import GraphClassifier

    graphs = manifest.precisions[precision]
    if manifest.is_classifier:
        files = folder / graphs.encoder, folder / graphs.data_files[0]
        return GraphClassifier(*files, Limits.of(manifest.shapes), settings)
    decoder, encoder = (read_graph(folder / name, name) for name in (graphs.decoder, graphs.encoder))
    return ForeignEngine(Plan(decoder, encoder), folder, {}, settings, Limits.of(manifest.shapes))

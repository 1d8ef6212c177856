"""Choosing and opening the engine for one of our exported folders."""

from __future__ import annotations

from pathlib import Path

from seq2onnx.errors import notify
from seq2onnx.runtime.cores import usable_cores
from seq2onnx.runtime.ort.portable import PortableEngine
from seq2onnx.runtime.ort.sessions import Device, SessionSettings
from seq2onnx.runtime.ort.tuned import TunedEngine, limits_of
from seq2onnx.runtime.protocol import Engine
from seq2onnx.storage.manifest import TUNED_VERSION, Manifest


def open_engine(
    folder: Path, manifest: Manifest, precision: str | None, device: str, threads: int | None
) -> Engine:
    precision = precision or manifest.default_precision
    settings = SessionSettings(threads or usable_cores(), Device.named(device))
    if settings.device.kind == "cuda":
        if precision in ("int8", "int4"):
            part = "every matmul" if precision == "int8" else "the 8-bit output head"
            notify(f"CUDA cannot run {part} of {precision}, so the CPU will, slowly. Use fp16 or fp32 there.")
        return open_portable(folder, manifest, precision, settings)
    if manifest.tuned_version != TUNED_VERSION:
        notify(
            f"{folder} has tuned graphs from another release, so its slower portable graphs are used. "
            "Export it again for full speed."
        )
        return open_portable(folder, manifest, precision, settings)
    return open_tuned(folder, manifest, precision, settings)


def open_tuned(folder: Path, manifest: Manifest, precision: str, settings: SessionSettings) -> TunedEngine:
    graphs = manifest.precisions[precision]
    data = [folder / f"{name}_data" for name in (graphs.encoder, graphs.decoder)]
    prefill, step = (folder / graphs.tuned[role] for role in ("read", "step"))
    return TunedEngine(prefill, step, data, manifest.shapes, settings)


def open_portable(
    folder: Path, manifest: Manifest, precision: str, settings: SessionSettings
) -> PortableEngine:
    graphs = manifest.precisions[precision]
    take_rows = folder / graphs.tuned["take_rows"] if manifest.tuned_version == TUNED_VERSION else None
    limits = limits_of(manifest.shapes)
    return PortableEngine(folder / graphs.encoder, folder / graphs.decoder, take_rows, limits, settings)

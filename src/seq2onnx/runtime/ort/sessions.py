"""Opens graphs in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from seq2onnx.errors import DeviceError, FolderError, OptionError
from seq2onnx.runtime.ort import cuda
from seq2onnx.runtime.ort.failures import machine_failures
from seq2onnx.runtime.ort.forking import ForkSafeSession
from seq2onnx.runtime.stamps import Stamps

# ONNX Runtime 1.23, the last for Python 3.10, can only map the data files.
_CAN_COPY_FILES = hasattr(ort.SessionOptions, "add_external_initializers_from_files_in_memory")


@dataclass(frozen=True)
class Device:
    """A CPU or a CUDA device, with its number."""

    kind: str = "cpu"
    index: int = 0

    @classmethod
    def named(cls, name: str) -> Device:
        kind, _, index = str(name).lower().partition(":")
        if kind not in ("cpu", "cuda") or (index and (kind == "cpu" or not index.isdecimal())):
            raise OptionError(f'Unknown device {name!r}. Use "cpu", "cuda" or "cuda:N".')
        device = cls(kind, int(index or 0))
        if device.provider not in ort.get_available_providers():
            raise DeviceError(
                "This ONNX Runtime has no CUDA support. Run `pip uninstall onnxruntime`, then "
                f'{cuda.INSTALL}, or use the device "cpu".'
            )
        return device

    @property
    def provider(self) -> str:
        return f"{self.kind.upper()}ExecutionProvider"


class _Session(ort.InferenceSession):  # type: ignore[misc]
    """An ONNX Runtime session whose errors say when memory or a CUDA library is lacking."""

    def run(self, *arguments: Any) -> Any:
        with machine_failures():
            return super().run(*arguments)

    def run_with_iobinding(self, *arguments: Any) -> None:
        with machine_failures():
            super().run_with_iobinding(*arguments)


@dataclass(frozen=True)
class SessionSettings:
    """The threads, the device and the memory options with which graphs are opened."""

    threads: int
    device: Device = field(default_factory=Device)
    # Packing speeds matmuls up, but copies the weights. Without it they stay mapped from their file.
    pack_weights: bool = True
    # Our own graphs are fused already, and the search for fusions takes longer than the rest of loading.
    fuse: bool = False
    # Saves page faults at every run, but holds for ever what the longest text once took.
    keep_memory: bool = False

    def open(
        self,
        graph: Path | bytes,
        entries: Mapping[str, str] | None = None,
        data_files: Mapping[str, Path] | None = None,
    ) -> ort.InferenceSession:
        """Open a graph. Its `data_files` are copied in, so that they may change afterwards."""
        copied = dict(data_files or {}) if self.pack_weights and _CAN_COPY_FILES else {}
        start = partial(self._start, graph, entries, copied)
        if self.threads == 1:
            return start()
        return ForkSafeSession(
            start, Stamps([*([] if isinstance(graph, bytes) else [graph]), *copied.values()])
        )

    def _start(
        self, graph: Path | bytes, entries: Mapping[str, str] | None, data_files: dict[str, Path]
    ) -> ort.InferenceSession:
        options = ort.SessionOptions()
        contents = {
            name: np.memmap(path, mode="c") for name, path in data_files.items() if path.stat().st_size
        }
        if contents:
            buffers = list(contents.values())
            options.add_external_initializers_from_files_in_memory(
                list(contents), buffers, list(map(len, buffers))
            )
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 4  # failures are raised, and need not be printed too
        # Shapes change at every step, so remembered memory plans would only pile up.
        options.enable_mem_pattern = False
        options.enable_cpu_mem_arena = self.keep_memory
        if not self.fuse:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_session_config_entry("session.disable_prepacking", "0" if self.pack_weights else "1")
        for key, value in (entries or {}).items():
            options.add_session_config_entry(key, value)
        device = self.device
        provider_options: dict[str, int] = {}
        missing: list[str] = []
        if device.kind == "cuda":
            provider_options = {"device_id": device.index, **cuda.PROVIDER_OPTIONS}
            missing = cuda.load_libraries()
        try:
            source = graph if isinstance(graph, bytes) else str(graph)
            with machine_failures():
                session = _Session(
                    source, options, [device.provider], [provider_options], enable_fallback=False
                )
        except (MemoryError, DeviceError):
            raise
        except Exception as error:  # ONNX Runtime's errors have no common base
            name = "a graph" if isinstance(graph, bytes) else graph
            raise FolderError(
                f"ONNX Runtime {ort.__version__} cannot load {name} on {device.kind}: {error}\n"
                "If the file is damaged, export or download the model again."
            ) from error
        if device.provider not in session.get_providers():
            lines = [f"CUDA device {device.index} could not be started.", *missing, cuda.REMEDY]
            raise DeviceError("\n".join(lines))
        return session

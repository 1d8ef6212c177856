"""One of another tool's graphs, open in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seq2onnx.errors import DeviceError, FolderError
from seq2onnx.runtime.foreign.dynamic_axes import with_dynamic_axes
from seq2onnx.runtime.foreign.graphs import DTYPES, MEMORY, Graph
from seq2onnx.runtime.foreign.plans import EXPORT_AGAIN
from seq2onnx.runtime.ort.sessions import SessionSettings

Array = NDArray[Any]

_KNOWN_INPUTS = {
    *("input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask"),
    *(MEMORY, "encoder_attention_mask", "use_cache_branch", "cache_position"),
}


class Session:
    def __init__(self, graph: Graph, folder: Path, settings: SessionSettings) -> None:
        self.graph, self._path = graph, folder / graph.name
        self._dtypes = _input_dtypes(graph, self._path)
        # The threads of one session would otherwise spin on the cores that the next one needs.
        entries = {"session.force_spinning_stop": "1"}
        data = {name: self._path.parent / name for name in graph.data_files}
        # fastT5 gives the lengths of the source and of the target one name, which makes them equal.
        if graph.frozen or not graph.has_named_caches:
            entries["session.model_external_initializers_file_folder_path"] = str(self._path.parent)
            self._session = settings.open(with_dynamic_axes(self._path, graph), entries, data)
        else:
            self._session = settings.open(self._path, entries, data)

    def run(self, outputs: Sequence[str], offered: Mapping[str, Array]) -> list[Array]:
        """Run the ONNX graph on those `offered` inputs that it declares, cast to its own types."""
        feed = {name: np.asarray(offered[name], dtype, "C") for name, dtype in self._dtypes.items()}
        try:
            return list(self._session.run(outputs, feed))
        except (MemoryError, DeviceError):
            raise
        except Exception as error:  # ONNX Runtime's errors have no common base
            cause = "Its lengths are fixed inside it. " if self.graph.frozen else ""
            raise FolderError(f"{self._path} failed to run: {error}\n{cause}{EXPORT_AGAIN}.") from error


def _input_dtypes(graph: Graph, path: Path) -> dict[str, str]:
    inputs = graph.inputs
    if unknown := inputs.keys() - _KNOWN_INPUTS - {value.name for value in graph.past}:
        raise FolderError(
            f"{path} has inputs that seq2onnx cannot fill: {', '.join(sorted(unknown))}. {EXPORT_AGAIN}."
        )
    for value in inputs.values():
        if value.element not in DTYPES:
            raise FolderError(
                f"{path} takes {value.name} in a type that NumPy lacks, such as bf16. {EXPORT_AGAIN}."
            )
    return {name: DTYPES[value.element] for name, value in inputs.items()}

"""Writes an ONNX external data file, one tensor at a time."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from seq2onnx.convert.graph.builder import onnx_type

_ALIGNMENT = 64


class DataFile:
    """An ONNX external data file, to which tensors are appended at aligned offsets."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.write_bytes(b"")

    def add(self, name: str, blocks: Iterable[NDArray[Any]]) -> ir.ExternalTensor:
        """Append a tensor that comes as blocks of rows, and return a reference to it for a graph."""
        with self.path.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset, rows = file.tell(), 0
            for block in blocks:
                file.write(np.ascontiguousarray(block).data)
                rows += len(block)
            length = file.tell() - offset
        return ir.ExternalTensor(
            self.path.name,
            offset,
            length,
            onnx_type(block.dtype),
            shape=ir.Shape((rows, *block.shape[1:])),
            name=name,
            base_dir=self.path.parent,
        )

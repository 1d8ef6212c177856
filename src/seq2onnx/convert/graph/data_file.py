"""Writes an ONNX external data file, one tensor at a time."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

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
        with self._aligned_end() as file:
            offset, rows = file.tell(), 0
            for block in blocks:
                file.write(np.ascontiguousarray(block).data)
                rows += len(block)
        return self._reference(name, offset, onnx_type(block.dtype), ir.Shape((rows, *block.shape[1:])))

    def copy(self, tensor: ir.ExternalTensor) -> ir.ExternalTensor:
        """Append a copy of another data file's tensor, and return an ONNX reference to the copy."""
        with self._aligned_end() as file:
            offset = file.tell()
            tensor.tofile(file)
        return self._reference(str(tensor.name), offset, tensor.dtype, tensor.shape)

    def _aligned_end(self) -> BinaryIO:
        file = self.path.open("r+b")
        file.write(bytes(-file.seek(0, os.SEEK_END) % _ALIGNMENT))
        return file

    def _reference(self, name: str, offset: int, dtype: ir.DataType, shape: ir.Shape) -> ir.ExternalTensor:
        """Return an ONNX reference to the tensor just written, from `offset` to the data file's end."""
        path, size = self.path, self.path.stat().st_size - offset
        return ir.ExternalTensor(path.name, offset, size, dtype, shape=shape, name=name, base_dir=path.parent)

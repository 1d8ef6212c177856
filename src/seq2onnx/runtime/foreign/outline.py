"""What an ONNX file declares: its inputs, outputs and nodes, and where its weights lie."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seq2onnx.errors import FolderError

# ONNX's numbers for the element types.
FLOAT, UINT8, INT8, INT32, INT64, BOOL, FLOAT16, DOUBLE, BFLOAT16 = 1, 2, 3, 6, 7, 9, 10, 11, 16
DTYPES = {
    FLOAT: "<f4",
    UINT8: "u1",
    INT8: "i1",
    INT32: "<i4",
    INT64: "<i8",
    BOOL: "?",
    FLOAT16: "<f2",
    DOUBLE: "<f8",
}
_BLOCK_ELEMENTS = 1 << 22


class GraphValue(NamedTuple):
    """An input or output of an ONNX graph, with its name, element type and declared shape."""

    name: str
    element: int
    shape: tuple[int | str, ...]  # a string is a free axis; empty when nothing is declared

    def size(self, axis: int) -> int | None:
        declared = self.shape[axis] if -len(self.shape) <= axis < len(self.shape) else None
        return declared if isinstance(declared, int) else None


class Node(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    settings: dict[str, int]  # the integer attributes


class Weight(NamedTuple):
    element: int
    shape: tuple[int, ...]
    location: str | None  # the external file, or None for the ONNX file itself
    offset: int | None  # None when the values are not stored as plain bytes


@dataclass
class Outline:
    path: Path
    ir_version: int = 0
    opset: int = 0
    inputs: dict[str, GraphValue] = field(default_factory=dict)
    outputs: dict[str, GraphValue] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)  # this and `weights` include those of subgraphs
    weights: dict[str, Weight] = field(default_factory=dict)
    data_files: dict[str, int] = field(default_factory=dict)  # by location: the size that the graph needs

    @property
    def total_bytes(self) -> int:
        return self.path.stat().st_size + sum(self.data_files.values())

    def blocks(self, matrix: Weight) -> Iterator[NDArray[Any]]:
        """Read a weight matrix from disk in blocks of an even number of rows, to keep memory use low."""
        assert matrix.offset is not None
        (rows, columns), dtype = matrix.shape, np.dtype(DTYPES[matrix.element])
        path = self.path if matrix.location is None else self.path.parent / matrix.location
        step = 2 * math.ceil(_BLOCK_ELEMENTS / max(2 * columns, 1))
        with path.open("rb") as file:
            file.seek(matrix.offset)
            for start in range(0, rows, step):
                count = min(step, rows - start)
                content = file.read(count * columns * dtype.itemsize)
                if len(content) < count * columns * dtype.itemsize:
                    raise FolderError(f"{path} is cut short. Copy or download it again.")
                yield np.frombuffer(content, dtype).reshape(count, columns)

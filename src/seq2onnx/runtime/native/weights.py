"""Reads a layout's weights into the engine's own memory, so that nothing depends on the files afterwards.

The kernels trust what they are given, so every size and offset is checked here. A fault is a ValueError.
"""

from __future__ import annotations

import math
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from seq2onnx.formats import layout
from seq2onnx.runtime.native import abi, packing
from seq2onnx.runtime.native.abi import INT4_RUN, PANEL
from seq2onnx.runtime.native.library import Kernels
from seq2onnx.runtime.protocol import Floats

_ARENA_BYTES = 1 << 25
_STRIP_BYTES = 1 << 19


def require(condition: object, fault: str) -> None:
    """Raise a ValueError that describes a fault in the layout, unless the condition holds."""
    if not condition:
        raise ValueError(fault)


class Weights:
    """Checks a model's weights, and packs them in the form that the C kernels read.

    `matrix` only checks and registers a matrix, and `load` then reads them all. With a `scratch` folder they
    go into a temporary file there, so that they need not fit in memory.
    """

    def __init__(self, files: Mapping[str, Path], kernels: Kernels, scratch: Path | None = None) -> None:
        self._files, self._kernels, self._scratch = files, kernels, scratch
        self._sizes = {name: path.stat().st_size for name, path in files.items()}
        self._matrices: dict[layout.Matrix, abi.Matrix] = {}
        self._jobs: dict[layout.Matrix, list[Callable[[], None]]] = {}
        self._free: NDArray[np.uint8] = np.zeros(0, np.uint8)
        self._lock = threading.Lock()

    def floats(self, array: layout.Array, *shape: int) -> Floats:
        """Read an array as float32, after checking that it has this shape."""
        self._check(array, shape, "float32", "float16")
        return self._read(array, 0, shape[0]).astype(np.float32, copy=False)

    def matrix(self, stored: layout.Matrix, inputs: int) -> abi.Matrix:
        """Check a matrix and return its C description, which has no values until `load` has run."""
        require(stored.inputs == inputs, f"a matrix has {stored.inputs} inputs where {inputs} reach it")
        if stored not in self._matrices:
            self._check_matrix(stored)
            self._matrices[stored] = abi.Matrix(inputs=inputs, outputs=stored.outputs)
            self._jobs[stored] = [lambda: self._pack(stored)]
        return self._matrices[stored]

    def add_sketch(self, stored: layout.Matrix, head: abi.Head) -> None:
        """Have `load` also make the low-precision copy of the output head that screens the vocabulary."""
        self._jobs[stored].append(lambda: packing.sketch_head(head, self._kernels, self._allocate))

    def arrange_by_output(self, stored: layout.Matrix) -> None:
        self._jobs[stored].append(lambda: packing.arrange_by_output(self._matrices[stored]))

    def load(self, threads: int) -> None:
        """Read and pack every registered matrix, on up to this many threads."""
        # The largest first, so that no thread ends on one.
        order = sorted(
            self._jobs, key=lambda stored: -stored.inputs * stored.outputs * len(self._jobs[stored])
        )

        def run_jobs(stored: layout.Matrix) -> None:
            for job in self._jobs[stored]:
                job()

        pool = ThreadPoolExecutor(min(threads, 8))
        try:
            list(pool.map(run_jobs, order))
        finally:
            pool.shutdown(cancel_futures=True)
        self._jobs.clear()

    def _check_matrix(self, stored: layout.Matrix) -> None:
        inputs, outputs, values = stored.inputs, stored.outputs, stored.values
        require(0 < inputs <= abi.MOST_INPUTS and 0 < outputs < 1 << 31, f"a matrix is {inputs} by {outputs}")
        shape = (outputs, inputs) if stored.is_by_output else (inputs, outputs)
        if stored.scales is None:
            self._check(values, shape, "float32", "float16")
        elif values.dtype == "uint8":
            blocks = -(-inputs // INT4_RUN)
            require(stored.is_by_output, "an int4 matrix is stored by input")
            self._check(values, (outputs, blocks, INT4_RUN // 2), "uint8")
            self._check(stored.scales, (outputs * blocks,), "float32")
        else:
            self._check(values, shape, "int8")
            self._check(stored.scales, (outputs,), "float32")

    def _check(self, array: layout.Array, shape: tuple[int, ...], *dtypes: str) -> None:
        found, wanted = f"{array.dtype} {list(array.shape)}", f"{' or '.join(dtypes)} {list(shape)}"
        require(
            array.shape == shape and array.dtype in dtypes and min(shape),
            f"a weight is {found}, not {wanted}",
        )
        require(array.file in self._sizes, f"the manifest lists no {array.file} file")
        end = array.offset + math.prod(shape) * np.dtype(array.dtype).itemsize
        require(
            end <= self._sizes[array.file], f"a weight lies past the end of {self._files[array.file].name}"
        )

    def _read(self, array: layout.Array, start: int, stop: int) -> NDArray[Any]:
        rows = np.empty((stop - start, *array.shape[1:]), array.dtype)
        with self._files[array.file].open("rb") as file:
            file.seek(array.offset + start * rows.strides[0], os.SEEK_SET)
            require(file.readinto(rows.data) == rows.nbytes, f"{file.name} was cut while it was being read")
        return rows

    def _strips(self, stored: layout.Matrix) -> Iterator[packing.Strip]:
        array, multiple = stored.values, PANEL if stored.is_by_output else 8
        row_bytes = math.prod(array.shape[1:]) * np.dtype(array.dtype).itemsize
        step = max(1, _STRIP_BYTES // (row_bytes * multiple)) * multiple
        for start in range(0, array.shape[0], step):
            rows = self._read(array, start, min(start + step, array.shape[0]))
            rows = rows.reshape(len(rows), -1)
            yield packing.Strip(0, start, rows.T) if stored.is_by_output else packing.Strip(start, 0, rows)

    def _pack(self, stored: layout.Matrix) -> None:
        matrix = self._matrices[stored]
        if stored.scales is None:
            packing.pack_floats(matrix, lambda: self._strips(stored), self._allocate)
            return
        scales = self._read(stored.scales, 0, stored.scales.shape[0])
        if stored.values.dtype == "int8":
            packing.pack_int8(matrix, self._strips(stored), scales, self._allocate)
        else:
            packing.pack_int4(
                matrix, self._strips(stored), scales.reshape(stored.outputs, -1), self._allocate
            )
        self._kernels.sum_weights(matrix)

    def _allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Allocate an aligned array out of large blocks, for which NumPy asks the system for huge pages."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        with self._lock:
            block = self._free if size <= len(self._free) else self._new_block(max(size, _ARENA_BYTES))
            rest = block[size + -size % 64 :]  # the next array starts on a cache line
            if block is self._free or len(rest) > len(self._free):
                self._free = rest
        return block[:size].view(dtype).reshape(shape)

    def _new_block(self, size: int) -> NDArray[np.uint8]:
        if self._scratch is None:
            block = np.zeros(size + 64, np.uint8)
            return block[-block.ctypes.data % 64 :]
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            if hasattr(os, "posix_fallocate"):  # so that a full disk is an error now, and not a crash later
                os.posix_fallocate(file.fileno(), 0, size)
            return np.asarray(np.memmap(file, np.uint8, "r+", shape=size))

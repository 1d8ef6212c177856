"""Tells the machine's failures from a graph's, by the text of ONNX Runtime's errors."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from seq2onnx.errors import DeviceError
from seq2onnx.runtime.ort.cuda import REMEDY

# From C++ on Unix and on Windows, then from ONNX Runtime's arena, CUDA, and cuBLAS or cuDNN.
_OUT_OF_MEMORY = re.compile(
    "bad_alloc|bad allocation|Failed to allocate memory|Available memory of|out of memory|_ALLOC_FAILED"
)
_CUDA = re.compile(r"(?:(?:CUDA|CUBLAS|CUDNN) failure|cuDNN is unavailable).*?(?= ; GPU=|$)", re.MULTILINE)


@contextmanager
def machine_failures() -> Iterator[None]:
    """Turn a lack of memory into a MemoryError, and trouble with CUDA into a DeviceError."""
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no common base
        if _OUT_OF_MEMORY.search(str(error)):
            message = "Out of memory. Try a smaller precision, fewer beams or shorter inputs."
            raise MemoryError(message) from error
        if found := _CUDA.search(str(error)):
            raise DeviceError(f"{found[0]}\n{REMEDY}") from error
        raise

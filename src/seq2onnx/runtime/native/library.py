"""Opens one compiled library of kernels, and starts the helper threads that its calls ask for."""

from __future__ import annotations

import ctypes
import os
import threading
from contextlib import suppress
from pathlib import Path

from seq2onnx.runtime.native import abi


class Kernels:
    """A loaded library of C kernels and its pool of helper threads, shared by all models in the process."""

    def __init__(self, path: Path) -> None:
        self._library = library = ctypes.CDLL(str(path))
        pointer = ctypes.c_void_p
        for name, arguments in {
            "run_program": [pointer, ctypes.c_int64, pointer],
            "help_forever": [],
            "forget_helpers": [],
            "sum_weights": [pointer],
            "sketch_matrix": [pointer] * 3,
        }.items():
            getattr(library, name).argtypes, getattr(library, name).restype = arguments, None
        self._helpers, self._lock = 0, threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_helpers)

    def supports(self, instruction_set: str) -> bool:
        """Tell whether the processor has an instruction set, and the operating system allows its use."""
        return instruction_set == "generic" or bool(self._library.supports(instruction_set.encode()))

    def run(self, operations: ctypes.Array[abi.Operation], call: abi.Call, helpers: int = 0) -> None:
        """Run a list of kernel operations with the GIL released, once the pool has enough helper threads."""
        if self._helpers < helpers:
            self._start_helpers(helpers)
        self._library.run_program(operations, len(operations), ctypes.addressof(call))

    def sum_weights(self, matrix: abi.Matrix) -> None:
        """Store a packed integer matrix's weight sum for each output, to cancel an input's zero point."""
        self._library.sum_weights(abi.address_of(matrix))

    def sketch_matrix(self, *arguments: object) -> None:
        """Make a low-precision copy of a matrix. kernels/program.h describes the arguments."""
        self._library.sketch_matrix(*map(abi.address_of, arguments))

    def _start_helpers(self, count: int) -> None:
        # A helper never returns to Python, so it sleeps and wakes without the GIL.
        # No thread can start while Python exits, and the caller then does all the work.
        with self._lock, suppress(RuntimeError):
            while self._helpers < count:
                threading.Thread(None, self._library.help_forever, "seq2onnx-kernels", daemon=True).start()
                self._helpers += 1

    def _forget_helpers(self) -> None:
        self._library.forget_helpers()
        self._helpers, self._lock = 0, threading.Lock()

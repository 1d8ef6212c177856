"""Loads the kernels for this processor, and lends helper threads to their calls."""

from __future__ import annotations

import ctypes
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from seq2onnx.errors import OptionError
from seq2onnx.runtime.native import abi, build

_MOST_HELPERS = 1024


class Kernels:
    """One library, and its pool of helper threads, which every model in the process shares."""

    def __init__(self, path: Path) -> None:
        self._library = library = ctypes.CDLL(str(path))
        pointer = ctypes.c_void_p
        for name, arguments in {
            "run_program": [pointer, ctypes.c_int64, pointer],
            "help_others": [],
            "forget_others": [],
            "sum_weights": [pointer],
            "sketch_matrix": [pointer] * 4,
        }.items():
            getattr(library, name).argtypes, getattr(library, name).restype = arguments, None
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def supports(self, instruction_set: str) -> bool:
        return instruction_set == "generic" or bool(self._library.supports(instruction_set.encode()))

    def run(self, operations: ctypes.Array[abi.Operation], call: abi.Call, helpers: int = 0) -> None:
        """Run a program with up to so many helper threads, which stay awake while calls keep coming."""
        if len(self._awake) < helpers:
            self._wake(helpers)
        self._library.run_program(operations, len(operations), ctypes.addressof(call))

    def sum_weights(self, matrix: abi.Matrix) -> None:
        self._library.sum_weights(abi.address_of(matrix))

    def sketch_matrix(self, *arguments: object) -> None:
        self._library.sketch_matrix(*map(abi.address_of, arguments))

    def _wake(self, helpers: int) -> None:
        # No thread can start while Python exits, and the caller then does all the work.
        with self._lock, suppress(RuntimeError):
            for _ in range(helpers - len(self._awake)):
                helper = self._pool.submit(self._library.help_others)
                self._awake.add(helper)
                helper.add_done_callback(self._awake.discard)

    def _start_afresh(self) -> None:
        self._library.forget_others()
        self._pool = ThreadPoolExecutor(_MOST_HELPERS, "seq2onnx-kernels")
        self._awake: set[Future[None]] = set()
        self._lock = threading.Lock()


def load_kernels() -> Kernels:
    """Load the fastest kernels that the processor runs and SEQ2ONNX_ISA allows, or raise OSError."""
    return _open(best_instruction_set())


def best_instruction_set() -> str:
    names = list(build.instruction_sets(build.this_platform()))
    cap = os.environ.get("SEQ2ONNX_ISA", "").strip().lower() or names[-1]
    if cap not in names:
        raise OptionError(f"SEQ2ONNX_ISA is {cap!r}. On this processor, choose from {', '.join(names)}.")
    return next(filter(_open("generic").supports, reversed(names[: names.index(cap) + 1])))


@cache
def _open(instruction_set: str) -> Kernels:
    return Kernels(build.LIBRARIES / build.library_name(build.this_platform(), instruction_set))

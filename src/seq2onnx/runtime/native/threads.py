"""Shares a model's threads between the calls that run at the same time."""

from __future__ import annotations

import math
import os
import time
from threading import get_ident

from seq2onnx.runtime.native import abi
from seq2onnx.runtime.native.library import Kernels
from seq2onnx.runtime.native.programs import Operations

# A caller keeps its share for this long after a call, which covers the Python between two steps.
_SECONDS_KEPT = 0.02


class Threads:
    """Divides a model's threads among concurrent calls to the C kernels. An idle caller loses its share."""

    def __init__(self, kernels: Kernels, count: int) -> None:
        self._kernels, self.count = kernels, count
        self._at_once = min(count, os.cpu_count() or count)  # more would only take turns
        self._kept_until: dict[int, float] = {}  # by calling thread

    def run(self, operations: Operations, call: abi.Call, most: int, interruptible: bool = False) -> None:
        """Run a list of kernel operations on the caller's share of the threads, up to a given number.

        An interruptible program takes many calls, because Python sees Ctrl-C only between them.
        """
        caller, kept_until = get_ident(), self._kept_until
        for part in [(abi.Operation * 1)(each) for each in operations] if interruptible else [operations]:
            kept_until[caller] = math.inf
            try:
                callers = self._count_callers() if len(kept_until) > 1 else 1
                call.threads = max(1, min(most, round(self._at_once / callers)))
                self._kernels.run(part, call, min(self._at_once - 1, callers * (call.threads - 1)))
            finally:
                kept_until[caller] = time.monotonic() + _SECONDS_KEPT

    def share(self, callers: dict[int, float]) -> None:
        """Take turns with other models on one set of threads. Give each of them the same empty dict."""
        self._kept_until = callers

    def leave(self) -> None:
        """Release the calling thread's share of the kernel threads, so that other callers get it at once."""
        self._kept_until.pop(get_ident(), None)

    def _count_callers(self) -> int:
        now = time.monotonic()
        for caller, until in self._kept_until.copy().items():
            if until < now:  # if it has just come back, it is only left uncounted for one call
                self._kept_until.pop(caller, None)
        return max(1, len(self._kept_until))

"""Shares a model's threads between the batches that run at the same time."""

from __future__ import annotations

import weakref

from seq2onnx.runtime.native import abi
from seq2onnx.runtime.native.library import Kernels
from seq2onnx.runtime.native.programs import Operations


class Threads:
    """Runs programs, each on its caller's share of `count` threads."""

    def __init__(self, kernels: Kernels, count: int) -> None:
        self._kernels, self.count = kernels, count
        self.batches: weakref.WeakSet[object] = weakref.WeakSet()  # those that have sources

    def run(self, operations: Operations, call: abi.Call, interruptible: bool = False) -> None:
        """Run a program. An interruptible one takes many calls, as Python sees Ctrl-C only between them."""
        for part in [(abi.Operation * 1)(each) for each in operations] if interruptible else [operations]:
            callers = max(1, len(self.batches))
            call.threads = max(1, -(-self.count // callers))
            self._kernels.run(part, call, self.count - callers)

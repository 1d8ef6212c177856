"""How large each product's inputs and outputs get on a little text."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from seq2onnx.reference import Forward, Texts
from seq2onnx.spec import Linear, Spec
from seq2onnx.tensor import Floats

_TEXTS_PER_PASS = 32


@dataclass
class Ranges:
    largest: Floats  # by input channel
    square_sums: Floats
    rows: int
    largest_output: float

    @property
    def mean_square(self) -> Floats:
        return self.square_sums / np.float32(self.rows)


Statistics = dict[Linear, Ranges]


def calibrate(spec: Spec, sources: Texts, fed: Texts) -> Statistics:
    statistics: Statistics = {}

    def observe(linear: Linear, x: Floats, y: Floats) -> None:
        zeros = np.zeros(x.shape[1], np.float32)
        ranges = statistics.setdefault(linear, Ranges(zeros, zeros.copy(), 0, 0.0))
        ranges.largest = np.maximum(ranges.largest, np.abs(x).max(axis=0))
        ranges.square_sums += np.square(x).sum(axis=0)
        ranges.rows += len(x)
        ranges.largest_output = max(ranges.largest_output, float(np.abs(y).max(initial=0)))

    forward = Forward(spec, observe)
    for start in range(0, len(sources), _TEXTS_PER_PASS):
        part = slice(start, start + _TEXTS_PER_PASS)
        # The head's own product is the costliest, and only its input matters.
        observe(spec.head, forward.head_input(sources[part], fed[part]), np.zeros(0, np.float32))
    return statistics

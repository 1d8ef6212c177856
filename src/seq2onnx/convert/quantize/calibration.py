"""Measures the range of each matmul's inputs and outputs on calibration text, for quantization."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from seq2onnx.convert.reference import Forward, Texts
from seq2onnx.convert.spec import Linear, Spec
from seq2onnx.convert.tensor import Floats

_TEXTS_PER_PASS = 32


@dataclass
class Ranges:
    """Accumulates the statistics of one matmul's inputs and outputs over the calibration text."""

    largest: Floats  # by input channel
    sums: Floats
    square_sums: Floats
    share_sums: Floats  # of squares, each relative to its own row's mean
    largest_output: float = 0.0
    rows: int = 0


Statistics = dict[Linear, Ranges]


def calibrate(spec: Spec, sources: Texts, decoder_ids: Texts) -> Statistics:
    """Run the NumPy model on sources and their decoder inputs, and return each linear layer's statistics."""
    statistics: Statistics = {}

    def observe(linear: Linear, x: Floats, y: Floats) -> None:
        if linear not in statistics:
            largest, sums, square_sums, share_sums = np.zeros((4, x.shape[1]), np.float32)
            statistics[linear] = Ranges(largest, sums, square_sums, share_sums)
        ranges, squares = statistics[linear], np.square(x)
        ranges.largest = np.maximum(ranges.largest, np.abs(x).max(axis=0))
        ranges.sums += x.sum(axis=0)
        ranges.square_sums += squares.sum(axis=0)
        ranges.share_sums += 1 / (squares.mean(axis=1) + np.float32(1e-20)) @ squares
        ranges.rows += len(x)
        ranges.largest_output = float(np.maximum(ranges.largest_output, np.abs(y).max()))

    forward = Forward(spec, observe)
    for start in range(0, len(sources), _TEXTS_PER_PASS):
        part = slice(start, start + _TEXTS_PER_PASS)
        # The head's own matmul is the costliest, and only its input matters.
        observe(spec.head, forward.head_input(sources[part], decoder_ids[part]), np.zeros((1, 1), np.float32))
    return statistics

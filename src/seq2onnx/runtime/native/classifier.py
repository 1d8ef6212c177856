"""Runs a model with a classification head on the native engine."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from seq2onnx.runtime.native.engine import NativeEngine
from seq2onnx.runtime.native.weights import Weights
from seq2onnx.runtime.ort.arrays import padded
from seq2onnx.runtime.protocol import ALL_LOGITS, Floats


class NativeClassifier(NativeEngine):
    """A classifier on our C kernels. They stop at the head's tanh, and NumPy applies the small last layer."""

    def classify(self, sources: Sequence[Sequence[int]]) -> Floats:
        assert self.layout.classifier
        tokens, mask = padded([self.layout.classifier.decoder_ids(source) for source in sources])
        batch = self.open(1)
        batch.add(sources)
        states = batch.step(tokens, ALL_LOGITS).values.reshape(*tokens.shape, -1)
        self.threads.leave()
        pooled = states[np.arange(len(states)), mask.sum(axis=1) - 1]
        logits: Floats = pooled @ self._weight.T + self._bias
        return logits

    def _load(self, weights: Weights, threads: int) -> None:
        output = self.layout.classifier and self.layout.classifier.output
        if not (output and output.bias):
            raise ValueError("it has no classification head")
        self._weight = weights.floats(
            output.weight.values, output.weight.outputs, self.layout.head.weight.outputs
        )
        self._bias = weights.floats(output.bias, output.weight.outputs)
        super()._load(weights, threads)

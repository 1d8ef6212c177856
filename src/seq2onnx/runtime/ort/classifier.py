"""Runs a classifier's one graph in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from seq2onnx.runtime.ort.arrays import padded
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.protocol import Batch, Floats, Limits


class GraphClassifier:
    """A classifier on the graph that other runtimes load too."""

    name = "onnxruntime"

    def __init__(self, graph: Path, data: Path, limits: Limits, settings: SessionSettings) -> None:
        self.limits, self._session = limits, settings.open(graph, None, {data.name: data})

    def classify(self, sources: Sequence[Sequence[int]]) -> Floats:
        ids, mask = padded(sources)
        logits: Floats = self._session.run(["logits"], {"input_ids": ids, "attention_mask": mask})[0]
        return logits

    def workers(self, lengths: Sequence[int], beam_size: int) -> int:
        return 1

    def open(self, beam_size: int) -> Batch:
        raise TypeError("A classifier's graph has no decoding steps.")

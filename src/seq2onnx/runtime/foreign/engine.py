"""The engine over another tool's graphs, and over the portable pair of our own exports."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from seq2onnx.errors import FolderError
from seq2onnx.formats.families import is_t5
from seq2onnx.formats.json_files import Json
from seq2onnx.runtime.foreign.batches import CachedBatch, Parts, PrefixBatch, caches_connect
from seq2onnx.runtime.foreign.heads import TiedHead
from seq2onnx.runtime.foreign.plans import EXPORT_AGAIN, Plan
from seq2onnx.runtime.foreign.sessions import Array, Session
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.protocol import ALL_LOGITS, Limits

# How far logits may move, as a share of their range, when the same tokens are fed at another length.
_DYNAMIC_AXES_TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2, "int8": 0.15, "int4": 0.15}


class ForeignEngine:
    name = "onnxruntime"

    def __init__(
        self, plan: Plan, folder: Path, config: Json, settings: SessionSettings, limits: Limits | None = None
    ) -> None:
        self.plan, self._path = plan, folder / plan.decoder.name
        if plan.has_cache and not caches_connect(plan.decoder, plan.later or plan.decoder):
            raise FolderError(
                f"{self._path} does not return the caches that the next step needs. {EXPORT_AGAIN}."
            )
        first = Session(plan.decoder, folder, settings)
        self._parts = Parts(
            Session(plan.encoder, folder, settings) if plan.encoder else None,
            first,
            Session(plan.later, folder, settings) if plan.later else first if plan.has_cache else None,
            TiedHead.read(plan.decoder, config) if plan.decoder.is_headless else None,
        )
        if any(graph.frozen for graph in plan.graphs):
            self._check_dynamic_axes()
        self.limits = limits or self._limits(config)

    def workers(self, lengths: Sequence[int], beam_size: int) -> int:
        return 1

    def open(self, beam_size: int) -> PrefixBatch:
        return (CachedBatch if self.plan.has_cache else PrefixBatch)(self._parts, beam_size)

    def _limits(self, config: Json) -> Limits:
        decoder = self.plan.decoder
        declared = None if decoder.is_headless else decoder.result.size(-1)
        target = declared or self._probe(1, 1).shape[-1]
        table = (self.plan.encoder or decoder).embedding("input_ids")
        positions = None if is_t5(config) else config.get("max_position_embeddings")
        return Limits(table.shape[0] if table else target, target, positions, positions)

    def _probe(self, rows: int, length: int) -> Array:
        batch = self.open(rows)
        batch.add([[3, 4, 5]])
        return batch.step(np.tile(np.arange(3, 3 + length), (rows, 1)), ALL_LOGITS).values

    def _check_dynamic_axes(self) -> None:
        """Refuse a graph exported with fixed sizes if its results change at another batch size and length.

        Usually only the declaration is fixed, but tracing can also bake a length into the nodes.
        """
        short, long = self._probe(1, 1), self._probe(2, 4)
        tolerance = _DYNAMIC_AXES_TOLERANCE[self.plan.precision] * np.ptp(short)
        if len(long) != 8 or np.abs(long[0] - short[0]).max() > tolerance:
            raise FolderError(
                f"{self._path} was traced at one length and gives wrong results at others. {EXPORT_AGAIN}."
            )

"""The engine over another tool's graphs, and over the portable pair of our own exports."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from seq2onnx.errors import FolderError
from seq2onnx.formats.families import family_of, is_t5
from seq2onnx.formats.json_files import Json
from seq2onnx.runtime.foreign.batches import Array, CachedBatch, Parts, PrefixBatch, Session, caches_connect
from seq2onnx.runtime.foreign.graphs import FLOAT, FLOAT16, Graph
from seq2onnx.runtime.foreign.plans import EXPORT_AGAIN, Plan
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
            _tied_head(plan.decoder, config) if plan.decoder.is_headless else None,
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


def _tied_head(graph: Graph, config: Json) -> Callable[[Array], Array]:
    """Return the output head of a graph that was exported without one, made from its embedding."""
    stored = graph.embedding(graph.tokens)
    assert stored is not None
    table, row = np.empty(stored.shape, np.float32), 0  # [vocabulary, hidden_size]
    for block in graph.blocks(stored):
        table[row : row + len(block)] = block
        row += len(block)
    scale = np.float32(stored.shape[1] ** -0.5 if is_t5(config) else 1.0)

    def head(states: Array) -> Array:
        flat = states.reshape(-1, states.shape[-1]).astype(np.float32) * scale
        logits: Array = (flat @ table.T).reshape(*states.shape[:-1], -1)
        return logits

    return head


def why_head_is_lost(graph: Graph, config: Json) -> str | None:
    """Say why a graph's embedding cannot replace its missing output head, or return None if it can."""
    family = family_of(config)
    if family is None:
        return f"how the head of model type {config.get('model_type')!r} uses the embedding is not known"
    if not family.is_tied(config):
        return "the head is not tied to the embedding, so its weights are only in the checkpoint"
    if config.get("scale_decoder_outputs") is False:  # Transformers 5 says "tied" of every T5
        return "scale_decoder_outputs is false, which marks a head that is not tied to the embedding"
    if family.logits_bias == "trained":
        return f"{family.name}'s head adds a bias, which is only in the checkpoint"
    table = graph.embedding(graph.tokens)
    if table is None or table.offset is None or table.element not in (FLOAT, FLOAT16):
        return "the graph holds no unquantized embedding to use as the head"
    if config.get("vocab_size", table.shape[0]) != table.shape[0]:
        return f"the config's vocabulary of {config['vocab_size']} is not the graph's {table.shape[0]}"
    return None

"""The output head of a graph exported without one, where the embedding can stand in for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seq2onnx.formats.families import family_of, is_t5
from seq2onnx.formats.json_files import Json
from seq2onnx.runtime.foreign.graphs import FLOAT, FLOAT16, Graph


@dataclass(frozen=True)
class TiedHead:
    table: NDArray[np.float32]  # [vocabulary, hidden_size]
    scale: float

    @classmethod
    def read(cls, graph: Graph, config: Json) -> TiedHead:
        stored = graph.embedding(graph.tokens)
        assert stored is not None
        table, row = np.empty(stored.shape, np.float32), 0
        for block in graph.blocks(stored):
            table[row : row + len(block)] = block
            row += len(block)
        return cls(table, stored.shape[1] ** -0.5 if is_t5(config) else 1.0)

    def __call__(self, states: NDArray[Any]) -> NDArray[np.float32]:
        flat = states.reshape(-1, states.shape[-1]).astype(np.float32) * np.float32(self.scale)
        logits: NDArray[np.float32] = (flat @ self.table.T).reshape(*states.shape[:-1], -1)
        return logits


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

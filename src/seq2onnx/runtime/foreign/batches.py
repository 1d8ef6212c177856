"""Decoding with another tool's graphs. All rows are at one position, so sources join only an empty batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from seq2onnx.runtime.foreign.graphs import MEMORY, Graph
from seq2onnx.runtime.foreign.heads import TiedHead
from seq2onnx.runtime.foreign.sessions import Array, Session
from seq2onnx.runtime.ort.arrays import padded, rows_of, sources_for_cpu
from seq2onnx.runtime.protocol import Ids, Logits, Need, whole_rows

# Without a cache, a step returns logits for the whole prefix of every row.
_CACHELESS_ROWS = 8


@dataclass(frozen=True)
class Parts:
    encoder: Session | None
    first: Session
    later: Session | None  # None without a cache; for a merged decoder, the same as `first`
    head: TiedHead | None

    @property
    def masks_padding(self) -> bool:
        masks = {"attention_mask", "encoder_attention_mask"}
        sessions = filter(None, (self.encoder, self.first, self.later))
        return all(masks & session.graph.inputs.keys() for session in sessions)


class PrefixBatch:
    """A batch for a decoder graph with no KV cache, which is fed all its earlier tokens at every step."""

    def __init__(self, parts: Parts, beam_size: int) -> None:
        self._parts, self._beam_size = parts, beam_size
        self._source: dict[str, Array] = {}  # inputs that stay the same from step to step
        self._decoder_ids: Ids = np.zeros((0, 0), np.int64)

    def room(self, lengths: Sequence[int]) -> int:
        if len(self._decoder_ids):
            return 0
        if not self._parts.masks_padding:
            lengths = list(takewhile(lambda length: length == lengths[0], lengths))
        if self._parts.later is None:
            lengths = lengths[: max(1, _CACHELESS_ROWS // self._beam_size)]
        return sources_for_cpu(lengths, self._beam_size)

    def add(self, sources: Sequence[Sequence[int]]) -> None:
        ids, mask = padded(sources)
        source: dict[str, Array] = {"input_ids": ids, "attention_mask": mask}
        if encoder := self._parts.encoder:
            (memory,) = encoder.run([encoder.graph.result.name], source)
            source = {MEMORY: memory, "attention_mask": mask}
        self._source = {name: array.repeat(self._beam_size, axis=0) for name, array in source.items()}
        self._decoder_ids = np.zeros((len(sources) * self._beam_size, 0), np.int64)

    def step(self, tokens: Ids, need: Need) -> Logits:
        states = self._advance(tokens)
        return whole_rows(self._parts.head(states) if self._parts.head else states, need)

    def reorder(self, parents: Ids) -> None:
        self._decoder_ids = self._decoder_ids[parents]

    def keep(self, sources: Ids) -> None:
        rows = rows_of(sources, self._beam_size)
        self._decoder_ids = self._decoder_ids[rows]
        self._source = {name: array[rows] for name, array in self._source.items()}

    def rewind(self, count: int) -> None:
        self._decoder_ids = self._decoder_ids[:, : self._decoder_ids.shape[1] - count]

    def _advance(self, tokens: Ids) -> Array:
        self._decoder_ids = np.concatenate([self._decoder_ids, tokens], axis=1)
        session = self._parts.first
        (states,) = session.run([session.graph.result.name], self._offer(session.graph, self._decoder_ids))
        return states[:, -tokens.shape[1] :]

    def _offer(self, graph: Graph, tokens: Ids) -> dict[str, Array]:
        """Build every input that a decoder graph might declare, for a step that feeds it `tokens`."""
        length, decoder_mask = self._decoder_ids.shape[1], np.ones_like(self._decoder_ids)
        offer = self._source | {
            graph.tokens: tokens,
            "encoder_attention_mask": self._source["attention_mask"],
            "decoder_attention_mask": decoder_mask,
            "cache_position": np.arange(length - tokens.shape[1], length),
            "use_cache_branch": np.array([length > tokens.shape[1]]),
        }
        if "encoder_attention_mask" in graph.inputs:
            offer["attention_mask"] = decoder_mask
        return offer


class CachedBatch(PrefixBatch):
    """A batch for another tool's decoder graph that takes a KV cache.

    The cross-attention cache comes from the first step: later steps return placeholders, or nothing.
    """

    def __init__(self, parts: Parts, beam_size: int) -> None:
        super().__init__(parts, beam_size)
        assert parts.later is not None
        self._later = parts.later
        self._self_kv: dict[str, Array] = {}  # by input name
        self._first_outputs = _feeders(parts.first.graph, self._later.graph)
        later_outputs = _feeders(self._later.graph, self._later.graph)
        self._self_kv_outputs = {name: later_outputs[name] for name in _self_kv_inputs(self._later.graph)}

    def reorder(self, parents: Ids) -> None:
        # Beams share most of their tokens, so only the rows and the positions that differ are copied.
        rows, positions = (self._decoder_ids != self._decoder_ids[parents]).nonzero()
        super().reorder(parents)
        if len(rows):
            rows, start = np.unique(rows), positions.min()
            for cache in self._self_kv.values():
                cache[rows, :, start:] = cache[parents[rows], :, start:]

    def keep(self, sources: Ids) -> None:
        super().keep(sources)
        rows = rows_of(sources, self._beam_size)
        self._self_kv = {name: cache[rows] for name, cache in self._self_kv.items()}

    def rewind(self, count: int) -> None:
        super().rewind(count)
        self._self_kv = {
            name: cache[:, :, : self._decoder_ids.shape[1]] for name, cache in self._self_kv.items()
        }

    def _advance(self, tokens: Ids) -> Array:
        if self._decoder_ids.shape[1] == 0:
            return self._start(tokens)
        # These graphs were traced with one new token, and may have lost the mask that several would need.
        steps = [self._continue(tokens[:, index, None]) for index in range(tokens.shape[1])]
        return steps[0] if len(steps) == 1 else np.concatenate(steps, axis=1)

    def _start(self, tokens: Ids) -> Array:
        self._decoder_ids, graph = tokens.copy(), self._parts.first.graph
        empty = {p.name: np.zeros((len(tokens), p.size(1) or 1, 0, p.size(3) or 1)) for p in graph.past}
        outputs = [graph.result.name, *self._first_outputs.values()]
        states, *caches = self._parts.first.run(outputs, self._offer(graph, tokens) | empty)
        for name, cache in zip(self._first_outputs, caches, strict=True):
            (self._self_kv if name in self._self_kv_outputs else self._source)[name] = cache
        return states

    def _continue(self, token: Ids) -> Array:
        self._decoder_ids, graph = np.concatenate([self._decoder_ids, token], axis=1), self._later.graph
        outputs = [graph.result.name, *self._self_kv_outputs.values()]
        states, *caches = self._later.run(outputs, self._offer(graph, token) | self._self_kv)
        self._self_kv = dict(zip(self._self_kv_outputs, caches, strict=True))
        return states


def _feeders(giver: Graph, taker: Graph) -> dict[str, str]:
    """Map each KV cache input of the graph `taker` to the output of the graph `giver` that feeds it."""
    inputs, outputs = ([value.name for value in values] for values in (taker.past, giver.present))
    if not (giver.has_named_caches and taker.has_named_caches):
        return dict(zip(inputs, outputs, strict=False))
    by_ending = {name.partition(".")[2]: name for name in outputs}
    return {name: by_ending[end] for name in inputs if (end := name.partition(".")[2]) in by_ending}


def _self_kv_inputs(graph: Graph) -> list[str]:
    if graph.has_named_caches:
        return [value.name for value in graph.past if ".encoder." not in value.name]
    return [value.name for index, value in enumerate(graph.past) if index % 4 < 2]


def caches_connect(first: Graph, later: Graph) -> bool:
    """Tell whether every KV cache input of the decoder graph `later` has an output to feed it."""
    fed_again = _feeders(later, later).keys() >= set(_self_kv_inputs(later))
    return fed_again and len(_feeders(first, later)) == len(later.past)

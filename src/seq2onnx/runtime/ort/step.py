"""Decodes with an export's step graph, which keeps the KV cache and the logits on the device.

`convert/graph/step.py` describes the graph's inputs and outputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seq2onnx.formats.manifest import Graphs, Shapes
from seq2onnx.runtime.ort import cuda
from seq2onnx.runtime.ort.arrays import padded, rows_of, sources_for_cpu, sources_within
from seq2onnx.runtime.ort.binding import Binding, Input
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.protocol import MOST_NAMED, Floats, Ids, Limits, Logits, Need

_NO_IDS = np.zeros(0, np.int64)
# The cap on a GPU batch's bytes keeps every tensor under the 2 ** 31 elements that CUDA's kernels can index.
_MOST_GPU_BYTES, _MOST_GPU_ROWS = 16 << 30, 512
# A GPU batch leaves room for outputs twice as long as their sources, within these bounds.
_SHORTEST_OUTPUT, _LONGEST_OUTPUT = 64, 512


class StepEngine:
    """An engine over an export's encoder, prefill graph and step graph."""

    name = "onnxruntime"

    def __init__(self, folder: Path, graphs: Graphs, shapes: Shapes, settings: SessionSettings) -> None:
        assert graphs.prefill and graphs.step
        self.limits, self._shapes, self.device = Limits.of(shapes), shapes, settings.device
        encoder_data, decoder_data = ({Path(name).name: folder / name} for name in graphs.data_files)
        # These threads would otherwise spin on the cores that the step needs.
        no_spinning = {"session.force_spinning_stop": "1"}
        self.encoder = settings.open(folder / graphs.encoder, no_spinning, encoder_data)
        self.prefill = settings.open(folder / graphs.prefill, no_spinning, decoder_data)
        self.step = settings.open(folder / graphs.step, None, decoder_data)

        self.cross_names = [value.name for value in self.prefill.get_outputs()]
        self.self_names = [name.replace("cross", "self") for name in self.cross_names]
        first = self.prefill.get_outputs()[0]
        _, heads, _, size = first.shape
        self.empty_cache = np.zeros((1, heads, 0, size), np.float16 if "16" in first.type else np.float32)
        self._token_bytes: int = len(self.self_names) * heads * size * self.empty_cache.itemsize
        self.gpu_budget: int | None = None  # in bytes, for one batch
        if self.device.kind == "cuda":
            self.gpu_budget = min(cuda.free_memory(self.device.index) // 2, _MOST_GPU_BYTES)

    def workers(self, lengths: Sequence[int], beam_size: int) -> int:
        return 1

    def open(self, beam_size: int) -> StepBatch:
        return StepBatch(self, beam_size)

    def batch_size(self, lengths: Sequence[int], beam_size: int) -> int:
        """Count how many of the first sources fit in one batch."""
        if self.gpu_budget is None:
            return sources_for_cpu(lengths, beam_size)
        lengths = lengths[: max(1, _MOST_GPU_ROWS // beam_size)]
        return sources_within(self.gpu_budget, lengths, partial(self._source_bytes, beam_size))

    def _source_bytes(self, beam_size: int, length: int) -> int:
        """Estimate the most device memory that a source of this length takes."""
        shapes, keys = self._shapes, beam_size * min(max(2 * length, _SHORTEST_OUTPUT), _LONGEST_OUTPUT)
        # While sources leave, a step holds the old, the grown and the kept cache.
        caches = (2 * length + 3 * keys) * self._token_bytes
        attention = shapes.heads * (length * length + beam_size * keys)
        floats = attention + 8 * length * shapes.width + beam_size * shapes.target_vocabulary
        return caches + 3 * 4 * floats  # about three such arrays are alive at once


class StepBatch:
    """A batch on the step graph. All rows are at one position, so sources join only an empty one."""

    _binding: Binding | None
    _cache: dict[str, Input]  # by input name
    _mask: Ids  # for each source in the cache, where a finished one stays for one more step
    _sources: Ids  # where the unfinished ones are in the cache
    _key_positions: Ids  # of a source's self-attention keys, which come from all its beams
    _ancestors: NDArray[np.bool_]  # which of those keys each row sees
    _length: int
    _placement: _Placement | None  # None when it has to be worked out again

    def __init__(self, engine: StepEngine, beam_size: int) -> None:
        self._engine, self._beam_size, self._sources = engine, beam_size, _NO_IDS

    def room(self, lengths: Sequence[int]) -> int:
        return 0 if len(self._sources) else self._engine.batch_size(lengths, self._beam_size)

    def add(self, sources: Sequence[Sequence[int]]) -> None:
        engine, (ids, self._mask) = self._engine, padded(sources)
        feed = {"input_ids": ids, "attention_mask": self._mask}
        (memory,) = Binding(engine.encoder, engine.device).run(feed, ["last_hidden_state"])
        cross = Binding(engine.prefill, engine.device).run({"memory": memory}, engine.cross_names)
        self._cache = dict(zip(engine.cross_names, cross, strict=True))
        self._cache |= dict.fromkeys(engine.self_names, engine.empty_cache.repeat(len(ids), axis=0))
        self._binding, self._placement = Binding(engine.step, engine.device), None
        self._sources, self._key_positions, self._length = np.arange(len(ids), dtype=np.int64), _NO_IDS, 0
        self._ancestors = np.zeros((len(ids) * self._beam_size, 0), bool)

    def step(self, tokens: Ids, need: Need) -> Logits:
        vocabulary, named = self._engine.limits.target_vocabulary, need.named
        most = min(MOST_NAMED, vocabulary - 1 - (0 if named is None else named.shape[1]))
        top_k = need.top_k if need.top_k <= most else 0
        inputs = self._append(tokens) | _request(tokens.size, top_k, need.logsumexp)
        wanted = ["best_logits", "best_tokens", "sums"] if top_k else ["logits"]
        if top_k and named is not None:
            inputs["named"] = np.column_stack([(named >= 0).nonzero()[0], named[named >= 0]])
            wanted.append("named_logits")
        found = self._run(inputs, [*wanted, "logsumexp"] if need.logsumexp else wanted)
        unnamed = found["logsumexp"][:, 0] if need.logsumexp else None
        if not top_k:
            return Logits(found["logits"], unnamed)
        values = np.where(np.isnan(found["sums"]), found["sums"], found["best_logits"])
        # A faulty device may return any bytes, and these ids will be used as indices.
        best = Logits(values, unnamed, found["best_tokens"] % vocabulary, unnamed)
        return best if named is None else _with_named(best, named, found["named_logits"])

    def reorder(self, parents: Ids) -> None:
        rows = rows_of(self._sources, self._beam_size)
        self._ancestors[rows] = self._ancestors[rows[parents]]

    def keep(self, sources: Ids) -> None:
        self._sources, self._placement = self._sources[sources], None
        if not len(sources):  # a long-lived batch gives its memory back
            self._cache, self._binding = {}, None

    def rewind(self, count: int) -> None:
        self._length -= count
        self._ancestors &= self._key_positions < self._length

    def _place(self, count: int) -> _Placement:
        """Work out the part of a step's inputs that changes only with the sources or the number of tokens."""
        rows, queries = rows_of(self._sources, self._beam_size), self._beam_size * count
        # Among the new keys, a beam sees only its own, and one of several tokens sees those up to itself.
        sees = np.eye(queries, dtype=bool) if count == 1 else np.tri(count, dtype=bool)
        offsets = np.arange(queries, dtype=np.int64) % count
        return _Placement(count, rows, rows_of(rows, count), offsets, np.tile(sees, (len(self._mask), 1)))

    def _append(self, tokens: Ids) -> dict[str, Input]:
        """Record the new tokens' keys, and return the inputs that place the tokens in the batch."""
        count = tokens.shape[1]
        if self._placement is None or self._placement.new_tokens != count:
            self._placement = self._place(count)
        _, rows, scored, offsets, sees = self._placement
        fed = np.zeros((len(self._ancestors), count), np.int64)
        fed[rows] = tokens
        visible = np.concatenate([self._ancestors.repeat(count, axis=0), sees], axis=1)
        positions = offsets + self._length
        self._ancestors, self._length = visible[count - 1 :: count], self._length + count
        self._key_positions = np.concatenate([self._key_positions, positions])
        return {
            "tokens": fed,
            "start": positions[:1],
            "key_positions": self._key_positions,
            "visible": visible.reshape(len(self._mask), 1, len(offsets), -1),
            "source_mask": self._mask,
            "scored": scored,
        }

    def _run(self, inputs: dict[str, Input], results: list[str]) -> dict[str, NDArray[Any]]:
        """Run the step graph, replace the KV cache, and return the named outputs."""
        assert self._binding
        kept = self._sources
        shrinks = len(kept) < len(self._mask)
        replaced, prefix = (list(self._cache), "kept.") if shrinks else (self._engine.self_names, "grown.")
        inputs = {**inputs, **self._cache, "kept": kept if shrinks else _NO_IDS}
        outputs = self._binding.run(inputs, [prefix + name for name in replaced], results)
        self._cache.update(zip(replaced, outputs, strict=False))
        if shrinks:
            self._mask, self._ancestors = self._mask[kept], self._ancestors[rows_of(kept, self._beam_size)]
            self._sources, self._placement = np.arange(len(kept), dtype=np.int64), None
        return {name: each.numpy() for name, each in zip(results, outputs[len(replaced) :], strict=True)}


class _Placement(NamedTuple):
    """Where the new tokens of each unfinished row go, in the batch that the cache holds."""

    new_tokens: int
    rows: Ids
    scored: Ids  # the tokens of those rows, among all the tokens fed
    offsets: Ids  # of a source's new keys from its first new position
    sees: NDArray[np.bool_]  # which of its source's new keys each token sees


@lru_cache(64)  # the same arrays need not be sent to the device again
def _request(rows: int, top_k: int, logsumexp: bool) -> dict[str, Input]:
    """Build the inputs that ask for a top-k, or with 0 for whole rows, and that name no token."""
    return {
        "top_k": np.array([top_k or 1], np.int64),
        "whole_rows": np.array([0 if top_k else rows], np.int64),
        "needs_logsumexp": np.array(logsumexp),
        "named": np.zeros((0, 2), np.int64),
    }


def _with_named(others: Logits, named: Ids, named_logits: Floats) -> Logits:
    """Put the named tokens before the top-k of the others, and add them to the logsumexp."""
    assert others.ids is not None
    logits, total = np.full(named.shape, -np.inf, np.float32), None
    logits[named >= 0] = named_logits
    if others.logsumexp is not None:
        with np.errstate(invalid="ignore"):  # decoding reports a NaN
            total = np.logaddexp(np.logaddexp.reduce(logits, axis=1), others.logsumexp)
    values, ids = np.hstack([logits, others.values]), np.hstack([named, others.ids])
    return Logits(values, total, ids, others.logsumexp)

"""A batch over the tuned graphs. Buffers are bound once and stay bound until the batch changes shape."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from seq2onnx.runtime.ort.arrays import KEY_MULTIPLE, padded, round_up, sources_within
from seq2onnx.runtime.ort.caches import KvCache
from seq2onnx.runtime.ort.slots import Slots
from seq2onnx.runtime.protocol import Floats, Ids, Need, Scores
from seq2onnx.storage.manifest import Shapes

# The encoder's memory grows with the square of the length, so past this only one thread encodes at a time.
LONG_SOURCE = 1024
_MAX_ROWS = 128
# The sources, padded source tokens and spare slots that a batch may hold. int8 KV caches double them.
_MAX_SOURCES = 64
_TOKEN_BUDGET = 3072
_SPARE_SLOTS = 2048
# The encoder's matmuls are efficient from this many tokens, and gain nothing past the second figure.
_PREFILL_AT_LEAST = 128
_PREFILL_AT_MOST = 512
_HIDDEN = -1e30


class TunedSessions:
    def __init__(self, prefill: ort.InferenceSession, step: ort.InferenceSession) -> None:
        self.prefill, self.step = prefill, step
        self.long_prefill = threading.Lock()
        types = {value.name: value.type for value in step.get_inputs()}
        self.can_screen = "screen" in types
        self.has_int8_kv_cache = types["key.0"] == "tensor(uint8)"


@dataclass(frozen=True)
class _Bound:
    """A binding holds bare addresses, so the arrays behind them are kept alive here."""

    ids: Ids
    positions: Ids
    places: Ids
    distances: Ids
    source_bias: Floats
    logits: Floats
    logsumexp: Floats


class TunedBatch:
    _source_lengths: list[int]
    _slots: Slots
    _bound: _Bound | None

    def __init__(self, sessions: TunedSessions, shapes: Shapes, beam_size: int) -> None:
        self._sessions, self._shapes, self._beam_size = sessions, shapes, beam_size
        self._binding = sessions.step.io_binding()
        self._screen, self._normalize = np.zeros(1, bool), np.zeros(1, bool)
        self._empty()

    def room(self, lengths: Sequence[int]) -> int:
        held, factor = self._source_lengths, 2 if self._sessions.has_int8_kv_cache else 1
        longest, count = max(held, default=0), 0
        # Every source has as many slots as the longest output needs, so one straggler limits admissions.
        # Outputs are on average half done, and beams that share their start fill about two slots a step.
        slots = _SPARE_SLOTS * factor + 2 * min(self._beam_size, 2) * int(self._slots.lengths.sum())
        most = min(_MAX_ROWS // self._beam_size, _MAX_SOURCES * factor, slots // self._slots.capacity)
        for length in lengths:
            longest, sources = max(longest, length), len(held) + count + 1
            if sources > 1 and (sources > most or sources * longest > _TOKEN_BUDGET * factor):
                break
            count += 1
        is_worth_a_prefill = count == len(lengths) or sum(lengths[:count]) >= _PREFILL_AT_LEAST
        return count if is_worth_a_prefill or count >= len(held) else 0

    def add(self, sources: Sequence[Sequence[int]]) -> None:
        held, lengths = len(self._source_lengths), [len(source) for source in sources]
        self._source_lengths += lengths
        self._slots.add(len(sources))
        self._fit_caches()
        done = 0
        while done < len(sources):
            end = done + sources_within(_PREFILL_AT_MOST, lengths[done:], 1)
            self._prefill(sources[done:end], held + done)
            done = end

    def step(self, tokens: Ids, need: Need) -> Scores:
        starts = self._slots.lengths
        slots, distances = self._slots.claim(tokens.shape[1])
        bound = self._bound
        if bound is None or bound.distances.shape != distances.shape:
            self._fit_caches()
            bound = self._bound = self._bind(tokens.shape[1])
        bound.ids[:] = tokens
        bound.positions[:] = starts[:, None]
        bound.places[..., 2] = slots[:, None]
        bound.distances[:] = distances
        self._screen[0] = need is Need.BEST and tokens.size == 1
        self._normalize[0] = need is Need.NORMALIZED
        self._sessions.step.run_with_iobinding(self._binding)
        return Scores(bound.logits, bound.logsumexp if need is Need.NORMALIZED else None)

    def fork(self, rows: Ids, parents: Ids, shared: Ids) -> None:
        self._slots.fork(rows, parents)

    def keep(self, sources: Ids) -> None:
        if len(sources) == 0:  # a long-lived batch gives back what its longest text took
            self._empty()
            return
        self._source_lengths = [self._source_lengths[source] for source in sources.tolist()]
        self._slots.keep(sources)
        for cache in (*self._self_kv.values(), *self._cross_kv.values()):
            cache.keep(sources)
        self._bound = None

    def rewind(self, count: int) -> None:
        self._slots.rewind(count)

    def _empty(self) -> None:
        as_bytes = self._sessions.has_int8_kv_cache
        dtype = np.uint8 if as_bytes else np.float32
        self._self_kv = {part: KvCache(self._shapes, dtype) for part in ("key", "value")}
        self._cross_kv = {
            "key": KvCache(self._shapes, dtype, as_bytes),
            "value": KvCache(self._shapes, dtype),
        }
        self._source_lengths = []
        self._slots = Slots(self._beam_size)
        self._logits = np.empty((0, self._shapes.target_vocabulary), np.float32)
        self._bound = None

    def _fit_caches(self) -> None:
        sources, length = len(self._source_lengths), round_up(max(self._source_lengths), KEY_MULTIPLE)
        for part in ("key", "value"):
            self._self_kv[part].resize(sources, self._slots.capacity)
            self._cross_kv[part].resize(sources, length)
        self._bound = None

    def _prefill(self, sources: Sequence[Sequence[int]], first: int) -> None:
        """Encode the sources into the cross-attention caches, from the place `first` on."""
        shapes, session = self._shapes, self._sessions.prefill
        ids, mask = (
            np.ascontiguousarray(x[:, : shapes.source_length]) for x in padded(sources, KEY_MULTIPLE)
        )
        binding = session.io_binding()
        _bind(binding.bind_input, "input_ids", ids)
        _bind(binding.bind_input, "attention_mask", mask)
        shape = (shapes.layers, int(mask.sum()), shapes.heads, shapes.head_size)
        packed = {part: np.empty(shape, cache.array.dtype) for part, cache in self._cross_kv.items()}
        for part, layers in packed.items():
            for index, layer in enumerate(layers):
                _bind(binding.bind_output, f"source_{part}.{index}", layer.reshape(1, len(layer), -1))
        with self._sessions.long_prefill if ids.shape[1] > LONG_SOURCE else nullcontext():
            session.run_with_iobinding(binding)
        start = 0
        for place, source in enumerate(sources, first):
            for part, layers in packed.items():
                rows = layers[:, start : start + len(source)].swapaxes(1, 2)
                self._cross_kv[part].array[:, place, :, : len(source)] = rows
            start += len(source)

    def _bind(self, count: int) -> _Bound:
        bound, sources = self._buffers(count), len(self._source_lengths)
        bind_input, bind_output = self._binding.bind_input, self._binding.bind_output
        _bind(bind_input, "input_ids", bound.ids)
        _bind(bind_input, "positions", bound.positions.reshape(-1, 1))
        _bind(bind_input, "places", bound.places)
        _bind(bind_input, "distances", bound.distances)
        _bind(bind_input, "source_bias", bound.source_bias)
        _bind(bind_input, "normalize", self._normalize)
        if self._sessions.can_screen:
            _bind(bind_input, "screen", self._screen)
        _bind(bind_output, "logits", bound.logits.reshape(sources, self._beam_size * count, -1))
        _bind(bind_output, "log_norm", bound.logsumexp.reshape(sources, -1, 1))
        for part in ("key", "value"):
            _bind_layers(bind_input, part, self._self_kv[part].stored)
            _bind_layers(bind_output, f"new_{part}", self._self_kv[part].stored)
            _bind_layers(bind_input, f"source_{part}", self._cross_kv[part].stored)
        return bound

    def _buffers(self, count: int) -> _Bound:
        sources, queries = len(self._source_lengths), self._beam_size * count
        if len(self._logits) < sources * queries:
            self._logits = np.empty((sources * queries * 5 // 4, self._logits.shape[1]), np.float32)
        lengths = np.array(self._source_lengths).reshape(-1, 1, 1, 1)
        is_padding = np.arange(self._cross_kv["key"].array.shape[3]) >= lengths
        return _Bound(
            ids=np.zeros((sources * self._beam_size, count), np.int64),
            positions=np.zeros((sources, self._beam_size), np.int64),
            places=np.indices((sources, self._shapes.heads, queries), np.int64).transpose(1, 2, 3, 0).copy(),
            distances=np.zeros((sources, queries, self._slots.capacity), np.int64),
            source_bias=is_padding * np.float32(_HIDDEN),
            logits=self._logits[: sources * queries],
            logsumexp=np.zeros(sources * queries, np.float32),
        )


def _bind(bind: Callable[..., None], name: str, array: NDArray[Any]) -> None:
    assert array.flags.c_contiguous
    bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)


def _bind_layers(bind: Callable[..., None], name: str, layers: NDArray[Any]) -> None:
    assert layers[0].flags.c_contiguous
    dtype, shape, address, stride = layers.dtype, layers.shape[1:], layers.ctypes.data, layers.strides[0]
    for index in range(len(layers)):
        bind(f"{name}.{index}", "cpu", 0, dtype, shape, address + index * stride)

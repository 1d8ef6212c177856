"""A batch over the tuned graphs. Buffers are bound once and stay bound until the batch changes shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from seq2onnx.engine.arrays import padded, rows_of, sources_within
from seq2onnx.engine.caches import KEY_MULTIPLE, Floats, OwnCache, SourceCache, lazy_zeros
from seq2onnx.engine.protocol import Ids, Need, Scores
from seq2onnx.manifest import Shapes

_MAX_ROWS = 64
# Cached tokens that a batch may hold: each source's own, and a guess at what its rows will write.
_TOKEN_BUDGET = 3072
# The encoder's products are efficient from this many tokens, and gain nothing past the second figure.
_READ_AT_LEAST = 128
_READ_AT_MOST = 512


@dataclass(frozen=True)
class TunedSessions:
    read: ort.InferenceSession
    step: ort.InferenceSession
    can_screen: bool


class TunedBatch:
    def __init__(self, sessions: TunedSessions, shapes: Shapes, width: int) -> None:
        self._sessions, self._shapes, self._width = sessions, shapes, width
        self._own, self._source = OwnCache(shapes), SourceCache(shapes)
        self._names = [f"{part}.{layer}" for layer in range(shapes.layers) for part in ("key", "value")]
        self._binding = sessions.step.io_binding()
        self._logits = lazy_zeros((0, shapes.target_vocabulary))
        self._screen, self._normalize = np.zeros(1, bool), np.zeros(1, bool)
        self._bound: _Bound | None = None

    def room(self, lengths: Sequence[int]) -> int:
        held = self._source.lengths.tolist()
        longest, count = max(held, default=0), 0
        for length in lengths:
            longest, sources = max(longest, length), len(held) + count + 1
            cached = sources * (longest + self._width * min(longest, 96) // 2)
            if sources > 1 and (cached > _TOKEN_BUDGET or sources * self._width > _MAX_ROWS):
                break
            count += 1
        is_worth_reading = count == len(lengths) or sum(lengths[:count]) >= _READ_AT_LEAST
        return count if is_worth_reading or count >= len(held) else 0

    def add(self, sources: Sequence[Sequence[int]]) -> None:
        lengths = [len(source) for source in sources]
        self._bound = None
        self._source.reserve(lengths)
        self._own.add(len(sources) * self._width)
        done = 0
        while done < len(sources):
            end = done + sources_within(_READ_AT_MOST, lengths[done:], 1)
            self._source.add(self._read(sources[done:end]), lengths[done:end])
            done = end

    def step(self, tokens: Ids, need: Need) -> Scores:
        rows, count = tokens.shape
        if count > 1 and rows > 1:
            return self._step_each(tokens, need)
        self._own.make_room(count)
        bound = self._bound
        if bound is None or bound.ids.shape != tokens.shape or bound.own is not self._own.array:
            bound = self._bound = self._bind(0, len(self._source.lengths), count)
        scores = self._run(bound, tokens, need)
        self._own.lengths += count
        return scores

    def fork(self, rows: Ids, parents: Ids, shared: Ids) -> None:
        self._own.fork(rows, parents, shared)

    def keep(self, sources: Ids) -> None:
        self._bound = None
        self._own.keep(rows_of(sources, self._width))
        self._source.keep(sources)
        if len(sources):
            self._source.reserve([])
        else:  # a long-lived batch gives back what its longest text took
            self._own, self._source = OwnCache(self._shapes), SourceCache(self._shapes)

    def rewind(self, count: int) -> None:
        self._own.lengths -= count

    def _read(self, sources: Sequence[Sequence[int]]) -> Floats:
        shapes, session = self._shapes, self._sessions.read
        ids, mask = padded(sources, KEY_MULTIPLE)
        ids, mask = (np.ascontiguousarray(part[:, : shapes.source_length]) for part in (ids, mask))
        packed = np.empty((len(self._names), 1, int(mask.sum()), shapes.heads * shapes.head_size), np.float32)
        binding = session.io_binding()
        _bind(binding.bind_input, "input_ids", ids)
        _bind(binding.bind_input, "attention_mask", mask)
        for name, part in zip(self._names, packed, strict=True):
            _bind(binding.bind_output, f"source_{name}", part)
        session.run_with_iobinding(binding)
        return packed

    def _step_each(self, tokens: Ids, need: Need) -> Scores:
        """GroupQueryAttention takes several tokens only for one row at a time."""
        rows, count = tokens.shape
        self._bound = None
        self._own.make_room(count)
        logits = np.empty((rows, count, self._shapes.target_vocabulary), np.float32)
        log_norm = np.empty((rows, count), np.float32)
        for row in range(rows):
            logits[row], log_norm[row] = self._run(
                self._bind(row, row + 1, count), tokens[row], Need.NORMALIZED
            )
        self._own.lengths += count
        return Scores(logits.reshape(rows * count, -1), log_norm.reshape(-1))

    def _run(self, bound: _Bound, tokens: Ids, need: Need) -> Scores:
        bound.ids[:] = tokens
        self._screen[0] = need is Need.BEST and tokens.size == 1
        self._normalize[0] = need is Need.NORMALIZED
        self._sessions.step.run_with_iobinding(self._binding)
        return Scores(bound.logits, bound.log_norm if need is Need.NORMALIZED else None)

    def _bind(self, first: int, end: int, count: int) -> _Bound:
        """Point the step graph at these sources' buffers."""
        bind_input, bind_output = self._binding.bind_input, self._binding.bind_output
        rows, row_count = slice(first * self._width, end * self._width), (end - first) * self._width
        if len(self._logits) < row_count * count:
            self._logits = lazy_zeros((2 * row_count * count, self._shapes.target_vocabulary))
        bound = _Bound(
            ids=np.zeros((row_count, count), np.int64),
            bias=self._source.bias(self._width * count)[first:end],
            own=self._own.array,
            logits=self._logits[: row_count * count],
            log_norm=np.zeros(row_count * count, np.float32),
        )
        _bind(bind_input, "input_ids", bound.ids)
        _bind(bind_input, "positions", self._own.lengths[rows, None])
        _bind(bind_input, "source_bias", bound.bias)
        _bind(bind_input, "normalize", self._normalize)
        if self._sessions.can_screen:
            _bind(bind_input, "screen", self._screen)
        _bind(bind_output, "logits", bound.logits.reshape(row_count, count, -1))
        _bind(bind_output, "log_norm", bound.log_norm.reshape(row_count, count, 1))
        for name, own, source in zip(self._names, self._own.array, self._source.array, strict=True):
            _bind(bind_input, name, own[rows])
            _bind(bind_output, f"new_{name}", own[rows])
            _bind(bind_input, f"source_{name}", source[first:end])
        return bound


@dataclass(frozen=True)
class _Bound:
    """A binding holds bare addresses, so the arrays behind them are kept alive here."""

    ids: Ids
    bias: Floats
    own: Floats
    logits: Floats
    log_norm: Floats


def _bind(bind: Callable[..., None], name: str, array: NDArray[Any]) -> None:
    assert array.flags.c_contiguous
    bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

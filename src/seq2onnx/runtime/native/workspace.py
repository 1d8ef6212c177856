"""Allocates the memory that calls to the kernels work in."""

from __future__ import annotations

import numpy as np

from seq2onnx.runtime.native import abi
from seq2onnx.runtime.native.abi import PANEL, QUERY_ROWS, SEGMENTS, SpanSet
from seq2onnx.runtime.native.kv_cache import aligned_bytes
from seq2onnx.runtime.native.packing import panel_count
from seq2onnx.runtime.native.programs import Programs
from seq2onnx.runtime.protocol import Floats, Logits, Need

# The axes of `spans`' last dimension.
FIRST_ROW, ROWS, KV = range(3)


class Workspace:
    """The scratch buffers that the C kernels use for one batch. They grow as needed, and are reused."""

    def __init__(self, programs: Programs, threads: int) -> None:
        # An odd number of cache lines, so that the rows of a tile do not compete for one set of the cache.
        stride = (programs.columns // PANEL | 1) * PANEL
        self.call = abi.Call(stride=stride, byte_stride=(stride // 64 + 2 | 1) * 64)
        self._threads, self._lists_nonzeros = threads, programs.lists_nonzeros
        self._head_size = max(cache.head_size for cache in programs.caches.values())
        self._rows = self._keys = 0
        self._top_k_size = (0, 0, 0, False, False)
        self._partial = np.empty(0, np.float32)
        self._all_heads = programs.cross_attention_heads

    def set_sources(self, count: int) -> None:
        """Allocate the array that tells the kernels where each source's rows lie. The caller fills it in."""
        self.spans = np.zeros((SpanSet.PAGED, count, 3), np.int64)
        self.call.sources = count
        self.call.point(spans=self.spans)

    def fit(self, rows: int, keys: int) -> None:
        """Make room for so many rows of activations, each of which attends to at most so many keys."""
        call = self.call
        if rows > self._rows:
            self.token_ids, self.position_ids = np.zeros((2, rows), np.int64)
            call.point(
                activations=aligned_bytes(rows * call.stride * 4),
                bytes=aligned_bytes(rows * call.byte_stride),
                quantizations=np.empty((rows, 2), np.float32),
                nonzeros=np.empty((rows, call.stride), np.uint16) if self._lists_nonzeros else None,
                token_ids=self.token_ids,
                position_ids=self.position_ids,
            )
            self._rows = rows
        if keys > self._keys:
            room = keys + keys // 2 + 64
            stride = (panel_count(self._head_size) + panel_count(room) + 2 | 1) * PANEL
            call.point(scratch=aligned_bytes(self._threads * QUERY_ROWS * stride * 4))
            call.scratch_stride, self._keys = stride, room

    def attention(self, rows: int, heads: tuple[int, ...], tokens: int) -> Floats | None:
        """Return the array that the next call fills with these heads' weights, or None without any heads."""
        if not heads:
            self.call.weights = None
            return None
        places = np.full(self._all_heads, -1, np.int64)
        places.put(heads, range(len(heads)))
        weights = np.empty((rows, len(heads), tokens), np.float32)
        self.call.point(weights=weights, places=places)
        self.call.heads, self.call.tokens = len(heads), tokens
        return weights

    def all_logits(self, rows: int, vocabulary: int) -> Logits:
        logits = np.empty((rows, vocabulary), np.float32)
        self.call.point(logits=logits)
        self._top_k_size = (0, 0, 0, False, False)
        return Logits(logits)

    def top_k(self, rows: int, vocabulary: int, need: Need) -> Logits:
        named = 0 if need.named is None else need.named.shape[1]
        if (size := (rows, named, need.top_k, need.logsumexp, need.shortlist)) != self._top_k_size:
            # A shortlist keeps each logit's estimate in fp16, and screening each panel's bound and sum.
            floats = rows * max(SEGMENTS, panel_count(vocabulary) * (PANEL // 2 if need.shortlist else 2))
            if floats > len(self._partial):
                self._partial = np.empty(floats, np.float32)
            ids, sums = np.empty((rows, named + need.top_k), np.int64), np.empty((rows, 2), np.float32)
            logits = np.empty(ids.shape, np.float32)
            self.call.point(
                ids=ids,
                logits=logits,
                logsumexp=sums if need.logsumexp else None,
                candidates=np.empty((rows, SEGMENTS, need.top_k), abi.CANDIDATE),
                partial=self._partial,
                floors=np.full(rows, -np.inf, np.float32),
            )
            self.call.named, self.call.top_k, self._top_k_size = named, need.top_k, size
            self._scores = (
                Logits(logits, sums[:, 0], ids, sums[:, 1]) if need.logsumexp else Logits(logits, ids=ids)
            )
        if need.named is not None and self._scores.ids is not None:
            self._scores.ids[:, :named] = need.named
        return self._scores

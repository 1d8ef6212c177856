"""Decodes a batch on the native engine, and checks every id and length before the kernels use it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from seq2onnx.formats.layout import Embedding, Layout
from seq2onnx.runtime.native.abi import BLOCK, BLOCK_ROWS, SpanSet, address_of
from seq2onnx.runtime.native.kv_cache import PagedCache, aligned_bytes, packed_bytes
from seq2onnx.runtime.native.programs import Programs
from seq2onnx.runtime.native.threads import Threads
from seq2onnx.runtime.native.workspace import FIRST_ROW, KV, ROWS, Workspace
from seq2onnx.runtime.protocol import MOST_NAMED, MOST_TOP_K, Ids, Logits, Need, whole_rows

_MAX_ROWS, _MAX_SOURCES, _MAX_CACHED_TOKENS = 96, 36, 4096
# A prefill reads the encoder's weights, which pays from this many tokens, and gains nothing past the second.
_PREFILL_AT_LEAST, _PREFILL_AT_MOST = 96, 192
# A longer prefill can be interrupted, and gives its memory back.
_LONG_PREFILL = 768
# However narrow a model is, its other operations have work for this many threads.
_LEAST_BLOCKS = 4


class NativeBatch:
    """A batch whose sources join and leave at any step, each with its own KV cache."""

    _sources: list[NDArray[np.uint8]]  # each one's cross-attention KV cache
    _source_spans: Ids  # [sources, 3]: the kernels' description of those
    _cache: PagedCache
    _bound: (
        tuple[int, tuple[int, ...]] | None
    )  # the new tokens and the slots' shape that the call is set up for

    def __init__(self, layout: Layout, programs: Programs, threads: Threads, beam_size: int) -> None:
        self._layout, self._programs, self._threads, self._beam_size = layout, programs, threads, beam_size
        self._vocabulary = layout.head.weight.outputs
        self._blocks = max(_LEAST_BLOCKS, layout.decoder.hidden_size // BLOCK)
        self._empty()

    def room(self, lengths: Sequence[int]) -> int:
        held, count = len(self._sources), 0
        tokens = sum(self._source_spans[:, ROWS].tolist() + self._cache.lengths.tolist())
        for length in lengths[: max(1, min(_MAX_ROWS // self._beam_size, _MAX_SOURCES)) - held]:
            tokens += length
            if held + count and tokens > _MAX_CACHED_TOKENS:
                break
            count += 1
        is_worth_a_prefill = count == len(lengths) or sum(lengths[:count]) >= _PREFILL_AT_LEAST
        return count if is_worth_a_prefill or count >= held else 0

    def add(self, sources: Sequence[Sequence[int]]) -> None:
        start = 0
        while start < len(sources):
            stop, tokens = start + 1, len(sources[start])
            while stop < len(sources) and (tokens := tokens + len(sources[stop])) <= _PREFILL_AT_MOST:
                stop += 1
            self._prefill(sources[start:stop])
            start = stop

    def step(self, tokens: Ids, need: Need) -> Logits:
        workspace, cache = self._workspace, self._cache
        rows, count = tokens.size, tokens.shape[1]
        if not rows or len(tokens) != len(cache.slots) or (count > 1 and self._beam_size > 1):
            raise ValueError(
                f"A batch of {len(cache.slots)} rows cannot take tokens of shape {tokens.shape}."
            )
        positions = cache.extend(count)
        if self._bound != (count, cache.slots.shape):
            self._bind_step(count)
        workspace.fit(rows, self._longest_source + cache.slots.shape[1])
        self._set_inputs(self._layout.decoder.embedding, tokens, positions, [tokens.shape[1]] * len(tokens))
        attention = workspace.attention(rows, need.heads, self._longest_source)
        logits = self._run_step(rows, need)
        return logits if attention is None else logits._replace(attention=attention)

    def _run_step(self, rows: int, need: Need) -> Logits:
        workspace, vocabulary = self._workspace, self._vocabulary
        named = 0 if need.named is None else need.named.shape[1]
        names_too_many = named > MOST_NAMED and not need.shortlist
        if not 0 < need.top_k <= min(MOST_TOP_K, vocabulary - named - 1) or names_too_many:
            scores = workspace.all_logits(rows, vocabulary)
            self._threads.run(self._programs.all_logits, workspace.call, self._useful_threads(rows))
            return whole_rows(scores.values, need)
        if need.named is not None and need.named.size and _largest(need.named) >= vocabulary:
            raise ValueError("A named token is outside the vocabulary.")
        scores = workspace.top_k(rows, vocabulary, need)
        self._threads.run(self._programs.top_k(rows, need), workspace.call, self._useful_threads(rows))
        return scores

    def reorder(self, parents: Ids) -> None:
        self._cache.reorder(parents)

    def keep(self, sources: Ids) -> None:
        if len(sources) == 0:  # a long-lived batch gives back what its longest text took
            self._empty()
            return
        self._sources = [self._sources[source] for source in sources.tolist()]
        self._source_spans = self._source_spans.take(sources, 0)
        self._cache.keep(sources)
        self._bound = None

    def rewind(self, count: int) -> None:
        self._cache.rewind(count)

    def _useful_threads(self, rows: int) -> int:
        """Return how many threads the narrowest matmul has tasks for. More would only wait for each other."""
        return self._blocks * -(-rows // BLOCK_ROWS)

    def _empty(self) -> None:
        self._threads.leave()
        self._sources, self._source_spans = [], np.zeros((0, 3), np.int64)
        self._cache = PagedCache(self._programs.caches[SpanSet.PAGED], self._beam_size)
        self._workspace = Workspace(self._programs, self._threads.count)
        self._bound = None

    def _prefill(self, sources: Sequence[Sequence[int]]) -> None:
        programs, lengths = self._programs, np.array([len(source) for source in sources], np.int64)
        if not lengths.all():
            raise ValueError("A source is empty.")
        tokens = int(lengths.sum())
        is_long = tokens > _LONG_PREFILL
        workspace = Workspace(programs, self._threads.count) if is_long else self._workspace
        workspace.set_sources(len(sources))
        summaries = lengths // programs.summary_size if programs.summary_size else lengths * 0
        memory = {}
        for kind, rows in (
            (SpanSet.TOKENS, lengths),
            (SpanSet.SOURCE, lengths),
            (SpanSet.SUMMARIES, summaries),
        ):
            spans = workspace.spans[kind]
            spans[:, ROWS] = rows
            spans[:, FIRST_ROW] = rows.cumsum() - rows + (tokens if kind == SpanSet.SUMMARIES else 0)
            if cache := programs.caches.get(kind):
                memory[kind] = [aligned_bytes(packed_bytes(cache, count)) for count in rows.tolist()]
                spans[:, KV] = list(map(address_of, memory[kind]))
        workspace.fit(tokens + int(summaries.sum()), int(lengths.max() + summaries.max()))
        ids = np.fromiter(chain.from_iterable(sources), np.int64, tokens)
        positions = np.arange(tokens) - workspace.spans[SpanSet.TOKENS, :, FIRST_ROW].repeat(lengths)
        self._set_inputs(self._layout.encoder.embedding, ids, positions, lengths.tolist(), workspace)
        self._bound = None
        self._threads.run(
            programs.prefill, workspace.call, self._useful_threads(tokens), interruptible=is_long
        )
        self._sources += memory[SpanSet.SOURCE]
        self._source_spans = np.concatenate([self._source_spans, workspace.spans[SpanSet.SOURCE]])
        self._cache.add(len(sources))

    def _bind_step(self, count: int) -> None:
        workspace, cache, rows = self._workspace, self._cache, count * self._beam_size
        workspace.set_sources(len(self._sources))
        workspace.spans[SpanSet.TOKENS, :, FIRST_ROW] = np.arange(len(self._sources)) * rows
        workspace.spans[SpanSet.TOKENS, :, ROWS] = rows
        workspace.spans[SpanSet.SOURCE] = self._source_spans
        workspace.call.point(lengths=cache.lengths, slots=cache.slots)
        workspace.call.new_tokens, workspace.call.slot_stride = count, cache.slots.shape[1]
        self._longest_source = max(self._source_spans[:, ROWS].tolist())
        self._bound = count, cache.slots.shape

    def _set_inputs(
        self,
        embedding: Embedding,
        ids: Ids,
        positions: Ids,
        lengths: list[int],
        workspace: Workspace | None = None,
    ) -> None:
        """Check token ids and positions, and copy them into the buffers that the C kernels read.

        `ids` holds texts of these `lengths`, end to end.
        """
        workspace, ids = workspace or self._workspace, ids.reshape(-1)
        workspace.token_ids[: len(ids)] = ids
        if _largest(workspace.token_ids[: len(ids)].view(np.uint64)) >= embedding.table.outputs:
            raise ValueError("A token id is outside the vocabulary.")
        if embedding.positions and _largest(positions) >= embedding.positions.outputs:
            raise ValueError("A text is longer than the table of positions.")
        positions = positions.reshape(-1)
        if embedding.skipped_token is not None and (is_skipped := ids == embedding.skipped_token).any():
            skipped = np.concatenate(
                [text.cumsum() for text in np.split(is_skipped, np.cumsum(lengths)[:-1])]
            )
            positions = np.where(is_skipped, -1, positions - skipped)
        workspace.position_ids[: len(ids)] = positions


def _largest(values: NDArray[np.integer]) -> int:
    """Return the largest value. For a small array this costs a third of what `max` does."""
    return values.item(values.argmax())

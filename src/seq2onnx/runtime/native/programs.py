"""Compiles a model's layout into programs, the lists of operations that the C kernels run.

One program is the prefill. The others are a decoder step, with each way of ending it at the output head.

A row of activations has three regions: the residual stream, a block's normalized input, and a wide one for
the queries, keys and values or the feed-forward's hidden layer.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from seq2onnx.formats import layout
from seq2onnx.runtime.native import abi, packing
from seq2onnx.runtime.native.abi import PANEL, Activation, Format, Kind, NormKind, SpanSet, Update
from seq2onnx.runtime.native.weights import Weights, require
from seq2onnx.runtime.protocol import Floats, Need

# Below this vocabulary, the head is too small a share of a step for screening to pay.
_SCREENED_VOCABULARY = 8192
# An int4 sketch is read faster than int8 but not multiplied faster, so it pays only for few rows.
_INT4_SCREENED_ROWS = 4
_LEAST_CAP = 1e-30  # the kernels divide by it
_MOST_LISTED = 65535  # the kernels number a row's nonzero inputs in 16 bits
_RESIDUAL = 0

Operations = ctypes.Array[abi.Operation]
_MOST_SCREENED = 32  # for a top-k as large as sampling's, screening costs more than it saves


class Programs:
    """Holds a model's programs for the C kernels, and the sizes of the memory that a call must bring."""

    def __init__(self, model: layout.Layout, weights: Weights) -> None:
        self._weights = weights
        self._kept: list[object] = []  # the operations point to these
        self._operations: list[abi.Operation] = []
        self._is_quantized = model.head.weight.scales is not None
        self._cache_format = Format.FLOAT16 if self._is_quantized else Format.FLOAT32
        self.caches: dict[SpanSet, abi.KvCache] = {}  # the last layer's of each set
        self._source_format = Format.SCALED_BYTES if model.int8_cross_attention else self._cache_format
        self.lists_nonzeros = False
        self.cross_attention_heads = 0  # in all layers together
        self.summary_size: int | None = None
        self.screened_rows = _INT4_SCREENED_ROWS if self._is_quantized else math.inf
        hidden_sizes = model.encoder.hidden_size, model.decoder.hidden_size
        self._normalized = _aligned(max(hidden_sizes))
        self._wide = self.columns = 2 * self._normalized

        self._hidden_size = hidden_sizes[0]
        self._stack(model.encoder, SpanSet.TOKENS)
        self._store_cross_attention(model.decoder)
        self.prefill = self._finish()

        self._hidden_size = hidden_sizes[1]
        self._stack(model.decoder, SpanSet.PAGED)
        head = self._head(model)
        self.all_logits = self._finish((Kind.ALL_LOGITS, head))
        self.scanned = self._finish((Kind.SCAN_VOCABULARY, head), (Kind.MERGE_TOP_K, head))
        self.shortlisted: Operations | None = None
        self.screened: Operations | None = None
        self.screened_with_logsumexp: Operations | None = None
        if model.shortlist:
            self._shortlist(model.shortlist, model.head.weight, head)
        elif model.head.weight.outputs >= _SCREENED_VOCABULARY:
            self._screen(model.head.weight, head)

    def top_k(self, rows: int, need: Need) -> Operations:
        """Choose the cheapest decoder step program that gives the top-k logits for this many rows."""
        if self.shortlisted and need.shortlist:
            return self.shortlisted
        is_few = rows <= self.screened_rows and need.top_k <= _MOST_SCREENED
        if self.screened and is_few and not need.logsumexp:
            return self.screened
        if self.screened_with_logsumexp and need.estimates_tail:
            return self.screened_with_logsumexp
        return self.scanned

    def _stack(self, stack: layout.Stack, own_keys: SpanSet) -> None:
        """Start a new program with the embedding and the layers of the encoder or the decoder."""
        self._operations = []
        self._embed(stack.embedding)

        def residual(norm: layout.Norm, block: Callable[[layout.Norm | None], None]) -> None:
            """Add a block that reads the residual stream and adds to it, with its norm before or after."""
            block(norm if stack.norm_first else None)
            self._norm(None if stack.norm_first else norm, _RESIDUAL, _RESIDUAL)

        for index, layer in enumerate(stack.layers):
            residual(layer.attention.norm, partial(self._self_attention, layer.attention, own_keys, index))
            if own_keys == SpanSet.PAGED and layer.cross_attention:
                residual(
                    layer.cross_attention.norm, partial(self._cross_attention, layer.cross_attention, index)
                )
            residual(layer.feed_forward.norm, partial(self._feed_forward, layer.feed_forward))
        self._norm(stack.final_norm, _RESIDUAL, _RESIDUAL)

    def _embed(self, embedding: layout.Embedding) -> None:
        size, tables = self._hidden_size, (embedding.table, embedding.positions)
        require(all(table.values.dtype != "uint8" for table in tables if table), "an embedding is in int4")
        table, positions = (table and self._weights.matrix(table, size) for table in tables)
        gain = self._scales(embedding.channel_scales, size) * np.float32(embedding.scale)
        operation = abi.Embed(_RESIDUAL).point(table=table, gain=gain, positions=positions)
        if replacement := embedding.replacement:
            operation.replaced_token = replacement.token
            operation.point(replacement=self._weights.floats(replacement.vector, size))
        self._add(Kind.EMBED, operation)
        self._norm(embedding.norm, _RESIDUAL, _RESIDUAL)

    def _self_attention(
        self, block: layout.Attention, keys: SpanSet, index: int, norm: layout.Norm | None
    ) -> None:
        # The encoder is done with a layer's keys before it makes the next's.
        cache = self._cache(block, keys, index if keys == SpanSet.PAGED else 0)
        inner, kv_size = block.output.weight.inputs, cache.heads * cache.head_size
        parts = [self._keys(cache, block.heads, block.bias)]
        if block.window:
            parts[0].behind, parts[0].ahead = block.window
        if block.merged:
            require(keys == SpanSet.PAGED, "the encoder attends to its own output")
            parts.append(self._keys(self._cache(block, SpanSet.SOURCE, index)))
        column = _RESIDUAL
        if summaries := block.summaries:
            require(
                norm and keys == SpanSet.TOKENS and len(block.projections) == 3, "summaries are misplaced"
            )
            column = self._normalized
            self._norm(norm, _RESIDUAL, column)
            parts.append(self._summarize(block, summaries))
        column = self._input(block.projections, column, None if summaries else norm)
        self._project(block.projections, inner + 2 * kv_size, column)
        self._normalize_heads(block.query_norm, self._wide, block.heads, cache.head_size)
        self._normalize_heads(block.key_norm, self._wide + inner, cache.heads, cache.head_size)
        if block.rotary:
            require(2 * len(block.rotary) == cache.head_size, "the rotary frequencies do not fit the heads")
            rotation = abi.Rotate(self._wide, block.heads + cache.heads, cache.head_size)
            self._add(Kind.ROTATE, rotation.point(frequencies=np.array(block.rotary, np.float32)))
        self._add(Kind.STORE_KV, abi.StoreKv(self._wide + inner, self._wide + inner + kv_size, cache))
        self._attend(block, parts)

    def _summarize(self, block: layout.Attention, summaries: layout.Summaries) -> abi.Keys:
        """Add the operations that store LongT5's block summaries, and describe them as keys to attend to."""
        size, column = summaries.block_size, self._normalized
        require(size and self.summary_size in (None, size), "the layers' blocks differ in size")
        self.summary_size, cache = size, self._cache(block, SpanSet.SUMMARIES, 0)
        self._add(Kind.SUM_BLOCKS, abi.SumBlocks(column, self._hidden_size, size))
        column = self._input(block.projections[1:], column, summaries.norm, rows=SpanSet.SUMMARIES)
        self._store_keys(block, column, cache, SpanSet.SUMMARIES)
        return self._keys(cache, block.heads, summaries.bias, size)

    def _store_cross_attention(self, decoder: layout.Stack) -> None:
        """Add the operations that turn the encoder's output into each decoder layer's keys and values."""
        for layer in decoder.layers:
            reads_once = bool(layer.attention.merged) != bool(layer.cross_attention)
            require(reads_once, "a decoder layer must read the source once")
            require(len(layer.source_attention.projections) == 3, "a decoder layer lacks its cross-attention")
        blocks = [layer.source_attention for layer in decoder.layers]
        column = self._input([linear for block in blocks for linear in block.projections[1:]], _RESIDUAL)
        for index, block in enumerate(blocks):
            self._store_keys(block, column, self._cache(block, SpanSet.SOURCE, index), SpanSet.TOKENS)

    def _store_keys(self, block: layout.Attention, column: int, cache: abi.KvCache, rows: SpanSet) -> None:
        """Add the operations that project keys and values, with no queries, and store them in a KV cache."""
        kv_size = cache.heads * cache.head_size
        self._project(block.projections[1:], 2 * kv_size, column, rows)
        self._normalize_heads(block.key_norm, self._wide, cache.heads, cache.head_size, rows)
        self._add(Kind.STORE_KV, abi.StoreKv(self._wide, self._wide + kv_size, cache))

    def _cross_attention(self, block: layout.Attention, index: int, norm: layout.Norm | None) -> None:
        query, cache = block.projections[:1], self._cache(block, SpanSet.SOURCE, index)
        self._project(query, block.output.weight.inputs, self._input(query, _RESIDUAL, norm))
        self._normalize_heads(block.query_norm, self._wide, block.heads, cache.head_size)
        self._attend(block, [self._keys(cache)])

    def _normalize_heads(
        self, norm: layout.Norm | None, column: int, heads: int, size: int, rows: SpanSet = SpanSet.TOKENS
    ) -> None:
        if norm:
            for start in range(column, column + heads * size, size):
                operation = self._normalization(norm, start, start, size, rows)
                self._add(Kind.NORM, operation, waits=start == column)

    def _attend(self, block: layout.Attention, parts: list[abi.Keys]) -> None:
        """Add an attention and its output projection. The attention's result overwrites its queries."""
        self._kept += parts
        operation = abi.Attention(self._wide, self._wide, len(parts), tuple(parts), block.scale, block.heads)
        operation.cap = _cap(block.score_cap)
        if parts[-1].cache.set == SpanSet.SOURCE:
            operation.first_head = self.cross_attention_heads
            self.cross_attention_heads += block.heads
        self._add(Kind.ATTENTION, operation)
        self._add_to_residual(block.output, block.output.weight.inputs, block.output_norm)

    def _feed_forward(self, block: layout.FeedForward, norm: layout.Norm | None) -> None:
        first, size = block.gate or block.up, block.up.weight.outputs
        require(first.weight.outputs == size, "a gate differs in size from what it gates")
        column = self._input([first, block.up], _RESIDUAL, norm)
        self._add(Kind.LINEAR, self._linear(first, column, self._wide, Activation[block.activation.upper()]))
        if block.gate:
            self._add(Kind.LINEAR, self._linear(block.up, column, self._wide, update=Update.MULTIPLY))
        self._add_to_residual(block.down, size, block.output_norm, block.activation == "relu")

    def _add_to_residual(
        self, linear: layout.Linear, inputs: int, norm: layout.Norm | None, follows_relu: bool = False
    ) -> None:
        require(linear.weight.outputs == self._hidden_size, "a block's output is not of the hidden size")
        self._input([linear], self._wide, size=inputs)
        output, update = (self._normalized, Update.ASSIGN) if norm else (_RESIDUAL, Update.ADD)
        product = self._linear(linear, self._wide, output, update=update, inputs=inputs)
        if follows_relu and linear.weight.values.dtype != "uint8" and inputs <= _MOST_LISTED:
            product.is_sparse = self.lists_nonzeros = True
            self._add(Kind.LIST_NONZEROS, product)
        self._add(Kind.LINEAR, product)
        if norm:
            operation = self._normalization(norm, output, _RESIDUAL, self._hidden_size)
            operation.adds = True
            self._add(Kind.NORM, operation)

    def _head(self, model: layout.Layout) -> abi.Head:
        stored, size = model.head, self._hidden_size
        require(stored.weight.values.dtype != "uint8", "the output head is in int4")
        gain = self._scales(stored.input_scale, size) * np.float32(model.output_scale)
        scaling = abi.Norm(SpanSet.TOKENS, _RESIDUAL, self._normalized, size, NormKind.NONE, quantizes=True)
        self._add(Kind.NORM, scaling.point(gain=gain))
        head: abi.Head = abi.Head(SpanSet.TOKENS, self._normalized).point(**self._weights_of(stored, size))
        head.cap = _cap(model.logit_cap)
        self._kept.append(head)
        return head

    def _screen(self, exact: layout.Matrix, head: abi.Head) -> None:
        """Add decoder step endings that bound all logits in low precision, then recompute the contenders."""
        size, spreads = self._hidden_size, np.ones(self._hidden_size, np.float32)
        self._weights.add_sketch(exact, head.point(spreads=spreads))
        screening = (Kind.SCREEN_VOCABULARY, head), (Kind.RESCORE, head)
        if not self._is_quantized:
            self.columns = max(self.columns, _aligned(self._wide + size))
            scaling = abi.Norm(SpanSet.TOKENS, self._normalized, self._wide, size, NormKind.NONE, True)
            self._add(Kind.NORM, scaling.point(gain=spreads))
            summing = (Kind.REFINE_SUMS, head), (Kind.ADD_UP_SUMS, head)
            self.screened_with_logsumexp = self._finish(*screening, *summing)
        self.screened = self._finish(*screening)

    def _shortlist(self, shortlist: layout.Shortlist, exact: layout.Matrix, head: abi.Head) -> None:
        """Add a decoder step ending that estimates all logits at low rank, then computes the best exactly."""
        rank = shortlist.projection.weight.outputs
        require(self._is_quantized, "a shortlist has no int8 head")
        require(shortlist.head.weight.outputs == exact.outputs, "the shortlist has another vocabulary")
        require(shortlist.head.bias, "the shortlist has no bias")
        self._weights.arrange_by_output(exact)
        self._add(Kind.LINEAR, self._linear(shortlist.projection, self._normalized, self._wide))
        self._input([shortlist.head], self._wide, size=rank)
        low_rank = abi.Head(SpanSet.TOKENS, self._wide).point(**self._weights_of(shortlist.head, rank))
        self._add(Kind.ESTIMATE_VOCABULARY, low_rank)
        self._input([layout.Linear(exact)], self._normalized)  # the low-rank input overwrote its bytes
        self.shortlisted = self._finish((Kind.COMPUTE_CANDIDATES, head))

    def _input(
        self,
        linears: Sequence[layout.Linear],
        column: int,
        norm: layout.Norm | None = None,
        rows: SpanSet = SpanSet.TOKENS,
        size: int = 0,
    ) -> int:
        """Add the operations that normalize, scale and quantize these linear layers' shared input.

        Return the column of the activation row at which the prepared input starts.
        """
        size, scale = size or self._hidden_size, linears[0].input_scale
        require(
            all(linear.input_scale == scale for linear in linears),
            "layers with one input scale it differently",
        )
        output = self._normalized if column == _RESIDUAL and (norm or scale) else column
        self._norm(norm, column, output, rows, quantizes=self._is_quantized and not scale)
        if scale or (self._is_quantized and not norm):
            scaling = abi.Norm(
                rows, output if norm else column, output, size, NormKind.NONE, self._is_quantized
            )
            self._add(Kind.NORM, scaling.point(gain=scale and self._weights.floats(scale, size)))
        return output

    def _norm(
        self,
        norm: layout.Norm | None,
        source: int,
        output: int,
        rows: SpanSet = SpanSet.TOKENS,
        quantizes: bool = False,
    ) -> None:
        if norm:
            operation = self._normalization(norm, source, output, self._hidden_size, rows)
            operation.quantizes = quantizes
            self._add(Kind.NORM, operation)

    def _normalization(
        self, norm: layout.Norm, source: int, output: int, size: int, rows: SpanSet = SpanSet.TOKENS
    ) -> abi.Norm:
        gain, bias = (array and self._weights.floats(array, size) for array in (norm.gain, norm.bias))
        operation = abi.Norm(rows, source, output, size, NormKind[norm.kind.upper()], epsilon=norm.epsilon)
        return operation.point(gain=gain, bias=bias)

    def _project(
        self, linears: Sequence[layout.Linear], outputs: int, column: int, rows: SpanSet = SpanSet.TOKENS
    ) -> None:
        """Add linear layers that read one input and write side by side into the row's wide region."""
        require(sum(linear.weight.outputs for linear in linears) == outputs, "attention's sizes disagree")
        output = self._wide
        for linear in linears:
            operation = self._linear(linear, column, output)
            operation.rows = rows
            self._add(Kind.LINEAR, operation, waits=output == self._wide)
            output += linear.weight.outputs

    def _linear(
        self,
        linear: layout.Linear,
        column: int,
        output: int,
        activation: Activation = Activation.IDENTITY,
        update: Update = Update.ASSIGN,
        inputs: int = 0,
    ) -> abi.Linear:
        self.columns = max(self.columns, _aligned(output + linear.weight.outputs))
        operation = abi.Linear(SpanSet.TOKENS, column, output, activation, update)
        return operation.point(**self._weights_of(linear, inputs or self._hidden_size))

    def _weights_of(self, linear: layout.Linear, inputs: int) -> dict[str, object]:
        require((linear.weight.scales is not None) == self._is_quantized, "floats and integers are mixed")
        bias = None
        if linear.bias is not None:
            bias = packing.padded(self._weights.floats(linear.bias, linear.weight.outputs), PANEL)
        return {"matrix": self._weights.matrix(linear.weight, inputs), "bias": bias}

    def _cache(self, block: layout.Attention, keys: SpanSet, layer: int) -> abi.KvCache:
        """Describe one layer's KV cache, after checking that its heads agree with the other layers'."""
        inner = block.output.weight.inputs
        require(
            0 < block.heads <= inner and inner % block.heads == 0,
            f"{inner} values make no {block.heads} heads",
        )
        kv_heads = block.kv_heads
        require(block.heads % kv_heads == 0, f"{block.heads} heads make no {kv_heads} groups")
        kind = self._source_format if keys == SpanSet.SOURCE else self._cache_format
        cache = abi.KvCache(keys, layer, kind, kv_heads, block.head_size)
        known = self.caches.setdefault(keys, cache)
        require((known.heads, known.head_size) == (cache.heads, cache.head_size), "the layers' heads differ")
        self.caches[keys] = cache if layer >= known.layer else known
        return cache

    def _keys(
        self, cache: abi.KvCache, heads: int = 0, bias: layout.Array | None = None, block_size: int = 1
    ) -> abi.Keys:
        """Describe the keys that an attention reads. By default every key is visible.

        `heads` is the number of query heads, which only a relative position bias needs.
        """
        keys = abi.Keys(cache, -1, -1, block_size)
        if bias is None:
            return keys
        keys.max_distance = bias.shape[0] // 2
        table = self._weights.floats(bias, 2 * keys.max_distance + 1, heads)
        return keys.point(bias=np.ascontiguousarray(np.pad(table.T, [(0, 0), (PANEL, PANEL)], "edge")))

    def _scales(self, stored: layout.Array | None, size: int) -> Floats:
        require(size <= abi.MOST_INPUTS, f"the hidden size is {size}")
        return np.ones(size, np.float32) if stored is None else self._weights.floats(stored, size)

    def _add(self, kind: Kind, arguments: abi.Struct, waits: bool = True) -> None:
        self._kept.append(arguments)
        self._operations.append(abi.Operation(kind, waits, abi.address_of(arguments)))

    def _finish(self, *ending: tuple[Kind, abi.Struct]) -> Operations:
        """Return the operations so far, followed by `ending`, as a C array."""
        operations = [
            *self._operations,
            *(abi.Operation(kind, True, abi.address_of(each)) for kind, each in ending),
        ]
        return (abi.Operation * len(operations))(*operations)


def _cap(value: float | None) -> float:
    require(value is None or value >= _LEAST_CAP, f"a soft cap is {value}")
    return value or 0.0


def _aligned(columns: int) -> int:
    return packing.panel_count(columns) * PANEL

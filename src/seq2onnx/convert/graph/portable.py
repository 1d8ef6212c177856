"""Builds the encoder and decoder graphs that Optimum and transformers.js load.

The float inputs and outputs of both graphs are float32, in every precision.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from seq2onnx.convert.graph.attention import (
    FullBias,
    cached_self_attention,
    cross_attention_kv,
    grow_kv_cache,
    join_keys,
    key_offsets,
    multi_head,
    project,
    self_attention,
    split_heads,
    visible_keys,
)
from seq2onnx.convert.graph.builder import Builder, Operand, Shape, Value
from seq2onnx.convert.graph.linear import LinearLayers
from seq2onnx.convert.graph.rotary import Rotation
from seq2onnx.convert.graph.transformer import embed, output_logits, run_stack
from seq2onnx.convert.graph.weights import StoredModel
from seq2onnx.convert.graph.windows import WindowedAttention
from seq2onnx.convert.spec import Attention, Stack

# The consumers read these names.
_BATCH = "batch_size"
_SOURCE = "encoder_sequence_length"
_TARGET = "decoder_sequence_length"
_PAST = "past_decoder_sequence_length"
_PARTS = ("decoder.key", "decoder.value", "encoder.key", "encoder.value")


def build_encoder(model: StoredModel) -> Builder:
    """Build the graph that turns `input_ids` and `attention_mask` into `last_hidden_state`."""
    b, stack = Builder("encoder", model.float_type), model.spec.encoder
    ids = b.input("input_ids", np.int64, [_BATCH, _SOURCE])
    mask = b.input("attention_mask", np.int64, [_BATCH, _SOURCE])
    memory = encode(LinearLayers(b, model.encoder), stack, ids, mask)
    b.output(b.to_float32(memory), np.float32, [_BATCH, _SOURCE, stack.hidden_size], "last_hidden_state")
    return b


def encode(
    nn: LinearLayers, stack: Stack, ids: Value, mask: Value, table: LinearLayers | None = None
) -> Value:
    """Add the encoder's nodes to a graph, and return its hidden states.

    `table` holds the embedding when another data file stores it.
    """
    b = nn.b
    x, first = embed(nn, stack.embedding, ids, table=table), stack.layers[0].attention
    # Rotary models alternate windows with full attention, so chunks would not lower their peak memory.
    if first.window and not first.rotary:
        return run_stack(nn, stack, x, WindowedAttention(nn, first, mask))
    length = b.size(ids, 1)
    offsets = key_offsets(b, length, length) if first.bias or first.rotary else None
    bias = FullBias(nn, visible_keys(b, mask), b.size(ids, 0), length, offsets)
    rotation = _rotation(b, first, ids)
    return run_stack(nn, stack, x, lambda _, block, x: self_attention(nn, block, x, bias(block), rotation))


def _rotation(b: Builder, block: Attention, ids: Value, start: Operand = 0) -> Rotation | None:
    if block.rotary is None:
        return None
    return Rotation(b, b("Unsqueeze", b("Add", b.count_to(b.size(ids, 1)), start), [0]))


def build_decoder(model: StoredModel) -> Builder:
    """Build the merged decoder graph, which serves the first step and those that have a KV cache."""
    b, spec = Builder("decoder", model.float_type), model.spec
    nn, stack, first = LinearLayers(b, model.decoder), spec.decoder, spec.decoder.layers[0].attention

    def cache_shape(length: str) -> Shape:
        return [_BATCH, first.kv_heads, length, first.head_size]

    ids = b.input("input_ids", np.int64, [_BATCH, _TARGET])
    mask = b.input("encoder_attention_mask", np.int64, [_BATCH, _SOURCE])
    memory = b.input("encoder_hidden_states", np.float32, [_BATCH, _SOURCE, spec.encoder.hidden_size])
    past = [
        [
            b.input(f"past_key_values.{index}.{part}", np.float32, cache_shape(length))
            for part, length in zip(_PARTS, [_PAST] * 2 + [f"past_{_SOURCE}"] * 2, strict=True)
        ]
        for index in range(len(stack.layers))
    ]
    present: list[list[Value]] = [[] for _ in past]
    past_length = b.size(past[0][0], 2)
    is_first = b("Equal", b.size(past[0][2], 2), 0)
    self_bias = FullBias.causal(nn, ids, past_length)
    rotation = _rotation(b, first, ids, past_length)
    cross_bias = FullBias(nn, visible_keys(b, mask), b.size(ids, 0), b.size(ids, 1), None)

    # MatMulNBits stays out of the branches: Arm needs its weights in its own graph, and browsers load no
    # external weights there. So it runs at every step, on no tokens after the first.
    unread = None
    if nn.weights.precision == "int4":
        unread = b("Slice", memory, [0], b("Mul", b.cast(is_first, np.int64), b.size(memory, 1)), [1])

    def attend(index: int, block: Attention, x: Value) -> Value:
        cache = [b.from_float32(part) for part in past[index][:2]]
        if block.merged:
            query, *grown = grow_kv_cache(nn, block, x, cache, rotation)
            present[index] += map(b.to_float32, grown)
            bias = b("Concat", self_bias(block), cross_bias(stack.layers[index].source_attention), axis=3)
            return attend_to_source(index, query, bias, grown)
        attended, *grown = cached_self_attention(nn, block, x, self_bias(block), cache, rotation)
        present[index] += map(b.to_float32, grown)
        return attended

    def cross_attend(index: int, block: Attention, x: Value) -> Value:
        (query,) = project(nn, block, x, "query")
        return attend_to_source(index, query, cross_bias(block))

    def attend_to_source(index: int, query: Value, bias: Value, own: Sequence[Value] = ()) -> Value:
        """Add one layer's cross-attention. Keys and values in `own` go before the encoder's."""
        block = stack.layers[index].source_attention
        # Attention sits inside the branches, since a cache that left one would be copied at every step.
        prefill, reuse = b.subgraph("prefill"), b.subgraph("reuse")
        if unread is None:
            fresh = cross_attention_kv(LinearLayers(prefill, nn.weights), block, prefill.from_float32(memory))
        else:
            fresh = [split_heads(prefill, block, x) for x in project(nn, block, unread, "key", "value")]
        for branch, source in (prefill, fresh), (reuse, [*map(reuse.from_float32, past[index][2:])]):
            key, value = join_keys(branch, own, source) if own else source
            branch.output(multi_head(branch, block, query, key, value, bias), b.float_type)
        for part in fresh:
            prefill.output(prefill.to_float32(part), np.float32)
        for part in past[index][2:]:
            reuse.output(reuse("Slice", part, [0], [0], [2]), np.float32)
        attended, *cache = b.choose(is_first, prefill, reuse)
        present[index] += cache
        return attended

    x = run_stack(nn, stack, embed(nn, stack.embedding, ids, past_length), attend, cross_attend)
    logits = output_logits(nn, spec, x)
    b.output(logits, np.float32, [_BATCH, _TARGET, spec.head.weight.shape[0]], "logits")
    lengths = [f"{_PAST} + {_TARGET}"] * 2 + [f"{_SOURCE}_out"] * 2
    for index, caches in enumerate(present):
        for part, cache, length in zip(_PARTS, caches, lengths, strict=True):
            b.output(cache, np.float32, cache_shape(length), f"present.{index}.{part}")
    return b

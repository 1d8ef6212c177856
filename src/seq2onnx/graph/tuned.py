"""The graphs behind our own runtime. Changing their inputs or outputs needs a new TUNED_VERSION."""

from __future__ import annotations

import numpy as np

from seq2onnx.graph.attention import head_settings, key_offsets, multi_head, relative_bias
from seq2onnx.graph.builder import Builder, Value
from seq2onnx.graph.portable import encode
from seq2onnx.graph.products import Products
from seq2onnx.graph.transformer import embed, head_input, run_stack
from seq2onnx.graph.tuned_head import write_scores
from seq2onnx.graph.weights import StoredModel
from seq2onnx.spec import Attention, RelativeBias, Stack


def build_read(model: StoredModel) -> Builder:
    """Right-padded sources to each layer's cross-attention keys and values, [1, tokens, heads * size]."""
    b, spec = Builder("read"), model.spec
    ids = b.input("input_ids", np.int64, ["sources", "length"])
    mask = b.input("attention_mask", np.int64, ["sources", "length"])
    memory = _encode_packed(Products(b, model.encoder), spec.encoder, ids, mask)
    p = Products(b, model.decoder)
    for index, layer in enumerate(spec.decoder.layers):
        assert layer.cross_attention
        for name, part in (("key", layer.cross_attention.key), ("value", layer.cross_attention.value)):
            shape = [1, "tokens", part.weight.shape[0]]
            b.output(p.linear(memory, part), np.float32, shape, f"source_{name}.{index}")
    return b


def _encode_packed(p: Products, stack: Stack, ids: Value, mask: Value) -> Value:
    """Products see the real tokens only, end to end. Just attention sees the padded layout."""
    b = p.b
    flat_mask = b("Reshape", mask, [-1])
    real = b("NonZero", flat_mask)  # [1, tokens]
    places = b("Reshape", b("Sub", b("CumSum", flat_mask, 0), 1), b("Shape", mask))

    def pack(x: Value, width: int) -> Value:
        return b("Gather", b("Reshape", x, [-1, width]), real)

    def pad(x: Value) -> Value:
        return b("Gather", b("Squeeze", x, [0]), places)

    if stack.layers[0].attention.window:
        return pack(encode(p, stack, ids, mask), stack.width)

    length, key_mask = b.size(ids, 1), b.cast(mask, np.int32)
    biases: dict[RelativeBias | None, Value | None] = {None: None}

    def attend(index: int, block: Attention, x: Value) -> Value:
        if block.bias and block.bias not in biases:
            biases[block.bias] = relative_bias(p, block.bias, key_offsets(b, length, length))
        parts = [pad(p.linear(x, part)) for part in (block.query, block.key, block.value)]
        mixed = b("MultiHeadAttention", *parts, None, key_mask, biases[block.bias], **head_settings(block))
        return pack(mixed, block.heads * block.head_size)

    return run_stack(p, stack, pack(embed(p, stack, ids), stack.width), attend)


def build_step(model: StoredModel) -> Builder:
    """One decoder step for rows at different positions. The caller binds each cache as input and output."""
    b, spec = Builder("step"), model.spec
    p, stack, first = Products(b, model.decoder), spec.decoder, spec.decoder.layers[0].attention
    # GroupQueryAttention takes only head sizes that are multiples of 8.
    padding = -first.head_size % 8
    own_shape = ["rows", first.heads, "capacity", first.head_size + padding]
    source_shape = ["sources", first.heads, "length", first.head_size]
    ids = b.input("input_ids", np.int64, ["rows", "count"])
    start = b.input("positions", np.int64, ["rows", 1])
    source_bias = b.input("source_bias", np.float32, ["sources", first.heads, "queries", "length"])

    count = b.size(ids, 1)
    ends = b("Add", b("Reshape", start, [-1]), count)
    total = b("ReduceMax", ends)
    lengths = b.cast(b("Sub", ends, 1), np.int32), b.cast(total, np.int32)
    by_row = b.join(b("Shape", ids), -1)
    # The beams of one source become its queries, and so share its keys and values.
    by_source = b.join(b.size(source_bias, 0), b.size(source_bias, 2), -1)
    biases: dict[RelativeBias | None, Value | None] = {None: None}

    def attend(index: int, block: Attention, x: Value) -> Value:
        if block.bias and block.bias not in biases:
            biases[block.bias] = relative_bias(p, block.bias, key_offsets(b, count, total, start))
        cache = [b.input(f"{name}.{index}", np.float32, own_shape) for name in ("key", "value")]
        joined = _resize_heads(b, p.linear(x, block.query, block.key, block.value), block.head_size, padding)
        extras = (None, None, None, biases[block.bias]) if block.bias else ()
        settings = {**head_settings(block), "kv_num_heads": block.heads}
        mixed, *grown = b.multiple(
            "GroupQueryAttention", 3, joined, None, None, *cache, *lengths, *extras, **settings
        )
        for name, part in zip(("key", "value"), grown, strict=True):
            b.output(part, np.float32, own_shape, f"new_{name}.{index}")
        return _resize_heads(b, mixed, block.head_size + padding, -padding)

    def attend_source(index: int, block: Attention, x: Value) -> Value:
        key, value = (
            b.input(f"source_{name}.{index}", np.float32, source_shape) for name in ("key", "value")
        )
        query = b("Reshape", p.linear(x, block.query), by_source)
        return b("Reshape", multi_head(b, block, query, key, value, source_bias), by_row)

    x = embed(p, stack, ids, start, Products(b, model.target_embedding))
    write_scores(p, spec.head, head_input(p, spec, run_stack(p, stack, x, attend, attend_source)))
    return b


def _resize_heads(b: Builder, x: Value, size: int, change: int) -> Value:
    if change == 0:
        return x
    heads = b("Pad", b("Reshape", x, [0, 0, -1, size]), [0, 0, 0, 0, 0, 0, 0, change])
    return b("Reshape", heads, [0, 0, -1])


def build_take_rows() -> Builder:
    """Shortens and reorders a cache where it lies, for devices whose memory NumPy cannot reach."""
    b = Builder("take_rows")
    cache = b.input("cache", np.float32, ["rows", "heads", "length", "size"])
    cache = b("Slice", cache, [0], b.input("length", np.int64, [1]), [2])
    b.output(b("Gather", cache, b.input("rows", np.int64, ["kept"])), np.float32, [None] * 4, "taken")
    return b

"""The graphs behind our own runtime. Changing their inputs or outputs needs a new TUNED_VERSION."""

from __future__ import annotations

import numpy as np

from seq2onnx.convert.graph.attention import head_settings, key_offsets, relative_bias
from seq2onnx.convert.graph.builder import Builder, Shape, Value
from seq2onnx.convert.graph.linear import Products
from seq2onnx.convert.graph.portable import encode
from seq2onnx.convert.graph.transformer import embed, head_input, run_stack
from seq2onnx.convert.graph.tuned_attention import OwnAttention, SourceAttention, cache_type, project
from seq2onnx.convert.graph.tuned_head import write_scores
from seq2onnx.convert.graph.weights import StoredModel
from seq2onnx.convert.spec import Attention, RelativeBias, Stack


def build_read(model: StoredModel) -> Builder:
    """Right-padded sources to each layer's cross-attention keys and values, [1, tokens, heads * size]."""
    b, spec = Builder("read"), model.spec
    ids = b.input("input_ids", np.int64, ["sources", "length"])
    mask = b.input("attention_mask", np.int64, ["sources", "length"])
    memory = _encode_packed(Products(b, model.encoder, for_cpu=True), spec.encoder, ids, mask)
    p = Products(b, model.decoder)
    for index, layer in enumerate(spec.decoder.layers):
        block = layer.cross_attention
        assert block
        shape: Shape = [1, "tokens", block.heads * block.head_size]
        for part in ("key", "value"):
            b.output(project(p, block, memory, part), cache_type(block), shape, f"source_{part}.{index}")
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
    """One decoder step for sources at different positions. Each cache is bound as both input and output."""
    b, spec = Builder("step"), model.spec
    p, stack = Products(b, model.decoder, for_cpu=True), spec.decoder
    ids = b.input("input_ids", np.int64, ["rows", "count"])
    start = b.input("positions", np.int64, ["rows", 1])
    own, source = OwnAttention(p), SourceAttention(p)
    x = embed(p, stack, ids, start, Products(b, model.target_embedding))
    x = b("Reshape", x, b.join(source.count, -1, stack.width))  # [sources, queries, width]
    write_scores(p, spec.head, head_input(p, spec, run_stack(p, stack, x, own, source)))
    return b


def build_take_rows() -> Builder:
    """Shortens and reorders a cache where it lies, for devices whose memory NumPy cannot reach."""
    b = Builder("take_rows")
    cache = b.input("cache", np.float32, ["rows", "heads", "length", "size"])
    cache = b("Slice", cache, [0], b.input("length", np.int64, [1]), [2])
    b.output(b("Gather", cache, b.input("rows", np.int64, ["kept"])), np.float32, [None] * 4, "taken")
    return b

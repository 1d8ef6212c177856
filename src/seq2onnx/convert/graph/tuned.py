"""The graphs behind our own runtime. Changing their inputs or outputs needs a new TUNED_VERSION."""

from __future__ import annotations

import numpy as np

from seq2onnx.convert.graph.attention import QKV, head_settings, key_offsets, project, relative_bias
from seq2onnx.convert.graph.builder import Builder, Shape, Value
from seq2onnx.convert.graph.linear import LinearLayers
from seq2onnx.convert.graph.portable import encode
from seq2onnx.convert.graph.transformer import embed, head_input, run_stack
from seq2onnx.convert.graph.tuned_attention import (
    CrossAttention,
    SelfAttention,
    cache_type,
    project_for_cache,
)
from seq2onnx.convert.graph.tuned_head import write_scores
from seq2onnx.convert.graph.weights import StoredModel
from seq2onnx.convert.spec import Attention, RelativeBias, Stack


def build_prefill(model: StoredModel) -> Builder:
    """Right-padded sources to each layer's cross-attention keys and values, [1, tokens, heads * size]."""
    b, spec = Builder("read"), model.spec
    ids = b.input("input_ids", np.int64, ["sources", "length"])
    mask = b.input("attention_mask", np.int64, ["sources", "length"])
    memory = _encode_packed(LinearLayers(b, model.encoder, for_cpu=True), spec.encoder, ids, mask)
    nn = LinearLayers(b, model.decoder)
    for index, layer in enumerate(spec.decoder.layers):
        block = layer.cross_attention
        assert block
        shape: Shape = [1, "tokens", block.heads * block.head_size]
        for part in ("key", "value"):
            b.output(
                project_for_cache(nn, block, memory, part), cache_type(block), shape, f"source_{part}.{index}"
            )
    return b


def _encode_packed(nn: LinearLayers, stack: Stack, ids: Value, mask: Value) -> Value:
    """Linear layers see the real tokens only, end to end. Just attention sees the padded layout."""
    b = nn.b
    flat_mask = b("Reshape", mask, [-1])
    real = b("NonZero", flat_mask)  # [1, tokens]
    places = b("Reshape", b("Sub", b("CumSum", flat_mask, 0), 1), b("Shape", mask))

    def pack(x: Value, hidden_size: int) -> Value:
        return b("Gather", b("Reshape", x, [-1, hidden_size]), real)

    def pad(x: Value) -> Value:
        return b("Gather", b("Squeeze", x, [0]), places)

    if stack.layers[0].attention.window:
        return pack(encode(nn, stack, ids, mask), stack.hidden_size)

    length, key_mask = b.size(ids, 1), b.cast(mask, np.int32)
    biases: dict[RelativeBias | None, Value | None] = {None: None}

    def attend(index: int, block: Attention, x: Value) -> Value:
        if block.bias and block.bias not in biases:
            biases[block.bias] = relative_bias(nn, block.bias, key_offsets(b, length, length))
        parts = map(pad, project(nn, block, x, *QKV))
        attended = b("MultiHeadAttention", *parts, None, key_mask, biases[block.bias], **head_settings(block))
        return pack(attended, block.heads * block.head_size)

    return run_stack(nn, stack, pack(embed(nn, stack, ids), stack.hidden_size), attend)


def build_step(model: StoredModel) -> Builder:
    """One decoder step for sources at different positions. Each cache is bound as both input and output."""
    b, spec = Builder("step"), model.spec
    nn, stack = LinearLayers(b, model.decoder, for_cpu=True), spec.decoder
    ids = b.input("input_ids", np.int64, ["rows", "count"])
    start = b.input("positions", np.int64, ["rows", 1])
    self_attention, cross_attention = SelfAttention(nn), CrossAttention(nn)
    x = embed(nn, stack, ids, start, LinearLayers(b, model.target_embedding))
    x = b(
        "Reshape", x, b.join(cross_attention.count, -1, stack.hidden_size)
    )  # [sources, queries, hidden_size]
    write_scores(
        nn, spec.head, head_input(nn, spec, run_stack(nn, stack, x, self_attention, cross_attention))
    )
    return b


def build_take_rows() -> Builder:
    """Shortens and reorders a cache where it lies, for devices whose memory NumPy cannot reach."""
    b = Builder("take_rows")
    cache = b.input("cache", np.float32, ["rows", "heads", "length", "size"])
    cache = b("Slice", cache, [0], b.input("length", np.int64, [1]), [2])
    b.output(b("Gather", cache, b.input("rows", np.int64, ["kept"])), np.float32, [None] * 4, "taken")
    return b

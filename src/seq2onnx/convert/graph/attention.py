"""Attention's parts in the form that every runtime accepts: one full bias for position, padding and order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from seq2onnx.convert.graph.builder import Builder, Operand, Value
from seq2onnx.convert.graph.linear import LinearLayers
from seq2onnx.convert.spec import Attention, RelativeBias

Part = Literal["query", "key", "value"]
QKV: tuple[Part, ...] = ("query", "key", "value")


def project(
    nn: LinearLayers, block: Attention, x: Value, *parts: Part, fused: bool = False
) -> Sequence[Value]:
    """Queries, keys or values, each [batch, tokens, heads * size]. `fused` takes them from one matmul."""
    linears = [getattr(block, part) for part in parts]
    if not fused:
        return [nn.linear(x, linear) for linear in linears]
    sizes = [linear.weight.shape[0] for linear in linears]  # WebGPU in transformers.js 3 cannot work them out
    return nn.b.multiple("Split", len(parts), nn.linear(x, *linears), sizes, axis=-1)


def multi_head(b: Builder, block: Attention, query: Value, key: Value, value: Value, bias: Value) -> Value:
    """`key` and `value` are [batch, keys, heads * size] or [batch, heads, keys, size]."""
    return b("MultiHeadAttention", query, key, value, None, None, bias, **head_settings(block))


def head_settings(block: Attention) -> dict[str, float]:
    return {"num_heads": block.heads, "scale": float(block.scale)}


def cached_self_attention(
    nn: LinearLayers, block: Attention, x: Value, bias: Value, past: Sequence[Value]
) -> Sequence[Value]:
    """The attention output, then the KV cache grown by this step."""
    parts = project(nn, block, x, *QKV, fused=True)
    return nn.b.multiple("MultiHeadAttention", 3, *parts, None, None, bias, *past, **head_settings(block))


def cross_attention_kv(nn: LinearLayers, block: Attention, memory: Value) -> list[Value]:
    """Cross-attention keys and values, [batch, heads, tokens, size]."""
    return [split_heads(nn.b, block, part) for part in project(nn, block, memory, "key", "value")]


def split_heads(b: Builder, block: Attention, x: Value) -> Value:
    return b("Transpose", b("Reshape", x, [0, 0, block.heads, block.head_size]), perm=[0, 2, 1, 3])


def relative_bias(nn: LinearLayers, bias: RelativeBias, offsets: Value) -> Value:
    """From key minus query, [batch, queries, keys], to [batch, heads, queries, keys]."""
    b, limit = nn.b, bias.max_distance
    index = b("Add", b("Clip", offsets, -limit, limit), limit)
    return b("Transpose", b("Gather", nn.widen(nn.weights.bias_by_offset(bias)), index), perm=[0, 3, 1, 2])


def key_offsets(b: Builder, queries: Value, keys: Value, start: Operand = 0) -> Value:
    """Key position minus query position, [batch or 1, queries, keys]. Queries begin at `start`."""
    positions = b("Add", b("Unsqueeze", b.count_to(queries), [0]), start)
    return b("Sub", b.count_to(keys), b("Unsqueeze", positions, [-1]))


def hide(b: Builder, visible: Value, bias: Operand = 0.0) -> Value:
    """`bias` where a key is visible, and otherwise a value that softmax turns into zero."""
    return b("Where", visible, bias, -1e4 if b.float_type == np.float16 else -1e30)


def visible_keys(b: Builder, mask: Value) -> Value:
    """From an attention mask to [batch, 1, 1, keys]."""
    return b("Unsqueeze", b.cast(mask, bool), [1, 2])


class FullBias:
    """Biases [batch, heads, queries, keys], built once for the layers that share a position table."""

    def __init__(
        self, nn: LinearLayers, visible: Value, batch: Value, queries: Value, offsets: Value | None
    ) -> None:
        self._nn, self._visible, self._offsets = nn, visible, offsets
        self._batch, self._queries = batch, queries
        self._built: dict[RelativeBias | None, Value] = {}

    @classmethod
    def causal(cls, nn: LinearLayers, ids: Value, past_length: Value) -> FullBias:
        b = nn.b
        queries = b.size(ids, 1)
        offsets = key_offsets(b, queries, b("Add", past_length, queries), past_length)
        return cls(nn, b("Unsqueeze", b("Less", offsets, 1), [1]), b.size(ids, 0), queries, offsets)

    def __call__(self, block: Attention) -> Value:
        if block.bias not in self._built:
            b = self._nn.b
            position: Operand = 0.0
            if block.bias:
                assert self._offsets is not None
                position = relative_bias(self._nn, block.bias, self._offsets)
            # Some runtimes silently misread a bias that relies on broadcasting.
            shape = b.join(self._batch, block.heads, self._queries, 1)
            self._built[block.bias] = b("Expand", hide(b, self._visible, position), shape)
        return self._built[block.bias]

"""Builds the nodes of attention, in a form that every runtime accepts.

Relative positions, padding and causal order all go into one bias, which has the full shape of the scores.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from seq2onnx.convert.graph.builder import Builder, Operand, Value
from seq2onnx.convert.graph.linear import LinearLayers
from seq2onnx.convert.graph.rotary import Rotation
from seq2onnx.convert.graph.transformer import normalize, soft_cap
from seq2onnx.convert.spec import Attention, RelativeBias

Part = Literal["query", "key", "value"]
QKV: tuple[Part, ...] = ("query", "key", "value")


def project(
    nn: LinearLayers,
    block: Attention,
    x: Value,
    *parts: Part,
    fused: bool = False,
    rotation: Rotation | None = None,
) -> Sequence[Value]:
    """Project `x` to an attention's queries, keys or values, each [batch, tokens, heads * size].

    With `fused`, all the parts come from one matmul.
    """
    b, linears = nn.b, [getattr(block, part) for part in parts]
    if fused:
        sizes = [linear.weight.shape[0] for linear in linears]  # transformers.js 3's WebGPU needs them
        projected = b.multiple("Split", len(parts), nn.linear(x, *linears), sizes, axis=-1)
    else:
        projected = [nn.linear(x, linear) for linear in linears]

    def in_each_head(part: Part, y: Value) -> Value:
        norm, heads = (block.query_norm, block.heads) if part == "query" else (block.key_norm, block.kv_heads)
        if part == "value" or not (norm or block.rotary):
            return y
        y = normalize(nn, norm, b("Reshape", y, [0, 0, heads, block.head_size]))
        if block.rotary:
            assert rotation
            y = rotation(y, block.rotary)
        return b("Reshape", y, [0, 0, heads * block.head_size])

    return list(map(in_each_head, parts, projected))


def multi_head(b: Builder, block: Attention, query: Value, key: Value, value: Value, bias: Value) -> Value:
    """Attend from the queries to the keys and values, and return [batch, queries, heads * size].

    `key` and `value` are [batch, KV heads, keys, size]. The fused operator also takes them unsplit.
    """
    if _has_fused_operator(block):
        return b("MultiHeadAttention", query, key, value, None, None, bias, **head_settings(block))
    # The heads of a group become more queries of their one KV head, so no key or value is repeated.
    query = b(
        "Reshape", split_heads(b, block, query, is_query=True), [0, block.kv_heads, -1, block.head_size]
    )
    # In float32, since scores that are not yet scaled or capped can overflow fp16.
    scores = b("MatMul", b.to_float32(query), b("Transpose", b.to_float32(key), perm=[0, 1, 3, 2]))
    scores = soft_cap(b, b("Mul", scores, np.float32(block.scale)), block.score_cap)
    scores = b("Add", scores, b("Reshape", b.to_float32(bias), [0, block.kv_heads, -1, 0]))
    attended = b("MatMul", b.from_float32(b("Softmax", scores, axis=-1)), value)
    by_head = b("Reshape", attended, [0, block.heads, -1, block.head_size])
    return b("Reshape", b("Transpose", by_head, perm=[0, 2, 1, 3]), [0, 0, -1])


def _has_fused_operator(block: Attention) -> bool:
    return block.kv_heads == block.heads and block.score_cap is None


def head_settings(block: Attention) -> dict[str, float]:
    """Return the attributes of an attention block's MultiHeadAttention node: head count and scale."""
    return {"num_heads": block.heads, "scale": float(block.scale)}


def self_attention(
    nn: LinearLayers, block: Attention, x: Value, bias: Value, rotation: Rotation | None
) -> Value:
    """Attend from each token of `x` to all of them, with no KV cache, as an encoder does."""
    query, key, value = project(nn, block, x, *QKV, rotation=rotation)
    if not _has_fused_operator(block):
        key, value = split_heads(nn.b, block, key), split_heads(nn.b, block, value)
    return multi_head(nn.b, block, query, key, value, bias)


def cached_self_attention(
    nn: LinearLayers,
    block: Attention,
    x: Value,
    bias: Value,
    past: Sequence[Value],
    rotation: Rotation | None,
) -> Sequence[Value]:
    """Attend from new tokens to the KV cache and themselves. Return the output, then the grown cache."""
    if not _has_fused_operator(block):
        query, key, value = grow_kv_cache(nn, block, x, past, rotation)
        return multi_head(nn.b, block, query, key, value, bias), key, value
    parts = project(nn, block, x, *QKV, fused=True, rotation=rotation)
    return nn.b.multiple("MultiHeadAttention", 3, *parts, None, None, bias, *past, **head_settings(block))


def grow_kv_cache(
    nn: LinearLayers, block: Attention, x: Value, past: Sequence[Value], rotation: Rotation | None
) -> list[Value]:
    """Project new tokens for attention. Return their queries, then the KV cache extended with them."""
    query, *new = project(nn, block, x, *QKV, fused=True, rotation=rotation)
    return [query, *join_keys(nn.b, past, [split_heads(nn.b, block, part) for part in new])]


def join_keys(b: Builder, first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
    """Concatenate two pairs of keys and values along the token axis."""
    return [b("Concat", *pair, axis=2) for pair in zip(first, second, strict=True)]


def cross_attention_kv(nn: LinearLayers, block: Attention, memory: Value) -> list[Value]:
    """Project the encoder's output to cross-attention keys and values, [batch, KV heads, tokens, size]."""
    return [split_heads(nn.b, block, part) for part in project(nn, block, memory, "key", "value")]


def split_heads(b: Builder, block: Attention, x: Value, is_query: bool = False) -> Value:
    """Reshape [batch, tokens, heads * size] to [batch, heads, tokens, size]."""
    heads = block.heads if is_query else block.kv_heads
    return b("Transpose", b("Reshape", x, [0, 0, heads, block.head_size]), perm=[0, 2, 1, 3])


def relative_bias(nn: LinearLayers, bias: RelativeBias, offsets: Value) -> Value:
    """Look up T5's position bias, [batch, heads, queries, keys], for each offset of a key from a query."""
    b, limit = nn.b, bias.max_distance
    index = b("Add", b("Clip", offsets, -limit, limit), limit)
    return b("Transpose", b("Gather", nn.widen(nn.weights.bias_by_offset(bias)), index), perm=[0, 3, 1, 2])


def key_offsets(b: Builder, queries: Value, keys: Value, start: Operand = 0) -> Value:
    """Return each key's position minus each query's, [batch or 1, queries, keys].

    `queries` and `keys` are counts. The first query is at position `start`.
    """
    positions = b("Add", b("Unsqueeze", b.count_to(queries), [0]), start)
    return b("Sub", b.count_to(keys), b("Unsqueeze", positions, [-1]))


def hide(b: Builder, visible: Value, bias: Operand = 0.0) -> Value:
    """Return `bias` where a key is visible, and elsewhere a value that softmax turns into zero."""
    return b("Where", visible, bias, -1e4 if b.float_type == np.float16 else -1e30)


def visible_keys(b: Builder, mask: Value) -> Value:
    """Turn an attention mask into booleans [batch, 1, 1, keys] that are false for padding."""
    return b("Unsqueeze", b.cast(mask, bool), [1, 2])


class FullBias:
    """Builds each layer's attention bias, [batch, heads, queries, keys], from the mask and the positions.

    Layers that have the same position table and window share one bias.
    """

    def __init__(
        self, nn: LinearLayers, visible: Value, batch: Value, queries: Value, offsets: Value | None
    ) -> None:
        self._nn, self._visible, self._offsets = nn, visible, offsets
        self._batch, self._queries = batch, queries
        self._built: dict[object, Value] = {}

    @classmethod
    def causal(cls, nn: LinearLayers, ids: Value, past_length: Value) -> FullBias:
        """Create a decoder's attention biases, which let a token see the KV cache and no later token."""
        b = nn.b
        queries = b.size(ids, 1)
        offsets = key_offsets(b, queries, b("Add", past_length, queries), past_length)
        return cls(nn, b("Unsqueeze", b("Less", offsets, 1), [1]), b.size(ids, 0), queries, offsets)

    def __call__(self, block: Attention) -> Value:
        window = block.window
        key = block.bias, window
        if key not in self._built:
            b, visible = self._nn.b, self._visible
            position: Operand = 0.0
            if block.bias:
                assert self._offsets is not None
                position = relative_bias(self._nn, block.bias, self._offsets)
            if window:
                is_near = b("Equal", b("Clip", self._offsets, -window.behind, window.ahead), self._offsets)
                visible = b("And", visible, b("Unsqueeze", is_near, [1]))
            # Some runtimes silently misread a bias that relies on broadcasting.
            shape = b.join(self._batch, block.heads, self._queries, 1)
            self._built[key] = b("Expand", hide(b, visible, position), shape)
        return self._built[key]

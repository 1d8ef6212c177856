"""The tuned decoder's attention. A source's rows are its queries, so its beams share one cache.

An int8 KV cache cuts the memory that a step reads to a quarter. Both operands of those
matmuls are unsigned, a form that no processor saturates.
"""

from __future__ import annotations

import numpy as np

from seq2onnx.convert.graph.attention import split_heads
from seq2onnx.convert.graph.builder import Builder, Shape, Value
from seq2onnx.convert.graph.linear import LinearLayers
from seq2onnx.convert.spec import Attention, RelativeBias

_MIDDLE = np.uint8(128)
_HIDDEN = np.float32(-1e30)
_SWAP_LAST = [0, 1, 3, 2]


def cache_type(block: Attention) -> type[np.generic]:
    return np.uint8 if block.kv_scales else np.float32


def project_for_cache(nn: LinearLayers, block: Attention, x: Value, *parts: str) -> Value:
    """Some of query, key and value side by side, as the caches hold them."""
    linears = [getattr(block, part) for part in parts]
    if block.kv_scales is None:
        return nn.linear(x, *linears)
    scaled = nn.linear(x, *linears, times=nn.floats(*(getattr(block.kv_scales, part) for part in parts)))
    return nn.b("QuantizeLinear", scaled, 1.0, _MIDDLE)


class SelfAttention:
    """Writes each new token into a slot of its source's cache, in place, then attends over all the slots."""

    def __init__(self, nn: LinearLayers) -> None:
        self._nn = nn
        # Source, head and slot for each new key.
        self._places = nn.b.input("places", np.int64, ["sources", "heads", "queries", 3])
        # How far back each slot's token lies from each query, or negative when the query must not see it.
        self._distances = nn.b.input("distances", np.int64, ["sources", "queries", "slots"])
        self._biases: dict[RelativeBias | None, Value] = {}

    def __call__(self, index: int, block: Attention, x: Value) -> Value:
        nn, b = self._nn, self._nn.b
        joined = b(
            "Reshape", project_for_cache(nn, block, x, "query", "key", "value"), [0, 0, -1, block.head_size]
        )
        query, *new = b.multiple(
            "Split", 3, b("Transpose", joined, perm=[0, 2, 1, 3]), [block.heads] * 3, axis=1
        )
        dtype = cache_type(block)
        shape: Shape = ["sources", block.heads, "slots", block.head_size]
        caches = []
        for name, part in zip(("key", "value"), new, strict=True):
            caches.append(b("ScatterND", b.input(f"{name}.{index}", dtype, shape), self._places, part))
            b.output(caches[-1], dtype, shape, f"new_{name}.{index}")
        keys = b("Transpose", caches[0], perm=_SWAP_LAST) if block.kv_scales else caches[0]
        if block.bias not in self._biases:
            self._biases[block.bias] = self._bias(block.bias)
        return _attend(nn, block, query, keys, caches[1], self._biases[block.bias])

    def _bias(self, bias: RelativeBias | None) -> Value:
        nn, b = self._nn, self._nn.b
        if bias is None:
            return b("Unsqueeze", b("Where", b("Less", self._distances, 0), _HIDDEN, 0.0), [1])
        limit = bias.max_distance
        past = b("Slice", nn.widen(nn.weights.bias_by_offset(bias)), [0], [limit + 1])
        table = b("Concat", past, np.full((1, bias.table.shape[1]), _HIDDEN), axis=0)
        rows = b("Gather", table, b("Sub", limit, b("Clip", self._distances, -1, limit)))
        return b("Transpose", rows, perm=[0, 3, 1, 2])


class CrossAttention:
    def __init__(self, nn: LinearLayers) -> None:
        self._nn = nn
        self._bias = nn.b.input("source_bias", np.float32, ["sources", 1, 1, "length"])
        self.count = nn.b.size(self._bias, 0)

    def __call__(self, index: int, block: Attention, x: Value) -> Value:
        nn, b = self._nn, self._nn.b
        shape: Shape = ["sources", block.heads, "length", block.head_size]
        key_shape = [shape[axis] for axis in _SWAP_LAST] if block.kv_scales else shape
        keys = b.input(f"source_key.{index}", cache_type(block), key_shape)
        values = b.input(f"source_value.{index}", cache_type(block), shape)
        return _attend(
            nn,
            block,
            split_heads(b, block, project_for_cache(nn, block, x, "query")),
            keys,
            values,
            self._bias,
        )


def _attend(
    nn: LinearLayers, block: Attention, query: Value, keys: Value, values: Value, bias: Value
) -> Value:
    """Operands are [sources, heads, tokens, size], except that byte keys have their last two axes swapped."""
    b, scales = nn.b, block.kv_scales
    if scales:
        scores = b("MatMulIntegerToFloat", query, keys, nn.floats(scales.scores), 1.0, _MIDDLE, _MIDDLE)
        shares, steps, _ = nn.quantize_positive(b("Softmax", b("Add", scores, bias)))
        attended = b("MatMulIntegerToFloat", shares, values, steps, nn.floats(scales.output), None, _MIDDLE)
    else:
        attended = b("MatMul", b("Softmax", b("Add", _float_scores(b, block, query, keys), bias)), values)
    return b("Reshape", b("Transpose", attended, perm=[0, 2, 1, 3]), [0, 0, -1])


def _float_scores(b: Builder, block: Attention, query: Value, keys: Value) -> Value:
    # The right operand is copied into a packed form at every call, so the small one goes there.
    scores = b("Transpose", b("MatMul", keys, b("Transpose", query, perm=_SWAP_LAST)), perm=_SWAP_LAST)
    return scores if block.scale == 1 else b("Mul", scores, float(block.scale))

"""The transformer, written once. A graph supplies only how attention finds its keys and values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from seq2onnx.convert.graph.builder import Operand, Value
from seq2onnx.convert.graph.linear import Products
from seq2onnx.convert.spec import Attention, FeedForward, Norm, Spec, Stack

# From a layer's index, its block and the block's input, to the mixed heads before the output product.
Attend = Callable[[int, Attention, Value], Value]


def embed(p: Products, stack: Stack, ids: Value, start: Operand = 0, table: Products | None = None) -> Value:
    """`ids` is [batch, tokens], and `start` their first position, for all rows or as [batch, 1].

    `table` holds the embedding, when another data file does.
    """
    b = p.b
    x = (table or p).embed(stack.embedding, ids)
    if stack.embedding_scale != 1:
        x = b("Mul", x, float(stack.embedding_scale))
    if stack.positions is None:
        return x
    if stack.positions.skipped_token is None:
        positions, counted = b("Add", b.count_to(b.size(ids, 1)), start), None
    else:
        counted = b("Not", b("Equal", ids, stack.positions.skipped_token))
        positions = b("Sub", b("Add", b("CumSum", b.cast(counted, np.int64), 1), start), 1)
    vectors = p.look_up(stack.positions.table, positions)
    if counted is not None:
        vectors = b("Mul", vectors, b("Unsqueeze", b.cast(counted, b.float_type), [-1]))
    return b("Add", x, vectors)


def run_stack(
    p: Products, stack: Stack, x: Value, attend: Attend, attend_source: Attend | None = None
) -> Value:
    """Embeddings to the stack's output."""
    x = normalize(p, stack.embedding_norm, x)
    norms, blocks = zip(*_blocks(p, stack, attend, attend_source), strict=True)
    if not stack.norm_first:
        for norm, block in zip(norms, blocks, strict=True):
            x, _ = _add_and_normalize(p, norm, x, block(x))
        return normalize(p, stack.final_norm, x)
    normalized = normalize(p, norms[0], x)
    for block, next_norm in zip(blocks, (*norms[1:], stack.final_norm), strict=True):
        normalized, x = _add_and_normalize(p, next_norm, x, block(normalized))
    return normalized


def head_input(p: Products, spec: Spec, x: Value) -> Value:
    return x if spec.output_scale == 1 else p.b("Mul", x, float(spec.output_scale))


def normalize(p: Products, norm: Norm | None, x: Value) -> Value:
    if norm is None:
        return x
    operator = "LayerNormalization" if norm.bias else "SimplifiedLayerNormalization"
    return p.b(operator, x, *_norm_weights(p, norm), axis=-1, epsilon=float(norm.epsilon))


def _add_and_normalize(p: Products, norm: Norm | None, x: Value, update: Value) -> tuple[Value, Value]:
    """The normalized sum, and the sum."""
    # The fused operator saves a GPU a launch, but its CPU kernel is several times slower than the two apart.
    if norm is None or p.for_cpu:
        total = p.b("Add", x, update)
        return normalize(p, norm, total), total
    operator = "SkipLayerNormalization" if norm.bias else "SkipSimplifiedLayerNormalization"
    outputs = p.b.multiple(operator, 4, update, x, *_norm_weights(p, norm), epsilon=float(norm.epsilon))
    outputs[1].name = outputs[2].name = ""  # statistics for training, which WebGPU does not produce
    return outputs[0], outputs[3]


def _norm_weights(p: Products, norm: Norm) -> list[Value]:
    return [p.floats(tensor) for tensor in (norm.gain, norm.bias) if tensor]


def _blocks(
    p: Products, stack: Stack, attend: Attend, attend_source: Attend | None
) -> Iterator[tuple[Norm, Callable[[Value], Value]]]:
    def attention(mix: Attend, index: int, block: Attention, x: Value) -> Value:
        return p.linear(mix(index, block, x), block.output)

    for index, layer in enumerate(stack.layers):
        yield layer.attention.norm, partial(attention, attend, index, layer.attention)
        if layer.cross_attention and attend_source:
            yield layer.cross_attention.norm, partial(attention, attend_source, index, layer.cross_attention)
        yield layer.feed_forward.norm, partial(_feed_forward, p, layer.feed_forward)


def _feed_forward(p: Products, block: FeedForward, x: Value) -> Value:
    b = p.b
    hidden = p.linear(x, block.gate or block.up)
    if block.activation == "relu" and block.gate is None:
        return p.linear(hidden, block.down, relu_first=True)
    if block.activation == "silu":
        hidden = b("Mul", hidden, b("Sigmoid", hidden))
    else:
        hidden = b({"relu": "Relu", "gelu": "Gelu", "gelu_tanh": "FastGelu"}[block.activation], hidden)
    if block.gate:
        hidden = b("Mul", hidden, p.linear(x, block.up))
    return p.linear(hidden, block.down)

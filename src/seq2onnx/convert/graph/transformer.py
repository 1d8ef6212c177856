"""Builds the transformer's layers for every graph. Each graph supplies its own way of attending."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from seq2onnx.convert.graph.builder import Builder, Operand, Value
from seq2onnx.convert.graph.fusion import fuse_skip_norms
from seq2onnx.convert.graph.linear import LinearLayers
from seq2onnx.convert.spec import Attention, Embedding, FeedForward, Norm, Spec, Stack

# From a layer's index, its block and the block's input, to the attention output before its projection.
Attend = Callable[[int, Attention, Value], Value]


def embed(
    nn: LinearLayers, embedding: Embedding, ids: Value, start: Operand = 0, table: LinearLayers | None = None
) -> Value:
    """Embed `ids` [batch, tokens], and add the vectors of their positions if the model has such a table.

    `start` is the first position, for all rows or as [batch, 1]. `table` holds the embedding when another
    data file does.
    """
    b = nn.b
    x = (table or nn).embed(embedding, ids)
    if embedding.scale != 1:
        x = b("Mul", x, float(embedding.scale))
    if replaced := embedding.replacement:
        x = b("Where", b("Unsqueeze", b("Equal", ids, replaced.token), [-1]), nn.floats(replaced.vector), x)
    if embedding.positions is None:
        return x
    if embedding.skipped_token is None:
        positions, counted = b("Add", b.count_to(b.size(ids, 1)), start), None
    else:
        counted = b("Not", b("Equal", ids, embedding.skipped_token))
        positions = b("Sub", b("Add", b("CumSum", b.cast(counted, np.int64), 1), start), 1)
    vectors = nn.look_up(embedding.positions, positions)
    if counted is not None:
        vectors = b("Mul", vectors, b("Unsqueeze", b.cast(counted, b.float_type), [-1]))
    return b("Add", x, vectors)


def run_stack(
    nn: LinearLayers, stack: Stack, x: Value, self_attend: Attend, cross_attend: Attend | None = None
) -> Value:
    """Run embeddings through all the layers of an encoder or a decoder, and return its output."""
    sums: list[Value] = []

    def residual(x: Value, block: Attention | FeedForward, run: Callable[[Value], Value]) -> Value:
        y = run(normalize(nn, block.norm, x) if stack.norm_first else x)
        sums.append(nn.b("Add", normalize(nn, block.output_norm, y), x))
        return sums[-1] if stack.norm_first else normalize(nn, block.norm, sums[-1])

    def attention(attend: Attend, index: int, block: Attention, x: Value) -> Value:
        return nn.linear(attend(index, block, x), block.output)

    x = normalize(nn, stack.embedding.norm, x)
    for index, layer in enumerate(stack.layers):
        x = residual(x, layer.attention, partial(attention, self_attend, index, layer.attention))
        if (block := layer.cross_attention) and cross_attend:
            x = residual(x, block, partial(attention, cross_attend, index, block))
        x = residual(x, layer.feed_forward, partial(_feed_forward, nn, layer.feed_forward))
    x = normalize(nn, stack.final_norm, x)
    return fuse_skip_norms(nn.b, sums, x)


def output_logits(nn: LinearLayers, spec: Spec, x: Value, table: LinearLayers | None = None) -> Value:
    """Turn the decoder's output into float32 logits. `table` holds a float head that is stored elsewhere."""
    if spec.output_scale != 1:
        x = nn.b("Mul", x, float(spec.output_scale))
    return soft_cap(nn.b, nn.b.to_float32(nn.head(x, spec.head, table or nn)), spec.logit_cap)


def soft_cap(b: Builder, x: Value, cap: float | None) -> Value:
    """Squash float32 values into the range from -cap to cap with tanh, if there is a cap."""
    return x if cap is None else b("Mul", b("Tanh", b("Div", x, np.float32(cap))), np.float32(cap))


def normalize(nn: LinearLayers, norm: Norm | None, x: Value) -> Value:
    """Apply a layer norm or an RMS norm. With None, return `x` as it is."""
    if norm is None:
        return x
    operator = "LayerNormalization" if norm.kind == "layer" else "SimplifiedLayerNormalization"
    weights = [nn.floats(tensor) for tensor in (norm.gain, norm.bias) if tensor]
    return nn.b(operator, x, *weights, axis=-1, epsilon=float(norm.epsilon))


def _feed_forward(nn: LinearLayers, block: FeedForward, x: Value) -> Value:
    b = nn.b
    hidden = nn.linear(x, block.gate or block.up)
    if block.activation == "relu" and block.gate is None:
        return nn.linear(hidden, block.down, relu_first=True)
    if block.activation == "silu":
        hidden = b("Mul", hidden, b("Sigmoid", hidden))
    else:
        hidden = b({"relu": "Relu", "gelu": "Gelu", "gelu_tanh": "FastGelu"}[block.activation], hidden)
    if block.gate:
        hidden = b("Mul", hidden, nn.linear(x, block.up))
    return nn.linear(hidden, block.down)

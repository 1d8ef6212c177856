"""Recording where the portable graphs stored each weight, for the native engine."""

from __future__ import annotations

import math
from typing import Any, cast

import onnx_ir as ir

from seq2onnx.convert import spec
from seq2onnx.convert.graph.weights import StoredModel, StoredWeights
from seq2onnx.convert.tensor import Tensor
from seq2onnx.formats import layout


def describe(model: StoredModel) -> layout.Layout:
    """Ask for each weight in the form that the graphs did, or it would be stored a second time."""
    encoder, decoder = _Side(model, model.encoder), _Side(model, model.decoder)
    source, target = (
        encoder if weights is model.encoder else decoder
        for weights in (model.source_embedding, model.target_embedding)
    )
    head = model.spec.head
    if model.decoder.is_quantized:
        matrix = decoder.matrix([head.weight], "int8")
    else:
        matrix = (target if head.weight is model.spec.decoder.embedding else decoder).table(head.weight)
    return layout.Layout(
        encoder.stack(model.spec.encoder, source),
        decoder.stack(model.spec.decoder, target),
        model.spec.output_scale,
        layout.Linear(matrix, decoder.floats(head.bias), decoder.floats(head.input_scale)),
        model.spec.logit_cap,
    )


class _Side:
    def __init__(self, model: StoredModel, weights: StoredWeights) -> None:
        self._weights, self._is_decoder = weights, weights is model.decoder

    def stack(self, stack: spec.Stack, embedding_side: _Side) -> layout.Stack:
        table, channel_scales = embedding_side.embedding(stack)
        positions, replaced = stack.positions, stack.replacement
        embedding = layout.Embedding(
            table,
            channel_scales,
            stack.embedding_scale,
            self.table(positions.table) if positions else None,
            positions.skipped_token if positions else None,
            self.optional_norm(stack.embedding_norm),
            layout.Replacement(replaced.token, self.array(self._weights.floats(replaced.vector)))
            if replaced
            else None,
        )
        layers = tuple(
            layout.Layer(
                self.attention(layer.attention, fused=self._is_decoder),
                self.attention(layer.cross_attention, fused=False) if layer.cross_attention else None,
                self.feed_forward(layer.feed_forward),
            )
            for layer in stack.layers
        )
        return layout.Stack(embedding, layers, stack.norm_first, self.optional_norm(stack.final_norm))

    def attention(self, block: spec.Attention, fused: bool) -> layout.Attention:
        parts, merged = (block.query, block.key, block.value), block.merged
        blocks = block.window.global_blocks if block.window else None
        return layout.Attention(
            self.norm(block.norm),
            (self.linear(*parts),) if fused else tuple(map(self.linear, parts)),
            self.linear(block.output),
            block.heads,
            block.scale,
            self.bias(block.bias) if block.bias else None,
            block.window.behind if block.window else None,
            self.summaries(blocks) if blocks else None,
            window_ahead=block.window.ahead if block.window else None,
            kv_heads=block.kv_heads,
            rotary=block.rotary,
            score_cap=block.score_cap,
            query_norm=self.optional_norm(block.query_norm),
            key_norm=self.optional_norm(block.key_norm),
            output_norm=self.optional_norm(block.output_norm),
            merged=(self.linear(merged.key), self.linear(merged.value)) if merged else None,
        )

    def summaries(self, blocks: spec.GlobalBlocks) -> layout.Summaries:
        return layout.Summaries(blocks.block_size, self.norm(blocks.norm), self.bias(blocks.bias))

    def feed_forward(self, block: spec.FeedForward) -> layout.FeedForward:
        gate = self.linear(block.gate) if block.gate else None
        return layout.FeedForward(
            self.norm(block.norm),
            gate,
            self.linear(block.up),
            self.linear(block.down),
            block.activation,
            self.optional_norm(block.output_norm),
        )

    def norm(self, norm: spec.Norm) -> layout.Norm:
        gain = self.array(self._weights.floats(norm.gain))
        return layout.Norm(norm.kind, gain, self.floats(norm.bias), norm.epsilon)

    def optional_norm(self, norm: spec.Norm | None) -> layout.Norm | None:
        return self.norm(norm) if norm else None

    def linear(self, *linears: spec.Linear) -> layout.Linear:
        matrix = self.matrix([linear.weight for linear in linears], self._weights.precision)
        biases = self.floats(*(linear.bias for linear in linears))
        return layout.Linear(matrix, biases, self.floats(linears[0].input_scale))

    def matrix(self, tensors: list[Tensor], precision: str) -> layout.Matrix:
        size = tensors[0].shape[1], sum(tensor.shape[0] for tensor in tensors)
        if precision not in ("int8", "int4"):
            return layout.Matrix(*size, self.array(self._weights.float_matrix(*tensors)), False)
        store = self._weights.int8_matrix if precision == "int8" else self._weights.int4_matrix
        values, scales = store(*tensors)
        return layout.Matrix(*size, self.array(values), precision == "int4", self.vector(scales))

    def table(self, tensor: Tensor) -> layout.Matrix:
        return layout.Matrix(tensor.shape[1], tensor.shape[0], self.array(self._weights.floats(tensor)), True)

    def embedding(self, stack: spec.Stack) -> tuple[layout.Matrix, layout.Array | None]:
        tensor = stack.embedding
        if not self._weights.is_quantized:
            return self.table(tensor), None
        if stack.channel_scales:
            return self.matrix([tensor], "int8"), self.floats(stack.channel_scales)
        values, row_scales, column_scales = self._weights.int8_table(tensor)
        table = layout.Matrix(
            tensor.shape[1], tensor.shape[0], self.array(values), True, self.vector(row_scales)
        )
        return table, self.array(column_scales)

    def bias(self, bias: spec.RelativeBias) -> layout.Array:
        return self.array(self._weights.bias_by_offset(bias))

    def floats(self, *tensors: Tensor | None) -> layout.Array | None:
        present = [tensor for tensor in tensors if tensor]
        return self.array(self._weights.floats(*present)) if present else None

    def vector(self, stored: ir.ExternalTensor) -> layout.Array:
        return self.array(stored, (math.prod(stored.shape.numpy()),))

    def array(self, stored: ir.ExternalTensor, shape: tuple[int, ...] | None = None) -> layout.Array:
        dtype = cast(Any, stored.dtype.numpy().name)
        file = cast(Any, "decoder" if self._is_decoder else "encoder")
        return layout.Array(file, stored.offset or 0, dtype, shape or stored.shape.numpy())

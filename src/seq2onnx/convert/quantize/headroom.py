"""Shrinking activations to fit fp16, by powers of two and without changing what the model computes."""

from __future__ import annotations

import math
from dataclasses import replace

from seq2onnx.convert.quantize.calibration import Statistics
from seq2onnx.convert.quantize.smoothing import scale_outputs
from seq2onnx.convert.spec import Attention, FeedForward, Layer, Linear, Norm, Spec, Stack

# fp16 ends at 65,504. The rest is room for text that is harder than the calibration text.
_TARGET = 4096.0


def fit_fp16(spec: Spec, statistics: Statistics) -> Spec:
    return replace(spec, encoder=_stack(spec.encoder, statistics), decoder=_stack(spec.decoder, statistics))


def _shrink(largest: float) -> float:
    return 2.0 ** -math.ceil(math.log2(largest / _TARGET)) if largest > _TARGET else 1.0


def _stack(stack: Stack, statistics: Statistics) -> Stack:
    """Where only norms read the residual stream, its scale is free: a norm ignores its input's scale."""
    writers = [layer.feed_forward.down for layer in stack.layers]
    for layer in stack.layers:
        writers += [block.output for block in (layer.attention, layer.cross_attention) if block]
    is_free = stack.norm_first and stack.final_norm is not None
    scale = _shrink(sum(statistics[writer].largest_output for writer in writers)) if is_free else 1.0

    def attention(block: Attention) -> Attention:
        return replace(block, norm=_reading(block.norm, scale), output=scale_outputs(block.output, scale))

    layers = tuple(
        Layer(
            attention(layer.attention),
            _feed_forward(layer.feed_forward, scale, statistics),
            layer.cross_attention and attention(layer.cross_attention),
        )
        for layer in stack.layers
    )
    stack = replace(stack, layers=layers, final_norm=stack.final_norm and _reading(stack.final_norm, scale))
    if norm := stack.embedding_norm:
        norm = replace(norm, gain=norm.gain.times(scale), bias=norm.bias and norm.bias.times(scale))
        return replace(stack, embedding_norm=norm)
    positions = stack.positions and replace(stack.positions, table=stack.positions.table.times(scale))
    return replace(stack, embedding_scale=stack.embedding_scale * scale, positions=positions)


def _feed_forward(block: FeedForward, scale: float, statistics: Statistics) -> FeedForward:
    passes_scale = block.gate is not None or block.activation == "relu"
    largest = max(float(statistics[block.down].largest.max()), statistics[block.up].largest_output)
    hidden = _shrink(largest) if passes_scale else 1.0
    down = Linear(block.down.weight.times(scale / hidden), block.down.bias and block.down.bias.times(scale))
    return replace(block, norm=_reading(block.norm, scale), up=scale_outputs(block.up, hidden), down=down)


def _reading(norm: Norm, scale: float) -> Norm:
    return replace(norm, epsilon=norm.epsilon * scale**2)

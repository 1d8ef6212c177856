"""Shrinks activations to fit fp16, by powers of two and without changing what the model computes."""

from __future__ import annotations

import math

import numpy as np
from msgspec.structs import replace

from seq2onnx.convert.quantize.calibration import Statistics
from seq2onnx.convert.quantize.smoothing import is_linear_in_up, scale_norm, scale_outputs
from seq2onnx.convert.spec import Attention, Embedding, FeedForward, Layer, Linear, Norm, Spec, Stack
from seq2onnx.formats import schema

# fp16 ends at 65,504. The rest is room for text that is harder than the calibration text.
_TARGET = 4096.0


def fit_fp16(spec: Spec, statistics: Statistics) -> Spec:
    """Rescale a model's weights so that its activations fit fp16 and its logits stay the same."""
    return replace(spec, encoder=_stack(spec.encoder, statistics), decoder=_stack(spec.decoder, statistics))


def _shrink(largest: float) -> float:
    return 2.0 ** -math.ceil(math.log2(largest / _TARGET)) if largest > _TARGET else 1.0


def _stack(stack: Stack, statistics: Statistics) -> Stack:
    """Rescale an encoder or a decoder so that its activations fit fp16.

    Where only norms read the residual stream, the stream can shrink too: a norm ignores its input's scale.
    """
    blocks: list[Attention | FeedForward] = []
    for layer in stack.layers:
        blocks += filter(None, (layer.attention, layer.cross_attention, layer.feed_forward))
    is_free = stack.norm_first and stack.final_norm is not None
    scale = _shrink(sum(_largest_write(block, statistics) for block in blocks)) if is_free else 1.0
    layers = tuple(
        Layer(
            _attention(layer.attention, scale, statistics),
            layer.cross_attention and _attention(layer.cross_attention, scale, statistics),
            _feed_forward(layer.feed_forward, scale, statistics),
        )
        for layer in stack.layers
    )
    final_norm = stack.final_norm and _reading(stack.final_norm, scale)
    return replace(stack, embedding=_embedding(stack.embedding, scale), layers=layers, final_norm=final_norm)


def _embedding(embedding: Embedding, scale: float) -> Embedding:
    if embedding.norm:
        return replace(embedding, norm=scale_norm(embedding.norm, scale))
    positions, replacement = embedding.positions, embedding.replacement
    return replace(
        embedding,
        scale=embedding.scale * scale,
        positions=positions and positions.times(scale),
        replacement=replacement and replace(replacement, vector=replacement.vector.times(scale)),
    )


def _largest_write(block: Attention | FeedForward, statistics: Statistics) -> float:
    """Return the most that a block adds to one value of the residual stream."""
    if norm := block.output_norm:  # one channel may take a normalized vector's whole length
        return float(np.abs(norm.gain.read()).max()) * math.sqrt(norm.gain.shape[0])
    return statistics[block.output if isinstance(block, schema.Attention) else block.down].largest_output


def _writer(
    linear: Linear, norm: Norm | None, inputs: float, scale: float, statistics: Statistics
) -> tuple[Linear, Norm | None]:
    """Rescale a block's last matmul and its output norm, so that their activations fit fp16.

    The matmul's inputs have been multiplied by `inputs`, and the residual stream by `scale`.
    """
    outputs = _shrink(statistics[linear].largest_output) if norm else scale
    linear = Linear(linear.weight.times(outputs / inputs), linear.bias and linear.bias.times(outputs))
    return linear, norm and scale_norm(_reading(norm, outputs), scale)


def _attention(block: Attention, scale: float, statistics: Statistics) -> Attention:
    merged = block.merged
    makers = [block.value, merged[1]] if merged else [block.value]
    values = _shrink(max(statistics[linear].largest_output for linear in makers))
    output, output_norm = _writer(block.output, block.output_norm, values, scale, statistics)
    return replace(
        block,
        norm=_reading(block.norm, scale),
        projections=(block.query, block.key, scale_outputs(block.value, values)),
        merged=merged and (merged[0], scale_outputs(merged[1], values)),
        output=output,
        output_norm=output_norm,
    )


def _feed_forward(block: FeedForward, scale: float, statistics: Statistics) -> FeedForward:
    largest = max(float(statistics[block.down].largest.max()), statistics[block.up].largest_output)
    hidden = _shrink(largest) if is_linear_in_up(block) else 1.0
    down, output_norm = _writer(block.down, block.output_norm, hidden, scale, statistics)
    up = scale_outputs(block.up, hidden)
    return replace(block, norm=_reading(block.norm, scale), up=up, down=down, output_norm=output_norm)


def _reading(norm: Norm, scale: float) -> Norm:
    return replace(norm, epsilon=norm.epsilon * scale**2)

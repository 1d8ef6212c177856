"""SmoothQuant: moving range from activations into weights, without changing what the model computes.

A few channels of a matmul's input are far larger than the rest, and would set the rounding step for all of
them. Each channel is divided by a factor where it is made, and the weights that read it are multiplied.
"""

from __future__ import annotations

from functools import reduce

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from seq2onnx.convert.quantize.calibration import Statistics
from seq2onnx.convert.quantize.rounding import Moments, column_scales
from seq2onnx.convert.spec import Attention, FeedForward, Layer, Linear, Norm, Spec, Stack
from seq2onnx.convert.tensor import Floats, Tensor


def smooth(spec: Spec, statistics: Statistics) -> tuple[Spec, dict[Tensor, Moments]]:
    """Apply SmoothQuant to a model. Return it, with the mean and variance of each weight's new inputs."""
    smoother = _Smoother(statistics, has_layer_norms=spec.decoder.layers[0].attention.norm.kind == "layer")
    return smoother.model(spec), smoother.inputs


def scale_outputs(linear: Linear, factors: Floats | float) -> Linear:
    """Return a linear layer whose outputs are multiplied by these factors."""
    column = np.asarray(factors, np.float32).reshape(-1, 1)
    return replace(
        linear, weight=linear.weight.times(column), bias=linear.bias and linear.bias.times(factors)
    )


def is_linear_in_up(block: FeedForward) -> bool:
    """Return whether a positive factor on the `up` layer's outputs reaches the `down` layer unchanged."""
    return block.gate is not None or block.activation == "relu"


class _Smoother:
    """Rebuilds each layer of a model with the SmoothQuant factors folded into its weights."""

    def __init__(self, statistics: Statistics, has_layer_norms: bool) -> None:
        self.statistics = statistics
        self.has_layer_norms = has_layer_norms
        self.inputs: dict[Tensor, Moments] = {}

    def model(self, spec: Spec) -> Spec:
        # The encoder's output is public, so one scale on the decoder's side serves every layer that reads it.
        blocks = [layer.source_attention for layer in spec.decoder.layers]
        memory = self.factors(*(part for block in blocks for part in (block.key, block.value)))
        self.memory = memory, Tensor.of(np.reciprocal(memory))
        encoder, decoder = self.stack(spec.encoder), self.stack(spec.decoder)
        factors = self.factors(spec.head)
        if spec.has_tied_head:
            # An embedding rounds best with columns of one size, so a tied table gets a compromise.
            factors = np.sqrt(factors / column_scales(spec.head.weight.blocks()))
        scale = np.float32(spec.output_scale) / factors
        if decoder.final_norm:
            decoder = replace(decoder, final_norm=scale_norm(decoder.final_norm, scale))
        head = self.absorb(spec.head, factors, None if decoder.final_norm else Tensor.of(scale))
        # A tied table stays one tensor, so that it is stored once.
        undo = Tensor.of(np.reciprocal(factors))
        encoder, decoder = (
            replace(stack, embedding=replace(stack.embedding, table=head.weight, channel_scales=undo))
            if stack.embedding.table is spec.head.weight
            else stack
            for stack in (encoder, decoder)
        )
        return replace(spec, encoder=encoder, decoder=decoder, head=head, output_scale=1.0)

    def stack(self, stack: Stack) -> Stack:
        norm_first = stack.norm_first
        layers = tuple(
            Layer(
                self.attention(layer.attention, norm_first),
                layer.cross_attention and self.attention(layer.cross_attention, norm_first, cross=True),
                self.feed_forward(layer.feed_forward, norm_first),
            )
            for layer in stack.layers
        )
        return replace(stack, layers=layers)

    def attention(self, block: Attention, norm_first: bool, cross: bool = False) -> Attention:
        inputs = self.factors(block.query) if cross else self.factors(*block.projections)
        # LongT5's global tokens normalize sums of the norm's output, which therefore must not change.
        norm, scale = _fold(block.norm, inputs, norm_first and not block.summaries)
        seen = self.memory if cross else (inputs, scale)
        # Heads that share their values must share their factors too.
        by_group = self.factors(block.output).reshape(block.kv_heads, -1, block.head_size)
        shared = by_group.max(axis=1, keepdims=True)
        attended, values = np.broadcast_to(shared, by_group.shape).ravel(), np.reciprocal(shared).ravel()
        projections = (
            self.absorb(block.query, inputs, scale),
            self.absorb(block.key, *seen),
            self.absorb(block.value, *seen, outputs=values),
        )
        merged = None
        if block.merged:
            key, value = block.merged
            merged = self.absorb(key, *self.memory), self.absorb(value, *self.memory, outputs=values)
        output = self.absorb(block.output, attended)
        return replace(block, norm=norm, projections=projections, merged=merged, output=output)

    def feed_forward(self, block: FeedForward, norm_first: bool) -> FeedForward:
        factors = self.factors(block.up, *([block.gate] if block.gate else []))
        norm, scale = _fold(block.norm, factors, norm_first)
        hidden = self.factors(block.down)
        passes_scale = is_linear_in_up(block)
        return replace(
            block,
            norm=norm,
            gate=block.gate and self.absorb(block.gate, factors, scale),
            up=self.absorb(block.up, factors, scale, outputs=np.reciprocal(hidden) if passes_scale else None),
            down=self.absorb(block.down, hidden, None if passes_scale else Tensor.of(np.reciprocal(hidden))),
        )

    def factors(self, *readers: Linear) -> Floats:
        """Return the SmoothQuant factors that balance an input's channels against the weights on them."""
        ranges = self.statistics[readers[0]]
        blocks = (rows for reader in readers for rows in reader.weight.blocks())
        if self.has_layer_norms:
            # BART has a few huge weights, and huge activations on its first token only. Balancing typical
            # activations against the largest weights cuts its error fivefold, and would raise T5's by half.
            inputs = np.sqrt(ranges.share_sums)
            weights = reduce(np.maximum, (np.abs(rows).max(axis=0) for rows in blocks))
        else:
            inputs = ranges.largest
            weights = np.sqrt(reduce(np.add, (np.einsum("oi,oi->i", rows, rows) for rows in blocks)))
        factors = np.sqrt(_floored(inputs) / _floored(weights))
        return np.asarray(factors / np.median(factors), np.float32)

    def absorb(
        self,
        linear: Linear,
        factors: Floats,
        input_scale: Tensor | None = None,
        outputs: Floats | None = None,
    ) -> Linear:
        """Multiply a linear layer's weights by SmoothQuant factors, and record its new input moments."""
        result = Linear(linear.weight.times(factors), linear.bias, input_scale)
        if outputs is not None:
            result = scale_outputs(result, outputs)
        ranges = self.statistics[linear]
        mean = ranges.sums / np.float32(ranges.rows)
        variance = (ranges.square_sums / np.float32(ranges.rows) - np.square(mean)) / np.square(factors)
        self.inputs[result.weight] = Moments(mean / factors, _floored(variance))
        return result


def _floored(sizes: NDArray[np.floating]) -> Floats:
    """Clamp the channels' activation ranges from below, since a small one may be larger on other text."""
    floor = max(float(np.median(sizes)) / 2, float(sizes.mean()) / 100, 1e-12)
    return np.asarray(np.maximum(sizes, floor), np.float32)


def _fold(norm: Norm, factors: Floats, feeds_only_the_block: bool) -> tuple[Norm, Tensor | None]:
    """Divide a norm's output by SmoothQuant factors: in its gain if possible, else by a returned scale."""
    if feeds_only_the_block:
        return scale_norm(norm, np.reciprocal(factors)), None
    return norm, Tensor.of(np.reciprocal(factors))


def scale_norm(norm: Norm, factors: Floats | float) -> Norm:
    """Return a norm whose output is multiplied by these factors."""
    return replace(norm, gain=norm.gain.times(factors), bias=norm.bias and norm.bias.times(factors))

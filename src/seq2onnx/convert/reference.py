"""Runs the transformer in plain NumPy, to check the graphs against and to calibrate with.

Texts are laid end to end, [tokens, hidden_size], so that a pass reads each weight once and needs no padding.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from seq2onnx.convert.spec import Attention, Embedding, FeedForward, Linear, Norm, RelativeBias, Spec, Stack
from seq2onnx.convert.tensor import Floats
from seq2onnx.formats.schema import Activation

Texts = Sequence[Sequence[int]]
Memory = tuple[Floats, list[slice]]  # the encoder's output, and each text's rows in it
# Called with each matmul, its input and its output.
Observer = Callable[[Linear, Floats, Floats], None]


def logits(spec: Spec, source: Sequence[int], decoder_ids: Sequence[int]) -> Floats:
    """Return the logits, [len(decoder_ids), vocabulary], that follow each token fed to the decoder."""
    return Forward(spec).logits([source], [decoder_ids])[0]


def log_softmax(x: Floats) -> Floats:
    shifted: Floats = x - x.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


class Forward:
    """Runs a transformer's forward pass in NumPy, and passes each matmul's input and output to `observe`."""

    def __init__(self, spec: Spec, observe: Observer | None = None) -> None:
        self.spec = spec
        self.observe = observe

    def logits(self, sources: Texts, decoder_ids: Texts) -> list[Floats]:
        """Return for each source the logits that follow each token fed to the decoder."""
        scores = self.linear(self.spec.head, self.head_input(sources, decoder_ids))
        scores = _soft_cap(scores, self.spec.logit_cap)
        return [scores[span] for span in _spans(decoder_ids)]

    def classify(self, sources: Texts) -> Floats:
        """Return a classifier's logits, [sources, labels]."""
        classifier = self.spec.classifier
        assert classifier
        pooled = self.head_input(sources, [classifier.decoder_ids(source) for source in sources])
        return self.linear(classifier.output, np.tanh(self.linear(self.spec.head, pooled)))

    def head_input(self, sources: Texts, decoder_ids: Texts) -> Floats:
        """Run the encoder and the decoder, and return the vectors that the output head reads."""
        memory = self.stack(self.spec.encoder, sources)
        hidden = self.stack(self.spec.decoder, decoder_ids, (memory, _spans(sources)))
        if self.spec.classifier:
            hidden = hidden[[span.stop - 1 for span in _spans(decoder_ids)]]
        return hidden * np.float32(self.spec.output_scale)

    def stack(self, stack: Stack, texts: Texts, memory: Memory | None = None) -> Floats:
        spans = _spans(texts)
        x = np.concatenate([_embed(stack.embedding, np.asarray(text)) for text in texts])
        x = _norm(stack.embedding.norm, x)

        def residual(x: Floats, block: Attention | FeedForward, run: Callable[[Floats], Floats]) -> Floats:
            y = _norm(block.output_norm, run(_norm(block.norm, x) if stack.norm_first else x))
            return x + y if stack.norm_first else _norm(block.norm, x + y)

        for layer in stack.layers:
            attend = partial(self.attention, layer.attention, spans, memory, cross=False)
            x = residual(x, layer.attention, attend)
            if layer.cross_attention:
                attend = partial(self.attention, layer.cross_attention, spans, memory, cross=True)
                x = residual(x, layer.cross_attention, attend)
            x = residual(x, layer.feed_forward, partial(self.feed_forward, layer.feed_forward))
        return _norm(stack.final_norm, x)

    def attention(
        self, block: Attention, spans: list[slice], memory: Memory | None, x: Floats, cross: bool
    ) -> Floats:
        """Apply one block of self-attention or cross-attention to `x`.

        Only the decoder has a `memory`. Queries, keys and values are [tokens, heads, head_size].
        """

        def heads(linear: Linear, x: Floats, norm: Norm | None = None) -> Floats:
            return _norm(norm, self.linear(linear, x).reshape(len(x), -1, block.head_size))

        seen, seen_spans = memory if memory and cross else (x, spans)
        queries = heads(block.query, x, block.query_norm)
        keys, values = heads(block.key, seen, block.key_norm), heads(block.value, seen)
        if block.merged and memory:
            source_keys = heads(block.merged[0], memory[0], block.key_norm)
            source_values = heads(block.merged[1], memory[0])
        attended = []
        for text, (span, seen_span) in enumerate(zip(spans, seen_spans, strict=True)):
            q, k, v = _rotate(block, queries[span]), _rotate(block, keys[seen_span]), values[seen_span]
            bias = _attention_bias(block, len(q), len(k), causal=memory is not None and not cross)
            if (blocks := block.summaries) and len(q) >= blocks.block_size:
                count = len(q) // blocks.block_size
                owner = np.minimum(np.arange(len(q)) // blocks.block_size, count - 1)
                sums = _norm(blocks.norm, np.stack([x[span][owner == i].sum(0) for i in range(count)]))
                k = np.concatenate([k, heads(block.key, sums, block.key_norm)])
                v = np.concatenate([v, heads(block.value, sums)])
                bias = np.concatenate([bias, _relative(blocks.bias, np.arange(count) - owner[:, None])], -1)
            if block.merged and memory:
                k = np.concatenate([k, source_keys[memory[1][text]]])
                v = np.concatenate([v, source_values[memory[1][text]]])
                bias = np.pad(bias, [(0, 0), (0, 0), (0, len(k) - bias.shape[2])])
            attended.append(_attend(block, q, k, v, bias))
        return self.linear(block.output, np.concatenate(attended))

    def feed_forward(self, block: FeedForward, x: Floats) -> Floats:
        hidden = _activate(block.activation, self.linear(block.gate or block.up, x))
        if block.gate:
            hidden = hidden * self.linear(block.up, x)
        return self.linear(block.down, hidden)

    def linear(self, linear: Linear, x: Floats) -> Floats:
        if linear.input_scale:
            x = x * linear.input_scale.read()
        y: Floats = np.concatenate([x @ rows.T for rows in linear.weight.blocks()], axis=-1)
        if linear.bias:
            y += linear.bias.read()
        if self.observe:
            self.observe(linear, x, y)
        return y


def _spans(texts: Texts) -> list[slice]:
    edges = np.cumsum([0, *map(len, texts)]).tolist()
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _embed(embedding: Embedding, ids: NDArray[np.int64]) -> Floats:
    x = embedding.table.take(ids) * np.float32(embedding.scale)
    if embedding.channel_scales:
        x *= embedding.channel_scales.read()
    if embedding.replacement:
        x[ids == embedding.replacement.token] = embedding.replacement.vector.read()
    if embedding.positions:
        counted = ids != (-1 if embedding.skipped_token is None else embedding.skipped_token)
        x += embedding.positions.take(np.maximum(np.cumsum(counted) - 1, 0)) * counted[:, None]
    return x


def _norm(norm: Norm | None, x: Floats) -> Floats:
    if norm is None:
        return x
    if norm.kind == "layer":
        x = x - x.mean(axis=-1, keepdims=True)
    y: Floats = x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + np.float32(norm.epsilon))
    y *= norm.gain.read()
    return y + norm.bias.read() if norm.bias else y


def _rotate(block: Attention, x: Floats) -> Floats:
    if block.rotary is None:
        return x
    angles = np.arange(len(x), dtype=np.float32)[:, None, None] * np.array(block.rotary, np.float32)
    (first, second), cos, sin = np.split(x, 2, axis=-1), np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _attend(block: Attention, q: Floats, k: Floats, v: Floats, bias: Floats) -> Floats:
    q, k, v = (part.repeat(block.heads // part.shape[1], axis=1).swapaxes(0, 1) for part in (q, k, v))
    scores = _soft_cap(q @ k.swapaxes(1, 2) * np.float32(block.scale), block.score_cap)
    attended: Floats = np.exp(log_softmax(scores + bias)) @ v  # [heads, queries, head_size]
    return attended.swapaxes(0, 1).reshape(q.shape[1], -1)


def _soft_cap(x: Floats, cap: float | None) -> Floats:
    return x if cap is None else np.float32(cap) * np.tanh(x / np.float32(cap))


def _attention_bias(block: Attention, queries: int, keys: int, causal: bool) -> Floats:
    offsets = np.arange(keys) - np.arange(queries)[:, None]
    bias = np.zeros((block.heads, queries, keys), np.float32)
    if block.bias:
        bias += _relative(block.bias, offsets)
    if causal:
        bias[:, offsets > 0] = -np.inf
    if block.window:
        bias[:, (offsets < -block.window.behind) | (offsets > block.window.ahead)] = -np.inf
    return bias


def _relative(bias: RelativeBias, offsets: NDArray[np.integer]) -> Floats:
    return bias.by_offset()[:, np.clip(offsets, -bias.max_distance, bias.max_distance) + bias.max_distance]


def _activate(activation: Activation, x: Floats) -> Floats:
    if activation == "relu":
        return np.maximum(x, 0)
    if activation == "silu":
        gate = np.tanh(x / 2)
    elif activation == "gelu_tanh":
        gate = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    else:
        gate = _erf(x / math.sqrt(2))
    return np.asarray(x * (1 + gate) / 2, np.float32)


def _erf(x: NDArray[np.floating]) -> Floats:
    """Approximate the error function within 1.5e-7, by Abramowitz and Stegun's 7.1.26. NumPy has no erf."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return np.asarray(np.sign(x) * (1 - series * np.exp(-x * x)), np.float32)

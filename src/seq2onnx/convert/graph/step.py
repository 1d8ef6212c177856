"""Builds the two graphs that seq2onnx itself decodes with on ONNX Runtime, over the decoder's data file.

A source's beams are the queries of one batch row. They share its cross-attention cache, and they append to
one self-attention cache, in which each sees only its own ancestors. So beams are reordered by changing a
mask, and no key or value moves. `runtime/ort/step.py` feeds these graphs.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from seq2onnx.convert.graph.attention import (
    FullBias,
    cached_self_attention,
    cross_attention_kv,
    grow_kv_cache,
    join_keys,
    multi_head,
    project,
    visible_keys,
)
from seq2onnx.convert.graph.builder import Builder, Shape, Value, onnx_type
from seq2onnx.convert.graph.linear import LinearLayers
from seq2onnx.convert.graph.rotary import Rotation
from seq2onnx.convert.graph.transformer import embed, output_logits, run_stack
from seq2onnx.convert.graph.weights import StoredModel
from seq2onnx.convert.spec import Attention, Stack

_BAN = np.float32(-1e30)  # added to a named token's logit, it keeps the token out of the top-k


def build_prefill(model: StoredModel) -> Builder:
    """Build the graph that turns the encoder's output into the cross-attention cache."""
    b, stack = Builder("prefill", model.float_type), model.spec.decoder
    memory = b.input("memory", np.float32, ["sources", "source_length", model.spec.encoder.hidden_size])
    cache = cross_attention_cache(LinearLayers(b, model.decoder), stack, b.from_float32(memory))
    for index, part in enumerate(cache):
        b.output(part, b.float_type, _cache_shape(stack, "source_length"), f"cross.{index}")
    return b


def build_step(model: StoredModel) -> Builder:
    """Build the graph of one decoding step, from the new tokens to the few logits that a search reads."""
    b, stack = Builder("step", model.float_type), model.spec.decoder
    nn, parts = LinearLayers(b, model.decoder), range(2 * len(stack.layers))
    tokens = b.input("tokens", np.int64, ["rows", "count"])
    start = b.input("start", np.int64, [1])  # the position of each row's first new token
    key_positions = b.input("key_positions", np.int64, ["keys"])
    visible = b.input("visible", bool, ["sources", 1, "queries", "keys"])
    mask = b.input("source_mask", np.int64, ["sources", "source_length"])
    own = [b.input(f"self.{index}", b.float_type, _cache_shape(stack, "past")) for index in parts]
    cross = [b.input(f"cross.{index}", b.float_type, _cache_shape(stack, "source_length")) for index in parts]

    sources, queries = b.size(visible, 0), b.size(visible, 2)
    positions = b("Unsqueeze", b("Add", b.count_to(b.size(tokens, 1)), start), [0])
    offsets = b("Sub", key_positions, b("Unsqueeze", positions, [2]))
    x, grown = run_decoder(
        nn,
        stack,
        b("Reshape", embed(nn, stack.embedding, tokens, start), b.join(sources, queries, stack.hidden_size)),
        (own, FullBias(nn, visible, sources, queries, offsets)),
        (cross, FullBias(nn, visible_keys(b, mask), sources, queries, None)),
        Rotation(b, positions) if stack.layers[0].attention.rotary else None,
    )
    x = b("Gather", b("Reshape", x, [-1, 1, stack.hidden_size]), b.input("scored", np.int64, ["scored"]))
    head = LinearLayers(b, model.decoder)  # its input has other axes than the layers' had
    _output_scores(b, b("Squeeze", output_logits(head, model.spec, x), [1]), model.spec.head.weight.shape[0])

    # Finished sources leave the cache here. At most steps `kept` is empty, and nothing is copied.
    kept = b.input("kept", np.int64, ["kept"])
    for index, part in enumerate(grown):
        b.output(part, b.float_type, [None] * 4, f"grown.self.{index}")
        b.output(b("Gather", part, kept), b.float_type, [None] * 4, f"kept.self.{index}")
        b.output(b("Gather", cross[index], kept), b.float_type, [None] * 4, f"kept.cross.{index}")
    return b


def cross_attention_cache(nn: LinearLayers, stack: Stack, memory: Value) -> list[Value]:
    """Project the encoder's output to each decoder layer's keys and then its values."""
    return [part for layer in stack.layers for part in cross_attention_kv(nn, layer.source_attention, memory)]


def run_decoder(
    nn: LinearLayers,
    stack: Stack,
    x: Value,
    own: tuple[Sequence[Value], FullBias],
    cross: tuple[Sequence[Value], FullBias],
    rotation: Rotation | None,
) -> tuple[Value, list[Value]]:
    """Run the decoder's layers on [sources, queries, hidden], and return their output and the grown cache.

    `own` and `cross` are the KV cache and the bias of self-attention and of cross-attention.
    """
    b, (own_cache, own_bias), (cross_cache, cross_bias) = nn.b, own, cross
    grown: list[Value] = []

    def attend(index: int, block: Attention, x: Value) -> Value:
        layer = slice(2 * index, 2 * index + 2)
        if block.merged:
            query, *cache = grow_kv_cache(nn, block, x, own_cache[layer], rotation)
            key, value = join_keys(b, cache, cross_cache[layer])
            bias = b("Concat", own_bias(block), cross_bias(stack.layers[index].source_attention), axis=3)
            attended = multi_head(b, block, query, key, value, bias)
        else:
            attended, *cache = cached_self_attention(
                nn, block, x, own_bias(block), own_cache[layer], rotation
            )
        grown.extend(cache)
        return attended

    def cross_attend(index: int, block: Attention, x: Value) -> Value:
        key, value = cross_cache[2 * index : 2 * index + 2]
        (query,) = project(nn, block, x, "query")
        return multi_head(b, block, query, key, value, cross_bias(block))

    return run_stack(nn, stack, x, attend, cross_attend), grown


def _output_scores(b: Builder, logits: Value, vocabulary: int) -> None:
    """Output the named tokens' logits, and the top-k and the logsumexp of all the other tokens."""
    named = b.input("named", np.int64, ["named", 2])  # pairs of a row and a token
    named_logits = b("GatherND", logits, named)
    others = b("ScatterND", logits, named, b("Add", named_logits, _BAN), reduction="add")
    # CUDA scatters in place, since the shapes are declared and nothing reads `logits` afterwards.
    for value in (logits, others):
        value.dtype, value.shape = onnx_type(np.float32), ir.Shape(["scored", vocabulary])
    best, tokens = b.multiple("TopK", 2, others, b.input("top_k", np.int64, [1]))
    highest, first = (b("Slice", each, [0], [1], [1]) for each in (best, tokens))

    # On a CPU, LogSoftmax is several times faster than ReduceLogSumExp.
    wanted, unwanted = b.subgraph("logsumexp"), b.subgraph("no_logsumexp")
    log_probability = wanted("GatherElements", wanted("LogSoftmax", others, axis=1), first, axis=1)
    wanted.output(wanted("Sub", highest, log_probability), np.float32)
    unwanted.output(highest, np.float32)
    (logsumexp,) = b.choose(b.input("needs_logsumexp", bool, []), wanted, unwanted)

    floats = {
        "named_logits": named_logits,
        "best_logits": best,
        "logsumexp": logsumexp,
        "sums": b("ReduceSum", others, [1]),  # these show a NaN that TopK passes over
        "logits": b("Slice", others, [0], b.input("whole_rows", np.int64, [1])),  # with no token named
    }
    for name, value in floats.items():
        b.output(value, np.float32, [None] * (1 if value is named_logits else 2), name)
    b.output(tokens, np.int64, [None] * 2, "best_tokens")


def _cache_shape(stack: Stack, length: str) -> Shape:
    block = stack.layers[0].attention
    return ["sources", block.kv_heads, length, block.head_size]

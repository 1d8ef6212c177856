"""The encoder, and a Loop around one copy of the decoder.

A source's beams are the queries of one row, for self-attention as well as for cross-attention. They append
to one cache and each sees only its own ancestors' entries, so a cache is never reordered and a prefix is
read once.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from seq2onnx.convert.graph.attention import (
    FullBias,
    cached_self_attention,
    key_offsets,
    multi_head,
    source_cache,
    visible_keys,
)
from seq2onnx.convert.graph.builder import Builder, Value
from seq2onnx.convert.graph.linear import Products
from seq2onnx.convert.graph.loop.inputs import BATCH, Request, read_request
from seq2onnx.convert.graph.loop.search import SEARCH_TYPES, Search, Searcher
from seq2onnx.convert.graph.loop.settings import LoopSettings
from seq2onnx.convert.graph.portable import encode
from seq2onnx.convert.graph.transformer import embed, head_input, run_stack
from seq2onnx.convert.graph.tuned_head import screened_head
from seq2onnx.convert.graph.weights import StoredModel
from seq2onnx.convert.spec import Attention, Linear


def build_loop(model: StoredModel, settings: LoopSettings) -> Builder:
    b, spec = Builder("generate"), model.spec
    request = read_request(b, spec, settings)
    decoder = _Decoder(b, model, request)
    searcher = Searcher(b, request, settings, spec.head.weight.shape[0])
    start = searcher.start(b, decoder.first_visible)

    body = b.subgraph("step")
    body.input("step", np.int64, [])
    body.input("was_open", bool, [])
    types = [*SEARCH_TYPES, *decoder.memory_types]
    carried = [body.input(f"carried_{i}", dtype, [None] * rank) for i, (dtype, rank) in enumerate(types)]
    state = Search(*carried[: len(start)])
    logits, memory = decoder.step(body, state, carried[len(start) :])
    state = searcher.advance(body, state, logits)
    body.output(
        body.cast(body("ReduceMax", body.cast(state.is_open, np.float32), keepdims=0), bool), bool, []
    )
    for value, (dtype, rank) in zip([*state, *memory], types, strict=True):
        body.output(value, dtype, [None] * rank)

    steps = b("Squeeze", b("Sub", request.max_length, request.prompt_length))
    final = b.multiple(
        "Loop", len(types), steps, np.array(True), *start, *decoder.first_memory, body=body.graph
    )
    sequences, scores = searcher.result(b, Search(*final[: len(start)]))
    b.output(sequences, np.int64, [BATCH, "sequence_length"], "sequences")
    b.output(scores, np.float32, [BATCH], "scores")
    _move_weights_to_branches(b.graph, body.graph)
    return b


def _move_weights_to_branches(root: ir.Graph, body: ir.Graph) -> None:
    """ONNX Runtime packs a weight only for products at most one graph below it. Unpacked, they crawl."""
    for graph in list(body.subgraphs()):
        for name, value in list(root.initializers.items()):
            if isinstance(value.const_value, ir.ExternalTensor) and all(
                node.graph is graph for node in value.consumers()
            ):
                graph.register_initializer(root.initializers.pop(name))


class _Decoder:
    """Its memory is each layer's keys and values and, with a relative bias, each key's distance."""

    def __init__(self, b: Builder, model: StoredModel, request: Request) -> None:
        self._model, self._request = model, request
        layers, first = model.spec.decoder.layers, model.spec.decoder.layers[0].attention
        encoded = encode(Products(b, model.encoder), model.spec.encoder, request.ids, request.mask)
        p = Products(b, model.decoder)
        blocks = [layer.cross_attention for layer in layers if layer.cross_attention]
        self._source = [source_cache(p, block, encoded) for block in blocks]
        self._source_visible = visible_keys(b, request.mask)
        self._by_source = b.join(request.batch, -1, model.spec.decoder.width)

        offsets = key_offsets(b, request.prompt_length, request.prompt_length)
        self.first_visible = b("And", b("Less", offsets, 1), visible_keys(b, request.prompt_mask))
        empty = b("ConstantOfShape", b.join(request.batch, first.heads, 0, first.head_size))
        self.first_memory = [empty] * (2 * len(layers))
        self.memory_types: list[tuple[type[np.generic], int]] = [(np.float32, 4)] * len(self.first_memory)
        self._is_relative = first.bias is not None
        if self._is_relative:
            self.first_memory.append(offsets)
            self.memory_types.append((np.int64, 3))
            self._same_step = b("Expand", [0], b.join(1, 1, request.beams))

    def step(self, b: Builder, state: Search, memory: Sequence[Value]) -> tuple[Value, list[Value]]:
        """The logits [rows, vocabulary] after each row's last token, and the memory for the next step."""
        model, batch = self._model, self._request.batch
        p, stack, queries = Products(b, model.decoder), model.spec.decoder, b.size(state.visible, 2)
        own_bias = FullBias(p, state.visible, batch, queries, memory[-1] if self._is_relative else None)
        source_bias = FullBias(p, self._source_visible, batch, queries, None)
        grown: list[Value] = []

        def attend(index: int, block: Attention, x: Value) -> Value:
            past = memory[2 * index : 2 * index + 2]
            mixed, *cache = cached_self_attention(p, block, x, own_bias(block), past)
            grown.extend(cache)
            return mixed

        def attend_source(index: int, block: Attention, x: Value) -> Value:
            key, value = self._source[index]
            return multi_head(b, block, p.linear(x, block.query), key, value, source_bias(block))

        position = b("Sub", b.size(state.tokens, 1), b.size(state.fed, 1)) if stack.positions else 0
        embedded = embed(p, stack, state.fed, position, Products(b, model.target_embedding))
        x = run_stack(p, stack, b("Reshape", embedded, self._by_source), attend, attend_source)
        last = b("Gather", b("Reshape", x, b("Shape", embedded)), [-1], axis=1)
        if self._is_relative:
            earlier = b("Sub", b("Gather", memory[-1], [-1], axis=1), 1)
            grown.append(b("Concat", earlier, self._same_step, axis=2))
        return b("Squeeze", self._head(b, head_input(p, model.spec, last)), [1]), grown

    def _head(self, b: Builder, x: Value) -> Value:
        model, head, request = self._model, self._model.spec.head, self._request
        p = Products(b, model.decoder)
        if head.weight is model.spec.encoder.embedding and not p.weights.is_quantized:
            # The decoder's data file has its own copy of this table, which one graph does not need.
            y = Products(b, model.encoder).head(p.scale_input(x, head), Linear(head.weight))
            return p.add_bias(y, head)
        return screened_head(p, head, x, lambda: b("Equal", b("Mul", request.batch, request.beams), 1))

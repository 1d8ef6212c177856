"""Builds the graph of `model.onnx`: the encoder, and then a Loop around one copy of the decoder.

A source's beams are the queries of one row, for self-attention as well as for cross-attention. They append to
one cache and each sees only its own ancestors' entries, so a cache is never reordered and a prefix is read
once.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from seq2onnx.convert.graph.attention import FullBias, key_offsets, visible_keys
from seq2onnx.convert.graph.builder import Builder, Operand, Value
from seq2onnx.convert.graph.linear import LinearLayers
from seq2onnx.convert.graph.portable import encode
from seq2onnx.convert.graph.rotary import Rotation
from seq2onnx.convert.graph.single_file.inputs import BATCH, LoopInputs, declare_inputs
from seq2onnx.convert.graph.single_file.search import STATE_TYPES, Searcher, SearchState
from seq2onnx.convert.graph.single_file.settings import LoopSettings
from seq2onnx.convert.graph.step import cross_attention_cache, run_decoder
from seq2onnx.convert.graph.transformer import embed, output_logits
from seq2onnx.convert.graph.weights import StoredModel


def build_loop(model: StoredModel, settings: LoopSettings) -> Builder:
    """Build the graph of `model.onnx`, which turns source token ids into generated ones."""
    b = Builder("generate")
    generate(b, model, settings, declare_inputs(b, model.spec, settings))
    return b


def generate(b: Builder, model: StoredModel, settings: LoopSettings, inputs: LoopInputs) -> Value:
    """Add the encoder, the decoding loop and the outputs `sequences` and `scores` to a graph.

    Return `sequences`.
    """
    decoder = _Decoder(b, model, inputs)
    searcher = Searcher(b, inputs, settings, model.spec.head.weight.shape[0])
    start = searcher.start(b, decoder.first_visible)

    body = b.subgraph("step")
    body.input("step", np.int64, [])
    body.input("was_open", bool, [])
    types = [*STATE_TYPES, *decoder.kv_cache_types]
    carried = [body.input(f"carried_{i}", dtype, [None] * rank) for i, (dtype, rank) in enumerate(types)]
    state = SearchState(*carried[: len(start)])
    logits, kv_cache = decoder.step(body, state, carried[len(start) :])
    state = searcher.advance(body, state, logits)
    body.output(
        body.cast(body("ReduceMax", body.cast(state.is_open, np.float32), keepdims=0), bool), bool, []
    )
    for value, (dtype, rank) in zip([*state, *kv_cache], types, strict=True):
        body.output(value, dtype, [None] * rank)

    steps = b("Squeeze", b("Sub", inputs.max_length, inputs.prompt_length))
    final = b.multiple(
        "Loop", len(types), steps, np.array(True), *start, *decoder.empty_kv_cache, body=body.graph
    )
    sequences, scores = searcher.result(b, SearchState(*final[: len(start)]))
    b.output(sequences, np.int64, [BATCH, "sequence_length"], "sequences")
    b.output(scores, np.float32, [BATCH], "scores")
    b.move_weights_to_subgraphs()
    return sequences


def _positions(b: Builder, state: SearchState) -> Value:
    """Return the positions of the tokens that one decoding step reads, [1, tokens], for all beams alike."""
    fed = b.size(state.decoder_ids, 1)
    return b("Unsqueeze", b("Add", b.count_to(fed), b("Sub", b.size(state.tokens, 1), fed)), [0])


def _unpadded_positions(b: Builder, visible: Value, offsets: Value) -> Value:
    """Return each query's position, [batch, queries], without counting the padding of a decoder prefix.

    As in Transformers 4, a padding token itself gets position 1.
    """
    seen = b.cast(b("Squeeze", visible, [1]), np.float32)
    sees_itself = b("ReduceMax", b("Where", b("Equal", offsets, 0), seen, 0.0), [2], keepdims=0)
    return b("Where", b.cast(sees_itself, bool), b("Sub", b("ReduceSum", seen, [2], keepdims=0), 1.0), 1.0)


class _Decoder:
    """Adds the encoder to a graph, and builds the decoder's step for the loop's body.

    The KV cache holds each layer's keys and values and, with relative positions, each key's distance.
    """

    def __init__(self, b: Builder, model: StoredModel, inputs: LoopInputs) -> None:
        self._model, self._inputs = model, inputs
        layers, first = model.spec.decoder.layers, model.spec.decoder.layers[0].attention
        encoder, table = LinearLayers(b, model.encoder), LinearLayers(b, model.source_embedding)
        encoded = encode(encoder, model.spec.encoder, inputs.ids, inputs.mask, table)
        self._source = cross_attention_cache(LinearLayers(b, model.decoder), model.spec.decoder, encoded)
        self._source_visible = visible_keys(b, inputs.mask)
        self._by_source = b.join(inputs.batch, -1, model.spec.decoder.hidden_size)

        offsets = key_offsets(b, inputs.prompt_length, inputs.prompt_length)
        self.first_visible = b("And", b("Less", offsets, 1), visible_keys(b, inputs.prompt_mask))
        empty = b("ConstantOfShape", b.join(inputs.batch, first.kv_heads, 0, first.head_size))
        self.empty_kv_cache = [empty] * (2 * len(layers))
        self.kv_cache_types: list[tuple[type[np.generic], int]] = [(np.float32, 4)] * len(self.empty_kv_cache)
        self._is_relative = bool(first.bias or first.rotary)
        if self._is_relative:
            self.empty_kv_cache.append(offsets)
            self.kv_cache_types.append((np.int64, 3))
            self._same_step = b("Expand", [0], b.join(1, 1, inputs.beams))

    def step(self, b: Builder, state: SearchState, kv_cache: Sequence[Value]) -> tuple[Value, list[Value]]:
        """Run the decoder once. Return each row's next-token logits, and the KV cache for the next step."""
        model, batch = self._model, self._inputs.batch
        nn, stack, queries = LinearLayers(b, model.decoder), model.spec.decoder, b.size(state.visible, 2)
        self_bias = FullBias(nn, state.visible, batch, queries, kv_cache[-1] if self._is_relative else None)
        cross_bias = FullBias(nn, self._source_visible, batch, queries, None)
        rotation = None
        if stack.layers[0].attention.rotary:
            rotation = Rotation(
                b,
                _positions(b, state)
                if stack.counts_padding
                else _unpadded_positions(b, state.visible, kv_cache[-1]),
            )
        position: Operand = 0
        if stack.embedding.positions:
            position = b("Sub", b.size(state.tokens, 1), b.size(state.decoder_ids, 1))
        table = LinearLayers(b, model.target_embedding)
        embedded = embed(nn, stack.embedding, state.decoder_ids, position, table)
        x = b("Reshape", embedded, self._by_source)
        x, grown = run_decoder(nn, stack, x, (kv_cache, self_bias), (self._source, cross_bias), rotation)
        last = b("Gather", b("Reshape", x, b("Shape", embedded)), [-1], axis=1)
        if self._is_relative:
            earlier = b("Sub", b("Gather", kv_cache[-1], [-1], axis=1), 1)
            grown.append(b("Concat", earlier, self._same_step, axis=2))
        head = LinearLayers(b, model.decoder)  # its input has other axes than the layers' had
        # Both data files hold a table that the head shares with the encoder, and one graph needs one copy.
        is_shared = model.spec.head.weight is model.spec.encoder.embedding.table
        logits = output_logits(head, model.spec, last, LinearLayers(b, model.encoder) if is_shared else None)
        return b("Squeeze", logits, [1]), grown

"""Builds a classifier's one graph, with the inputs and the output that Optimum and transformers.js expect."""

from __future__ import annotations

import numpy as np

from seq2onnx.convert.graph.attention import FullBias, multi_head, project, self_attention, visible_keys
from seq2onnx.convert.graph.builder import Builder, Value
from seq2onnx.convert.graph.linear import LinearLayers
from seq2onnx.convert.graph.portable import encode
from seq2onnx.convert.graph.transformer import embed, output_logits, run_stack
from seq2onnx.convert.graph.weights import StoredModel
from seq2onnx.convert.spec import Attention, Classifier


def build_classifier(model: StoredModel, classifier: Classifier) -> Builder:
    """Build the graph that turns `input_ids` and `attention_mask` into `logits` [batch, labels]."""
    b, spec, output = Builder("classifier", model.float_type), model.spec, classifier.output
    ids = b.input("input_ids", np.int64, ["batch_size", "sequence_length"])
    mask = b.input("attention_mask", np.int64, ["batch_size", "sequence_length"])
    nn = LinearLayers(b, model.encoder)
    memory = encode(nn, spec.encoder, ids, mask)
    causal = FullBias.causal(nn, ids, b.value([0]))
    unpadded = FullBias(nn, visible_keys(b, mask), b.size(ids, 0), b.size(ids, 1), None)

    def attend(_: int, block: Attention, x: Value) -> Value:
        return self_attention(nn, block, x, causal(block), None)

    def cross_attend(_: int, block: Attention, x: Value) -> Value:
        (query,), (key, value) = project(nn, block, x, "query"), project(nn, block, memory, "key", "value")
        return multi_head(b, block, query, key, value, unpadded(block))

    if classifier.start_token is None:
        start = b("GatherElements", ids, _last(b, mask), axis=1)
    else:
        start = b("Expand", classifier.start_token, b.join(b.size(ids, 0), 1))
    shifted = b("Concat", start, b("Slice", ids, [0], [-1], [1]), axis=1)
    x = run_stack(nn, spec.decoder, embed(nn, spec.decoder.embedding, shifted), attend, cross_attend)
    end = _last(b, b("Where", b("Equal", ids, classifier.end_token), mask, 0))
    x = b("GatherND", x, b("Unsqueeze", end, [-1]), batch_dims=1)
    head = LinearLayers(b, model.encoder)  # its input has other axes than the layers' had
    pooled = b.from_float32(b("Squeeze", output_logits(head, spec, x), [1]))
    logits = head.add_bias(b("Gemm", pooled, head.floats(output.weight), transB=1), output)
    b.output(b.to_float32(logits), np.float32, ["batch_size", output.weight.shape[0]], "logits")
    return b


def _last(b: Builder, flags: Value) -> Value:
    """Return the position of the last 1 in each row, as [batch, 1]."""
    return b(
        "ArgMax",
        b("Mul", b.cast(flags, np.float32), b.cast(b.count_to(b.size(flags, 1)), np.float32)),
        axis=1,
    )

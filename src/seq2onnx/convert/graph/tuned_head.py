"""The end of a tuned step: logits, screened when that pays, and their normalizer when it is wanted."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from seq2onnx.convert.graph.builder import Builder, Value
from seq2onnx.convert.graph.linear import LinearLayers
from seq2onnx.convert.spec import Linear

# How many of the sketch's best tokens get their exact logits.
_RESCORED = 64
# Below this vocabulary, the head is too small a share of a step for screening to pay.
_SCREENED_VOCABULARY = 8192


def write_scores(nn: LinearLayers, head: Linear, x: Value) -> None:
    b, vocabulary = nn.b, head.weight.shape[0]
    logits = screened_head(nn, head, x, lambda: b.input("screen", bool, [1]))
    logsumexp = _logsumexp(b, logits, head)
    b.output(logits, np.float32, ["sources", "queries", vocabulary], "logits")
    b.output(logsumexp, np.float32, ["sources", "queries", 1], "log_norm")


def screened_head(nn: LinearLayers, head: Linear, x: Value, screen: Callable[[], Value]) -> Value:
    """Logits. Where screening pays, `screen` says when: for one row, whose best token is all we need."""
    if nn.weights.precision != "int8" or head.weight.shape[0] < _SCREENED_VOCABULARY:
        return nn.head(x, head)
    screened, full = nn.b.subgraph("screened"), nn.b.subgraph("full")
    screened.output(_screened_logits(LinearLayers(screened, nn.weights), head, x), np.float32)
    full.output(LinearLayers(full, nn.weights).head(x, head), np.float32)
    return nn.b.choose(screen(), screened, full)[0]


def _screened_logits(nn: LinearLayers, head: Linear, x: Value) -> Value:
    """For one row: the sketch's logits, with the best of them replaced by exactly the full head's."""
    b = nn.b
    rough = nn.sketch(x, head)
    _, best = b.multiple("TopK", 2, rough, [_RESCORED], sorted=0)
    tokens = b("Reshape", best, [-1])
    columns = b("Transpose", b("Gather", nn.weights.int8_matrix_rows(head.weight), tokens), perm=[1, 0])
    scales = b("Gather", nn.weights.int8_matrix(head.weight)[1], tokens)
    exact = nn.int8_matmul(nn.quantize(nn.scale_input(x, head)), columns, scales)
    if head.bias:
        exact = b("Add", exact, b("Gather", nn.floats(head.bias), tokens))
    return b("ScatterElements", rough, best, exact, axis=2)


def _logsumexp(b: Builder, logits: Value, head: Linear) -> Value:
    wanted, skipped = b.subgraph("normalize"), b.subgraph("skip")
    # LogSoftmax has a vectorized kernel, and ReduceLogSumExp does not. Any token shows what it subtracted,
    # except one that a huge bias bans.
    token = [int(np.abs(head.bias.read()).argmin()) if head.bias else 0]
    before, after = (
        wanted("Gather", x, token, axis=2) for x in (logits, wanted("LogSoftmax", logits, axis=-1))
    )
    wanted.output(wanted("Sub", before, after), np.float32)
    skipped.output(skipped("Slice", logits, [0], [1], [2]), np.float32)
    return b.choose(b.input("normalize", bool, [1]), wanted, skipped)[0]

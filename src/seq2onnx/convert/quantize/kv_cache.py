"""Fixed scales for an int8 KV cache, and for the queries that attend over it."""

from __future__ import annotations

import numpy as np

from seq2onnx.convert.spec import Attention, Int8KvScales
from seq2onnx.convert.tensor import Floats, Tensor

# How far past the calibration text's largest value a channel may go before it is clipped.
_HEADROOM = 1.4


def kv_scales(block: Attention, queries: Floats, keys: Floats, values: Floats) -> Int8KvScales:
    """From each channel's largest size. A channel's query and key steps multiply to its head's step."""
    query, key, value = (_limits(block, largest) / 127 for largest in (queries, keys, values))
    step, balance = (query * key).max(axis=1, keepdims=True), np.sqrt(query / key)
    return Int8KvScales(
        query=Tensor.of(1 / (np.sqrt(step) * balance).reshape(-1)),
        key=Tensor.of((balance / np.sqrt(step)).reshape(-1)),
        value=Tensor.of(1 / value.reshape(-1)),
        scores=Tensor.of(step[:, None] * block.scale),
        output=Tensor.of(value[:, None]),
    )


def _limits(block: Attention, largest: Floats) -> Floats:
    by_head = largest.reshape(block.heads, -1)
    floor = np.maximum(np.median(by_head, axis=1, keepdims=True), 1e-6)
    return np.asarray(np.maximum(by_head, floor) * _HEADROOM, np.float32)

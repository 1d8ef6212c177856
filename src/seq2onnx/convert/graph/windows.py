"""Builds LongT5's encoder attention, in which each chunk of queries sees only the keys within its reach."""

from __future__ import annotations

import numpy as np

from seq2onnx.convert.graph.attention import QKV, hide, multi_head, project, relative_bias
from seq2onnx.convert.graph.builder import Value
from seq2onnx.convert.graph.linear import LinearLayers
from seq2onnx.convert.graph.transformer import normalize
from seq2onnx.convert.spec import Attention, RelativeBias

# CUDA's memory-efficient attention refuses a bias for any other number of keys. The extra ones are hidden.
_KEY_MULTIPLE = 8


class WindowedAttention:
    """Adds sliding-window self-attention to a graph, without a score for every pair of tokens."""

    def __init__(self, nn: LinearLayers, first: Attention, mask: Value) -> None:
        b, window = nn.b, first.window
        assert window
        self._nn, self._mask, self._window = nn, mask, window
        self._chunk = chunk = max(1, (window.behind + 1) // 2)
        self._batch, self._length = b.size(mask, 0), b.size(mask, 1)
        self._chunks = b("Div", b("Add", self._length, chunk - 1), chunk)
        starts = b("Unsqueeze", b("Mul", b.count_to(self._chunks), chunk), [1])
        reach = window.behind + chunk + window.ahead
        self._reach = np.arange(reach + -reach % _KEY_MULTIPLE) - window.behind
        keys, last = b("Add", starts, self._reach), b("Sub", self._length, 1)
        # Positions outside the text are read from its ends, and hidden or dropped afterwards.
        self._queries = b("Min", b("Add", starts, np.arange(chunk)), last)  # [chunks, chunk]
        self._keys = b("Max", b("Min", keys, last), 0)  # [chunks, reach]
        self._keys_exist = b("Equal", self._keys, keys)
        self._biases: dict[RelativeBias | None, Value] = {}
        if first.summaries:
            self._number_blocks(first.summaries.block_size)

    def __call__(self, index: int, block: Attention, x: Value) -> Value:
        b, nn = self._nn.b, self._nn
        inner_size = block.heads * block.head_size
        query, *seen = project(nn, block, x, *QKV)
        query = b("Reshape", b("Gather", query, self._queries, axis=1), [-1, self._chunk, inner_size])
        seen = [b("Gather", part, self._keys, axis=1) for part in seen]
        if blocks := block.summaries:
            summary = LinearLayers(b, nn.weights)
            sums = normalize(summary, blocks.norm, b("MatMul", self._members, x))
            for i, part in enumerate(project(summary, block, sums, "key", "value")):
                shared = b("Unsqueeze", part, [1])
                seen[i] = b("Concat", seen[i], b("Expand", shared, b.join(1, self._chunks, 1, 1)), axis=2)
        key, value = (b("Reshape", part, b.join(-1, b.size(part, 2), inner_size)) for part in seen)
        if block.bias not in self._biases:
            self._biases[block.bias] = self._bias(block)
        attended = multi_head(b, block, query, key, value, self._biases[block.bias])
        return b("Slice", b("Reshape", attended, b.join(self._batch, -1, inner_size)), [0], self._length, [1])

    def _number_blocks(self, size: int) -> None:
        """Assign each token to the block whose LongT5 global token summarizes it.

        Tokens after the last whole block belong to that block. A text with no whole block has none.
        """
        b = self._nn.b
        whole = b("Div", b("ReduceSum", self._mask, [1]), size)  # [batch, 1]
        most = b("Max", b("Div", self._length, size), 1)
        groups = b("Div", b("Add", most, _KEY_MULTIPLE - 1), _KEY_MULTIPLE)
        self._blocks = b.count_to(b("Mul", groups, _KEY_MULTIPLE))
        own_block = b("Div", b.count_to(self._length), size)
        self._owners = b("Min", own_block, b("Sub", whole, 1))  # [batch, tokens]
        self._blocks_exist = b("Less", self._blocks, whole)  # [batch, blocks]
        owned = b("Equal", b("Unsqueeze", self._owners, [1]), b("Unsqueeze", self._blocks, [1]))
        owned = b("And", owned, b("Unsqueeze", b.cast(self._mask, bool), [1]))
        self._members = b.cast(owned, b.float_type)  # [batch, blocks, tokens]

    def _bias(self, block: Attention) -> Value:
        """Build the attention bias of every chunk, [batch * chunks, heads, chunk, keys]."""
        b, nn, blocks = self._nn.b, self._nn, block.summaries
        assert block.bias
        offsets = (self._reach - np.arange(self._chunk)[:, None])[None]
        offsets_value = b("Sub", self._reach, np.arange(self._chunk)[None, :, None])
        real = b("And", b.cast(b("Gather", self._mask, self._keys, axis=1), bool), self._keys_exist)
        is_near = (offsets >= -self._window.behind) & (offsets <= self._window.ahead)
        visible = b("And", b("Reshape", real, [-1, 1, 1, len(self._reach)]), is_near)
        bias = hide(b, visible, relative_bias(nn, block.bias, offsets_value))
        if blocks is None:
            return bias
        owners = b("Reshape", b("Gather", self._owners, self._queries, axis=1), [-1, self._chunk, 1])
        exist = b("Expand", b("Unsqueeze", self._blocks_exist, [1]), b.join(1, self._chunks, 1))
        exist = b("Reshape", exist, b.join(-1, 1, 1, b.size(self._blocks, 0)))
        block_bias = relative_bias(nn, blocks.bias, b("Sub", self._blocks, owners))
        return b("Concat", bias, hide(b, exist, block_bias), axis=3)

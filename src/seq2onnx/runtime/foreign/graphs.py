"""Describes an ONNX graph: what its file declares, and the role that follows, such as encoder or decoder.

The role is inferred from the graph's contents, and never from its file name.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seq2onnx.caching import cached_property
from seq2onnx.errors import FolderError

# ONNX's numbers for the element types.
FLOAT, UINT8, INT8, INT32, INT64, BOOL, FLOAT16, DOUBLE, BFLOAT16 = 1, 2, 3, 6, 7, 9, 10, 11, 16
DTYPES = {
    FLOAT: "<f4",
    UINT8: "u1",
    INT8: "i1",
    INT32: "<i4",
    INT64: "<i8",
    BOOL: "?",
    FLOAT16: "<f2",
    DOUBLE: "<f8",
}
_BLOCK_ELEMENTS = 1 << 22

MEMORY = "encoder_hidden_states"

_PAST = re.compile(r"past_key_values[._]|pkv_\d")
_STATES = ("last_hidden_state", "hidden_states")
_RESHAPES = ("Reshape", "Cast", "Identity", "Squeeze", "Unsqueeze")
_INT8_MATMULS = ("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul")
_LOOK_UPS = ("Gather", "GatherBlockQuantized")


class GraphValue(NamedTuple):
    """An input or output of an ONNX graph, with its name, element type and declared shape."""

    name: str
    element: int
    shape: tuple[int | str, ...]  # a string is a free axis; empty when nothing is declared

    def size(self, axis: int) -> int | None:
        declared = self.shape[axis] if -len(self.shape) <= axis < len(self.shape) else None
        return declared if isinstance(declared, int) else None


class Node(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    settings: dict[str, int]  # the integer attributes


class Weight(NamedTuple):
    element: int
    shape: tuple[int, ...]
    location: str | None  # the external file, or None for the ONNX file itself
    offset: int | None  # None when the values are not stored as plain bytes


class Role(Enum):
    ENCODER = "encoder"
    MERGED = "decoder with a cache, for every step"
    FIRST = "decoder for the first step"
    LATER = "decoder for the steps after the first"
    CACHELESS = "decoder with no cache"
    MONOLITH = "encoder and decoder in one graph, for one step"
    MONOLITH_WITH_PAST = "encoder and decoder in one graph that needs a filled cache"
    LOOP = "whole decoding loop"
    DECODER_ONLY = "decoder-only language model"
    OTHER = "not part of an encoder-decoder text model"


@dataclass(eq=False)
class Graph:
    """The inputs, outputs and nodes of an ONNX file, and where its weights lie."""

    name: str  # the file's path inside its source
    path: Path
    ir_version: int = 0
    opset: int = 0
    inputs: dict[str, GraphValue] = field(default_factory=dict)
    outputs: dict[str, GraphValue] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)  # this and `weights` include those of subgraphs
    weights: dict[str, Weight] = field(default_factory=dict)
    data_files: dict[str, int] = field(default_factory=dict)  # by location: the size that the graph needs

    @property
    def total_bytes(self) -> int:
        return self.path.stat().st_size + sum(self.data_files.values())

    def blocks(self, matrix: Weight) -> Iterator[NDArray[Any]]:
        """Read a weight matrix from disk in blocks of an even number of rows, to keep memory use low."""
        assert matrix.offset is not None
        (rows, columns), dtype = matrix.shape, np.dtype(DTYPES[matrix.element])
        path = self.path if matrix.location is None else self.path.parent / matrix.location
        step = 2 * math.ceil(_BLOCK_ELEMENTS / max(2 * columns, 1))
        with path.open("rb") as file:
            file.seek(matrix.offset)
            for start in range(0, rows, step):
                count = min(step, rows - start)
                content = file.read(count * columns * dtype.itemsize)
                if len(content) < count * columns * dtype.itemsize:
                    raise FolderError(f"{path} is cut short. Copy or download it again.")
                yield np.frombuffer(content, dtype).reshape(count, columns)

    @cached_property
    def role(self) -> Role:
        inputs, outputs = self.inputs, self.outputs
        if "sequences" in outputs and ("input_ids" in inputs or "text" in inputs):
            return Role.LOOP
        if "input_ids" not in inputs or not outputs:
            return Role.OTHER
        if "decoder_input_ids" in inputs:
            return Role.MONOLITH_WITH_PAST if self.past else Role.MONOLITH
        if self.past:
            return self._cached_role()
        if MEMORY in inputs:
            return Role.FIRST if self.present else Role.CACHELESS
        if "logits" in outputs:
            return Role.DECODER_ONLY if len(self.result.shape) == 3 and self.present else Role.OTHER
        is_plain = inputs.keys() <= {"input_ids", "attention_mask"} and len(self.result.shape) in (0, 3)
        return Role.ENCODER if is_plain else Role.OTHER

    @cached_property
    def past(self) -> list[GraphValue]:
        """The graph's KV cache inputs: for each layer, those of self-attention and then cross-attention."""
        return [value for name, value in self.inputs.items() if _PAST.match(name)]

    @cached_property
    def present(self) -> list[GraphValue]:
        outputs = list(self.outputs.values())
        if named := [value for value in outputs if value.name.startswith("present")]:
            return named
        # fastT5 names at most the first of them.
        rest = [value for value in outputs[1:] if len(value.shape) in (0, 4)]
        return rest if len(rest) % 4 == 0 else []

    @property
    def has_named_caches(self) -> bool:
        return all(value.name.endswith((".key", ".value")) for value in self.past + self.present)

    @property
    def tokens(self) -> str:
        """The name of the graph input that takes token ids: a decoder's own, or an encoder's source."""
        return "decoder_input_ids" if "decoder_input_ids" in self.inputs else "input_ids"

    @cached_property
    def result(self) -> GraphValue:
        """The graph's main output: its logits, or else its last hidden states."""
        outputs = self.outputs
        named = [outputs[name] for name in ("logits", *_STATES) if name in outputs]
        return next(iter(named or outputs.values()))

    @cached_property
    def is_headless(self) -> bool:
        if self.role in (Role.ENCODER, Role.LOOP, Role.OTHER) or self.result.name == "logits":
            return False
        table = self.embedding(self.tokens)
        return self.result.name in _STATES or (table is not None and self.result.size(-1) == table.shape[1])

    @property
    def hidden_size(self) -> int | None:
        """The width of the hidden states that pass from the encoder to the decoder, if it is declared."""
        value = self.result if self.role is Role.ENCODER else self.inputs.get(MEMORY)
        return value.size(-1) if value else None

    @cached_property
    def frozen(self) -> list[tuple[GraphValue, int]]:
        """The graph's token id inputs that lack a dynamic axis, each with that axis: 0 batch, 1 length."""
        found = [
            (value, axis)
            for value in self.inputs.values()
            for axis in (1, 0)
            if value.name.endswith("input_ids") and value.size(axis) is not None
        ]
        # One token at a time is all that such a decoder is for.
        return [(value, axis) for value, axis in found if not (self.past and axis == 1 == value.size(1))]

    @cached_property
    def precision(self) -> str:
        nodes = self.nodes
        bits = [n.settings.get("bits", 4) for n in nodes if n.operator in ("MatMulBnb4", "MatMulNBits")]
        # By majority: an int8 graph may screen with a 4-bit copy of its head.
        if sum(each <= 4 for each in bits) > sum(n.operator in _INT8_MATMULS for n in nodes):
            return "int4"
        sizes: Counter[int] = Counter()
        for weight in self.weights.values():
            if len(weight.shape) > 1:
                sizes[weight.element] += math.prod(weight.shape)
        # An embedding that was left in floats can outweigh all the quantized matrices.
        if sizes[INT8] + sizes[UINT8] > sizes.total() / 50:
            return "int8"
        return "fp16" if sizes[FLOAT16] + sizes[BFLOAT16] > sizes[FLOAT] else "fp32"

    def embedding(self, ids: str) -> Weight | None:
        """Find the embedding table, [vocabulary, hidden_size], in which a graph looks up the input `ids`."""
        carriers, origins = {ids}, dict[str, str]()
        for node in self.nodes:
            if not node.inputs or not node.outputs:
                continue
            origin = origins.get(node.inputs[0], node.inputs[0])
            if node.operator in _RESHAPES and node.inputs[0] in carriers:
                carriers.add(node.outputs[0])
            elif node.operator in ("Identity", "Cast", "DequantizeLinear"):
                origins[node.outputs[0]] = origin
            elif node.operator in _LOOK_UPS and carriers.intersection(node.inputs[1:2]):
                table = self.weights.get(origin)
                if table and len(table.shape) == 2:
                    return table
        return None

    def _cached_role(self) -> Role:
        inputs = self.inputs
        if "use_cache_branch" in inputs and MEMORY in inputs:
            return Role.MERGED
        # Some decoders for later steps take the encoder's states only to measure their length.
        if any(MEMORY in node.inputs and node.operator != "Shape" for node in self.nodes):
            return Role.MERGED if self.has_named_caches else Role.LATER
        has_source = "encoder_attention_mask" in inputs or any(".encoder." in p.name for p in self.past)
        return Role.LATER if has_source else Role.DECODER_ONLY

"""Copies an ONNX graph in memory, with its fixed batch sizes and lengths declared as dynamic axes."""

from __future__ import annotations

from pathlib import Path

from seq2onnx.formats.protobuf import Buffer, Field, encode, encode_header, fields, mapped
from seq2onnx.runtime.foreign.graphs import Graph, GraphValue
from seq2onnx.runtime.foreign.reader import (
    GRAPH_INPUT,
    GRAPH_OUTPUT,
    GRAPH_VALUE_INFO,
    MODEL_GRAPH,
    read_graph_value,
)


def with_dynamic_axes(path: Path, graph: Graph) -> bytes:
    parts: list[bytes] = []
    with mapped(path) as data:
        for field in fields(data):
            if field.number == MODEL_GRAPH:
                freed = [_dynamic_field(data, inner, graph) for inner in fields(data, field)]
                parts += [encode_header(MODEL_GRAPH, sum(map(len, freed))), *freed]
            else:
                parts.append(data[field.tag : field.end])
    return b"".join(parts)


def _dynamic_field(data: Buffer, field: Field, graph: Graph) -> bytes:
    if field.number == GRAPH_VALUE_INFO:  # inferred from the old declarations
        return b""
    if field.number == GRAPH_OUTPUT:
        return encode(GRAPH_OUTPUT, _declare(read_graph_value(data, field), ()))
    if field.number == GRAPH_INPUT and (value := read_graph_value(data, field)).name in graph.inputs:
        free = {2: (0, 1), 3: (0, 1), 4: (0, 2)}.get(len(value.shape), ())
        shape = tuple(
            f"{value.name}_{axis}" if axis in free else size for axis, size in enumerate(value.shape)
        )
        return encode(GRAPH_INPUT, _declare(value, shape))
    return data[field.tag : field.end]


def _declare(value: GraphValue, shape: tuple[int | str, ...]) -> bytes:
    """Serialize the ONNX ValueInfoProto that declares a graph's input or output with this shape."""
    axes = b"".join(encode(1, encode(1 if isinstance(size, int) else 2, size)) for size in shape)
    tensor_type = encode(1, value.element) + (encode(2, axes) if shape else b"")
    return encode(1, value.name) + encode(2, encode(1, tensor_type))

"""Cuts the tokenizer and detokenizer out of a text model's file, so that they can be checked quickly."""

from __future__ import annotations

import mmap
from pathlib import Path

import onnx

from seq2onnx.formats import protobuf
from seq2onnx.formats.protobuf import Buffer, Field

_GRAPH, _NODE, _INITIALIZER = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.NODE_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
)


def without_loop(path: Path) -> bytes:
    """Return a text model without its transformer and decoding loop, and with `sequences` as an input."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        outer = list(protobuf.fields(data))
        inner = [field for graph in outer if graph.number == _GRAPH for field in protobuf.fields(data, graph)]
        nodes = [field for field in inner if field.number == _NODE]
        first, last = (_producer(data, nodes, name) for name in ("input_ids", "scores"))
        kept = [
            *nodes[: first + 1],
            *nodes[last + 1 :],
            *(f for f in inner if f.number not in (_NODE, _INITIALIZER)),
        ]
        model = onnx.ModelProto.FromString(
            _joined(data, [field for field in outer if field.number != _GRAPH])
        )
        model.graph.MergeFromString(_joined(data, kept))
        used = _inputs(model.graph)
        tensors = [field for field in inner if field.number == _INITIALIZER and _name(data, field) in used]
        model.graph.MergeFromString(_joined(data, tensors))
    outputs = {value.name: value for value in list(model.graph.output)}
    model.graph.input.append(outputs["sequences"])
    for name in ("sequences", "scores"):
        model.graph.output.remove(outputs[name])
    return bytes(model.SerializeToString())


def _producer(data: Buffer, nodes: list[Field], name: str) -> int:
    def outputs(node: Field) -> list[str]:
        fields = protobuf.fields(data, node)
        return [
            protobuf.text(data, field)
            for field in fields
            if field.number == onnx.NodeProto.OUTPUT_FIELD_NUMBER
        ]

    return [name in outputs(node) for node in nodes].index(True)


def _name(data: Buffer, tensor: Field) -> str:
    return protobuf.text(data, protobuf.by_number(data, tensor).get(onnx.TensorProto.NAME_FIELD_NUMBER))


def _joined(data: Buffer, fields: list[Field]) -> bytes:
    return b"".join(data[field.tag : field.end] for field in fields)


def _inputs(graph: onnx.GraphProto) -> set[str]:
    nested = (name for node in graph.node for attribute in node.attribute for name in _inputs(attribute.g))
    return {*(name for node in graph.node for name in node.input), *nested}

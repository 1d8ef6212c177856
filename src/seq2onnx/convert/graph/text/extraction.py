"""Cuts the tokenizer and detokenizer out of `text_model.onnx`, so that they can be checked quickly."""

from __future__ import annotations

from pathlib import Path

import onnx

from seq2onnx.formats import protobuf
from seq2onnx.formats.protobuf import Buffer, Field

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_NODE = onnx.GraphProto.NODE_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_NAME = onnx.TensorProto.NAME_FIELD_NUMBER


def without_loop(path: Path) -> bytes:
    """Return `text_model.onnx` without its transformer and decoding loop, with `sequences` as an input."""
    with protobuf.mapped(path) as data:
        outer = list(protobuf.fields(data))
        inner = [field for graph in outer if graph.number == _GRAPH for field in protobuf.fields(data, graph)]
        nodes = [field for field in inner if field.number == _NODE]
        results = [_last_text(data, node, onnx.NodeProto.OUTPUT_FIELD_NUMBER) for node in nodes]
        kept = nodes[: results.index("input_ids") + 1] + nodes[results.index("scores") + 1 :]
        kept += [field for field in inner if field.number not in (_NODE, _INITIALIZER)]
        header = [field for field in outer if field.number != _GRAPH]
        model = onnx.ModelProto.FromString(_joined(data, header))
        model.graph.MergeFromString(_joined(data, kept))
        used = _inputs(model.graph)
        tensors = [field for field in inner if field.number == _INITIALIZER]
        tensors = [each for each in tensors if _last_text(data, each, _NAME) in used]
        model.graph.MergeFromString(_joined(data, tensors))
    outputs = {value.name: value for value in list(model.graph.output)}
    model.graph.input.append(outputs["sequences"])
    for name in ("sequences", "scores"):
        model.graph.output.remove(outputs[name])
    return bytes(model.SerializeToString())


def _last_text(data: Buffer, message: Field, number: int) -> str:
    """Return the last string in a protobuf message's repeated field, such as a node's last output."""
    return protobuf.text(data, protobuf.by_number(data, message).get(number))


def _joined(data: Buffer, fields: list[Field]) -> bytes:
    return b"".join(data[field.tag : field.end] for field in fields)


def _inputs(graph: onnx.GraphProto) -> set[str]:
    nested = (name for node in graph.node for attribute in node.attribute for name in _inputs(attribute.g))
    return {*(name for node in graph.node for name in node.input), *nested}

"""Saves a graph with its own copy of the weights that it uses, copying them a block at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import onnx_ir as ir

from seq2onnx.convert.graph.builder import Builder
from seq2onnx.formats.protobuf import encode_header

# Protobuf reads no larger message.
SELF_CONTAINED_BYTES = 2**31 - 1

_ALIGNMENT = 64
_BLOCK_BYTES = 1 << 24
# The fields that lead from a model to its initializers.
_NESTED = {"graph", "node", "attribute", "g", "initializer"}

Piece = bytes | ir.ExternalTensor


def save_with_weights(b: Builder, path: Path, metadata: Mapping[str, str]) -> None:
    """Save a graph and its weights as one file, or above 2 GiB as the graph and `<path>_data`."""
    model = b.model()
    model.metadata_props.update(metadata)
    stored = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    weights = {str(tensor.name): tensor for tensor in stored if isinstance(tensor, ir.ExternalTensor)}
    pieces = _serialize(ir.to_proto(model), weights)
    if _size(pieces) > SELF_CONTAINED_BYTES:
        pieces = [_with_data_file(ir.to_proto(model), weights, path.with_name(f"{path.name}_data"))]
    with path.open("wb") as file:
        for piece in pieces:
            _write(piece, file)


def _with_data_file(model: onnx.ModelProto, weights: Mapping[str, ir.ExternalTensor], data: Path) -> bytes:
    with data.open("wb") as file:
        for tensor in _initializers(model.graph):
            if tensor.name in weights:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                place = {"location": data.name, "offset": file.tell(), "length": weights[tensor.name].nbytes}
                tensor.ClearField("external_data")
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                _write(weights[tensor.name], file)
    return bytes(model.SerializeToString(deterministic=True))


def _initializers(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            yield from _initializers(attribute.g)


def _serialize(message: Any, weights: Mapping[str, ir.ExternalTensor]) -> list[Piece]:
    """Serialize a protobuf message as a list of bytes and of weights that are still to be copied.

    Protobuf would hold every weight in memory twice, so the fields around them are framed here. This empties
    the message.
    """
    if isinstance(message, onnx.TensorProto) and message.name in weights:
        header = onnx.TensorProto(name=message.name, data_type=message.data_type, dims=message.dims)
        return [header.SerializeToString(), *_field(message.RAW_DATA_FIELD_NUMBER, [weights[message.name]])]
    nested: list[Piece] = []
    for field, content in message.ListFields():
        if field.name in _NESTED:
            for child in [content] if isinstance(content, onnx.GraphProto) else content:
                nested += _field(field.number, _serialize(child, weights))
            message.ClearField(field.name)
    return [message.SerializeToString(deterministic=True), *nested]


def _field(number: int, content: list[Piece]) -> list[Piece]:
    return [encode_header(number, _size(content)), *content]


def _size(pieces: list[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def _write(piece: Piece, target: BinaryIO) -> None:
    if isinstance(piece, bytes):
        target.write(piece)
        return
    with Path(piece.path).open("rb") as source:
        source.seek(piece.offset or 0)
        for done in range(0, piece.nbytes, _BLOCK_BYTES):
            target.write(source.read(min(_BLOCK_BYTES, piece.nbytes - done)))

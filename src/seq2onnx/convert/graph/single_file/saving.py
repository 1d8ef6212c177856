"""Saves a graph with its own copy of the weights that it uses, copying them a block at a time."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from seq2onnx.convert.graph.builder import Builder
from seq2onnx.convert.graph.data_file import DataFile
from seq2onnx.formats.protobuf import encode_header

# Protobuf reads no larger message.
SELF_CONTAINED_BYTES = 2**31 - 1

# The fields that lead from a model to its initializers.
_NESTED = {"graph", "node", "attribute", "g", "initializer"}

Piece = bytes | ir.ExternalTensor


def save_with_weights(b: Builder, path: Path, metadata: Mapping[str, str]) -> None:
    """Save a graph and its weights as one file, or above 2 GiB as the graph and `<path>_data`."""
    model = b.model()
    model.metadata_props.update(metadata)
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    stored = (value.const_value for value in values)
    weights = {str(tensor.name): tensor for tensor in stored if isinstance(tensor, ir.ExternalTensor)}
    pieces = _serialize(ir.to_proto(model), weights)
    if _size(pieces) > SELF_CONTAINED_BYTES:
        data = DataFile(path.with_name(f"{path.name}_data"))
        for value in values:
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = data.copy(value.const_value)
        pieces = [ir.to_proto(model).SerializeToString(deterministic=True)]
    with path.open("wb") as file:
        for piece in pieces:
            if isinstance(piece, bytes):
                file.write(piece)
            else:
                piece.tofile(file)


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

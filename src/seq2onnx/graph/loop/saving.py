"""Saving a graph with its own copy of the weights that it uses, a block at a time."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from seq2onnx.graph.builder import Builder

# Protobuf reads no larger message. The margin is for the bytes that frame each weight.
SELF_CONTAINED_BYTES = 2**31 - 2**20

_ALIGNMENT = 64
_BLOCK_BYTES = 1 << 24


@dataclass(frozen=True)
class _Weight:
    header: onnx.TensorProto  # the name, the type and the shape
    path: Path
    offset: int
    length: int

    def copy_to(self, target: BinaryIO) -> None:
        with self.path.open("rb") as source:
            source.seek(self.offset)
            for done in range(0, self.length, _BLOCK_BYTES):
                target.write(source.read(min(_BLOCK_BYTES, self.length - done)))


def save_with_weights(b: Builder, path: Path) -> None:
    """One file if that is possible, and otherwise the graph and `<path>_data`."""
    model = ir.to_proto(b.model())
    weights = _take_weights(b, model.graph)
    if model.ByteSize() + sum(weight.length for weight in weights) <= SELF_CONTAINED_BYTES:
        _save_whole(model, weights, path)
    else:
        _save_with_data_file(model, weights, path)


def _take_weights(b: Builder, graph: onnx.GraphProto) -> list[_Weight]:
    """Remove the initializers that lie in data files."""
    weights = []
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        stored = b.graph.initializers[tensor.name].const_value
        if isinstance(stored, ir.ExternalTensor):
            header = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            weights.append(_Weight(header, Path(stored.path), stored.offset or 0, stored.nbytes))
            del graph.initializer[index]
    return weights[::-1]


def _save_with_data_file(model: onnx.ModelProto, weights: list[_Weight], path: Path) -> None:
    data = path.with_name(f"{path.name}_data")
    with data.open("wb") as file:
        for weight in weights:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            tensor = model.graph.initializer.add()
            tensor.CopyFrom(weight.header)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", data.name), ("offset", file.tell()), ("length", weight.length)):
                tensor.external_data.add(key=key, value=str(value))
            weight.copy_to(file)
    path.write_bytes(model.SerializeToString(deterministic=True))


def _save_whole(model: onnx.ModelProto, weights: list[_Weight], path: Path) -> None:
    """Protobuf would hold every weight in memory twice, so the fields around them are framed here."""
    graph = model.graph.SerializeToString(deterministic=True)
    model.ClearField("graph")
    openings = []
    for weight in weights:
        header = weight.header.SerializeToString() + _field(
            onnx.TensorProto.RAW_DATA_FIELD_NUMBER, weight.length
        )
        openings.append(
            _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(header) + weight.length) + header
        )
    size = len(graph) + sum(map(len, openings)) + sum(weight.length for weight in weights)
    with path.open("wb") as file:
        file.write(model.SerializeToString(deterministic=True))
        file.write(_field(onnx.ModelProto.GRAPH_FIELD_NUMBER, size) + graph)
        for opening, weight in zip(openings, weights, strict=True):
            file.write(opening)
            weight.copy_to(file)


def _field(number: int, length: int) -> bytes:
    """What precedes the content of a length-delimited field."""
    return _varint(number << 3 | 2) + _varint(length)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])

"""Reads an ONNX file's graph without its weights. The field numbers are those of onnx.proto."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from seq2onnx.errors import FolderError
from seq2onnx.formats.protobuf import Buffer, CutShortError, Field, by_number, fields, integers, mapped, text
from seq2onnx.runtime.foreign.graphs import DTYPES, Graph, GraphValue, Node, Weight

MODEL_GRAPH = 7
GRAPH_INPUT, GRAPH_OUTPUT, GRAPH_VALUE_INFO = 11, 12, 13

_MODEL_IR_VERSION, _MODEL_OPSET = 1, 8
_GRAPH_NODE, _GRAPH_INITIALIZER = 1, 5
_NODE_INPUT, _NODE_OUTPUT, _NODE_OPERATOR, _NODE_ATTRIBUTE = 1, 2, 4, 5
_ATTRIBUTE_NAME, _ATTRIBUTE_INTEGER, _ATTRIBUTE_TENSOR, _ATTRIBUTE_GRAPH = 1, 3, 5, 6
_TENSOR_DIMS, _TENSOR_TYPE, _TENSOR_FLOATS, _TENSOR_NAME = 1, 2, 4, 8
_TENSOR_BYTES, _TENSOR_EXTERNAL, _TENSOR_IS_EXTERNAL = 9, 13, 14

_EXPORT_IT = "Pass the checkpoint's folder, which seq2onnx exports itself"
# Files that get mistaken for ONNX: an offset, the bytes there, and what to tell the user.
_LOOKALIKES = (
    (0, b"version https://git-lfs", "it is a Git LFS pointer. Run `git lfs pull`"),
    (0, b"PK\x03\x04", f"it is a zip archive, such as PyTorch saves. {_EXPORT_IT}"),
    (8, b'{"', f"it is a safetensors checkpoint. {_EXPORT_IT}"),
    (4, b"ORTM", "it is in ONNX Runtime's .ort format. Pass the .onnx file that it was made from"),
    (0, b"<", "it is a web page. Download the file itself, not the page that shows it"),
)


def read_graph(path: Path, name: str = "") -> Graph:
    """Read the structure of an ONNX file, whose path inside its source is `name`."""
    with mapped(path) as data:
        # Every writer puts the IR version first, and it is a small number.
        if len(data) < 2 or data[0] != _MODEL_IR_VERSION << 3 or not 0 < data[1] < 64 or data[8:10] == b'{"':
            raise _not_onnx(path, data[:64])
        try:
            top = list(fields(data))
        except CutShortError as error:
            raise _cut_short(path, len(data), f"at least {error.needed:,}") from error
        except ValueError as error:
            raise _not_onnx(path, data[:64]) from error
        if not {MODEL_GRAPH, _MODEL_OPSET} <= {field.number for field in top}:
            raise _cut_short(path, len(data), "more")
        try:
            return _read_model(data, top, Graph(name, path))
        except (ValueError, RecursionError) as error:
            raise FolderError(f"{path} is damaged ({error}). Copy or download it again.") from error


def read_graph_value(data: Buffer, message: Field) -> GraphValue:
    info = by_number(data, message)
    tensor_type = by_number(data, by_number(data, info.get(2)).get(1))
    axes = [by_number(data, axis) for axis in fields(data, tensor_type[2])] if 2 in tensor_type else []
    # A negative size, which some converters write for a free axis, arrives as a huge one.
    shape = tuple(a[1].value if 1 in a and a[1].value < 1 << 63 else text(data, a.get(2)) for a in axes)
    return GraphValue(text(data, info.get(1)), tensor_type[1].value if 1 in tensor_type else 0, shape)


def _read_model(data: Buffer, top: list[Field], graph: Graph) -> Graph:
    for field in top:
        if field.number == _MODEL_IR_VERSION:
            graph.ir_version = field.value
        elif field.number == _MODEL_OPSET:
            opset = by_number(data, field)
            if text(data, opset.get(1)) in ("", "ai.onnx") and 2 in opset:
                graph.opset = opset[2].value
        elif field.number == MODEL_GRAPH:
            _read_graph(data, field, graph, is_main=True)
    # Old exporters list every weight as an input too.
    graph.inputs = {name: value for name, value in graph.inputs.items() if name not in graph.weights}
    return graph


def _read_graph(data: Buffer, message: Field, graph: Graph, is_main: bool = False) -> None:
    for field in fields(data, message):
        if field.number == _GRAPH_NODE:
            _read_node(data, field, graph)
        elif field.number == _GRAPH_INITIALIZER:
            _read_weight(data, field, graph)
        elif is_main and field.number in (GRAPH_INPUT, GRAPH_OUTPUT):
            value = read_graph_value(data, field)
            (graph.inputs if field.number == GRAPH_INPUT else graph.outputs)[value.name] = value


def _read_node(data: Buffer, message: Field, graph: Graph) -> None:
    operator, inputs, outputs, settings = "", [], [], {}
    for field in fields(data, message):
        if field.number == _NODE_INPUT:
            inputs.append(text(data, field))
        elif field.number == _NODE_OUTPUT:
            outputs.append(text(data, field))
        elif field.number == _NODE_OPERATOR:
            operator = text(data, field)
        elif field.number == _NODE_ATTRIBUTE:
            attribute = by_number(data, field)
            if _ATTRIBUTE_GRAPH in attribute:
                _read_graph(data, attribute[_ATTRIBUTE_GRAPH], graph)
            elif _ATTRIBUTE_TENSOR in attribute:
                _read_weight(data, attribute[_ATTRIBUTE_TENSOR], graph, "".join(outputs))
            elif _ATTRIBUTE_INTEGER in attribute:
                settings[text(data, attribute.get(_ATTRIBUTE_NAME))] = attribute[_ATTRIBUTE_INTEGER].value
    graph.nodes.append(Node(operator, inputs, outputs, settings))


def _read_weight(data: Buffer, message: Field, graph: Graph, name: str = "") -> None:
    shape: list[int] = []
    single: dict[int, Field] = {}
    external: dict[str, str] = {}
    for field in fields(data, message):
        single[field.number] = field
        if field.number == _TENSOR_DIMS:
            shape += integers(data, field)
        elif field.number == _TENSOR_EXTERNAL:
            entry = by_number(data, field)
            external[text(data, entry.get(1))] = text(data, entry.get(2))
    element = single[_TENSOR_TYPE].value if _TENSOR_TYPE in single else 0
    location, offset = None, None
    if _TENSOR_IS_EXTERNAL in single and single[_TENSOR_IS_EXTERNAL].value:
        implied = math.prod(shape) * np.dtype(DTYPES[element]).itemsize if element in DTYPES else 0
        location, offset = external.get("location", ""), int(external.get("offset", 0))
        length = int(external.get("length", implied))
        if min(offset, length) < 0:
            raise ValueError("a weight has a negative offset or length")
        graph.data_files[location] = max(graph.data_files.get(location, 0), offset + length)
    elif values := single.get(_TENSOR_BYTES) or single.get(_TENSOR_FLOATS):
        offset = values.start
    name = name or text(data, single.get(_TENSOR_NAME))
    graph.weights[name] = Weight(element, tuple(shape), location, offset)


def _not_onnx(path: Path, start: bytes) -> FolderError:
    known = (advice for offset, mark, advice in _LOOKALIKES if start.startswith(mark, offset))
    advice = next(known, "it does not start like one. Pass an .onnx file, or the folder that holds the model")
    return FolderError(f"{path} is not an ONNX model: {advice}.")


def _cut_short(path: Path, size: int, needed: str) -> FolderError:
    return FolderError(
        f"{path} is cut short: it has {size:,} bytes and should have {needed}. Copy or download it again."
    )

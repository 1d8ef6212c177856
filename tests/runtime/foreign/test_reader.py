import contextlib

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seq2onnx.errors import FolderError
from seq2onnx.runtime.foreign.reader import read_graph
from tests.support import other_exports as made


def all_nodes(graph):
    for node in graph.node:
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)
        yield node


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    inputs = {"input_ids": ["b", "n"], "decoder_input_ids": ["b", 1]}
    table = onnx.numpy_helper.from_array(np.ones((3, 2), np.float32), "table")
    path = tmp_path_factory.mktemp("small") / "model.onnx"
    return made.write_signature(path, inputs, {"out": ["b", 1, 2]}, "Gather", [table])


@pytest.mark.parametrize("is_external", [False, True])
def test_the_outline_agrees_with_the_onnx_package(is_external):
    folder = made.with_external_data("t5") / "onnx" if is_external else made.optimum("t5", "cached")
    model, outline = (
        onnx.load(folder / "decoder_model_merged.onnx"),
        read_graph(folder / "decoder_model_merged.onnx"),
    )
    assert (outline.ir_version, outline.opset) == (model.ir_version, model.opset_import[0].version)
    assert bool(outline.data_files) == is_external
    for ports, values in ((outline.inputs, model.graph.input), (outline.outputs, model.graph.output)):
        types = [(value.name, value.type.tensor_type) for value in values]
        shapes = [(n, t.elem_type, tuple(d.dim_param or d.dim_value for d in t.shape.dim)) for n, t in types]
        assert list(ports.values()) == shapes
    assert [node[:3] for node in outline.nodes] == [
        (n.op_type, n.input, n.output) for n in all_nodes(model.graph)
    ]
    matrices = [tensor for tensor in model.graph.initializer if len(tensor.dims) == 2]
    assert matrices
    for tensor in matrices:
        found = np.concatenate(list(outline.blocks(outline.weights[tensor.name])))
        np.testing.assert_array_equal(found, onnx.numpy_helper.to_array(tensor))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"<!doctype html><html>", "web page"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        ((264).to_bytes(8, "little") + b'{"weight": {}}', "safetensors"),
        (b"\x14\0\0\0ORTM" + bytes(20), r"\.ort format"),
        (b"Hello, world", "not an ONNX model"),
        (b"\x08\x07" + bytes(50), "not an ONNX model"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(FolderError, match=message):
        read_graph(tmp_path / "model.onnx")


def test_a_file_cut_anywhere_is_called_cut_short(small, tmp_path):
    content = small.read_bytes()
    for size in range(2, len(content)):
        (tmp_path / "cut.onnx").write_bytes(content[:size])
        with pytest.raises(FolderError, match="cut short"):
            read_graph(tmp_path / "cut.onnx")


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), min_size=1, max_size=3))
def test_changed_bytes_raise_nothing_but_our_error(small, changes):
    content, path = bytearray(small.read_bytes()), small.with_name("changed.onnx")
    for position, byte in changes:
        content[position % len(content)] = byte
    path.write_bytes(content)
    with contextlib.suppress(FolderError):
        graph = read_graph(path)
        assert graph.precision in ("fp32", "fp16", "int8")
        assert graph.is_headless in (True, False)

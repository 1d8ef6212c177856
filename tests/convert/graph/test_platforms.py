"""Properties of the graphs that only another platform would otherwise miss."""

import numpy as np
import onnx
import onnxruntime
import pytest

import seq2onnx
from tests.support import tiny


def graphs_in(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def test_int4_weights_are_in_the_graph_of_their_matmul(tmp_path):
    """ONNX Runtime 1.24 to 1.28 crashes on Arm otherwise."""
    folder = seq2onnx.export(tiny.checkpoint("t5"), tmp_path / "out", "int4", single_file=True, check=False)
    for name in ("onnx/decoder_model_merged_q4.onnx", "model.onnx"):
        graphs = list(graphs_in(onnx.load(folder / name).graph))
        matmuls = [(node, graph) for graph in graphs for node in graph.node if node.op_type == "MatMulNBits"]
        assert matmuls
        for node, graph in matmuls:
            assert set(node.input[1:]) <= {tensor.name for tensor in graph.initializer}


def test_graphs_do_not_depend_on_numpys_default_integer(tmp_path, monkeypatch):
    """It is int32 in NumPy 1 on Windows."""
    source, arange = tiny.checkpoint("longt5_tglobal"), np.arange

    def graphs(name):
        folder = seq2onnx.export(
            source, tmp_path / name, single_file=True, no_repeat_ngram_size=3, check=False
        )
        return [path.read_bytes() for path in sorted(folder.rglob("*.onnx"))]

    def narrow_arange(*arguments, **keywords):
        values = arange(*arguments, **keywords)
        return values.astype(np.int32) if values.dtype == np.int64 and not keywords else values

    expected = graphs("wide")
    monkeypatch.setattr(np, "arange", narrow_arange)
    assert graphs("narrow") == expected


@pytest.mark.parametrize("family", ["longt5_local", "longt5_tglobal"])
def test_windowed_attention_has_a_multiple_of_eight_keys(family):
    """CUDA's memory-efficient attention refuses a bias otherwise."""
    model = onnx.load(tiny.export(family) / "onnx/encoder_model.onnx")
    biases = {node.input[5] for node in model.graph.node if node.op_type == "MultiHeadAttention"}
    assert biases
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in biases)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for length in (1, 13, 24, 29):
        ids = np.ones((1, length), np.int64)
        for bias in session.run(list(biases), {"input_ids": ids, "attention_mask": ids}):
            assert bias.shape[-1] % 8 == 0

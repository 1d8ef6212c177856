import numpy as np
import onnx
import pytest

from seq2onnx.doctor.saturation import can_saturate, int8_matrices
from seq2onnx.runtime.foreign.reader import read_graph
from tests.support.other_exports import write_signature


@pytest.mark.parametrize(
    ("start", "values", "saturates"),
    [
        (0, [127, 1], False),
        (0, [127, 2], True),
        (0, [-65, -64], True),
        (0, [127, -128], False),
        (1, [127, 127], False),  # neighbours, but in different pairs
        (4998, [127, 127], True),  # in a later block
        (4999, [127, 127], False),  # the last row has no partner
    ],
)
def test_the_limit_is_on_each_even_odd_pair_of_inputs(tmp_path, start, values, saturates):
    matrix = np.zeros((5001, 1000), np.int8)
    matrix[start : start + 2, 7] = values
    weight = onnx.numpy_helper.from_array(matrix, "w")
    path = write_signature(tmp_path / "m.onnx", {"x": [], "w": []}, {"y": []}, "MatMulInteger", [weight])
    graph = read_graph(path)
    assert [can_saturate(graph, found) for found in int8_matrices(graph)] == [saturates]

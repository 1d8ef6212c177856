import pytest

import seq2onnx


def test_the_public_names():
    names = ["GenerationOptions", "Model", "Result", "Seq2OnnxError", "Seq2OnnxWarning", "export", "load"]
    assert sorted(seq2onnx.__all__) == sorted([*names, "__version__"])
    assert [getattr(seq2onnx, name).__name__ for name in names] == names
    with pytest.raises(AttributeError, match="lode"):
        _ = seq2onnx.lode

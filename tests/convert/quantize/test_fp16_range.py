import shutil

from safetensors.numpy import load_file, save_file

import seq2onnx
from benchmarks.fp16_ranges import HALF_OF_FP16, measure
from tests.support import tiny


def largest_activation(source, folder):
    seq2onnx.export(source, folder, "fp16", check=False)
    sizes = measure(folder, tiny.random_ids(0, 30, 4), tiny.random_ids(1, 12, 20))
    return max(size for graph in sizes.values() for size in graph.values())


def test_a_model_that_overflows_fp16_is_rescaled_to_fit(tmp_path, monkeypatch):
    source = shutil.copytree(tiny.checkpoint("t5v1_1"), tmp_path / "loud")
    tensors = load_file(source / "model.safetensors")
    for name in tensors:
        if name.endswith(("wo.weight", "wi_1.weight")):
            tensors[name] = tensors[name] * 400
    save_file(tensors, source / "model.safetensors")
    assert largest_activation(source, tmp_path / "rescaled") < HALF_OF_FP16
    monkeypatch.setattr("seq2onnx.convert.write.fit_fp16", lambda spec, _: spec)
    assert largest_activation(source, tmp_path / "plain") > 65504

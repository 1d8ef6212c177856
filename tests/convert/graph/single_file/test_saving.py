import json
import shutil

import onnx
import pytest

import seq2onnx
from seq2onnx.convert.graph.single_file import saving
from tests.support.single_file import open_loop, run_loop

FEED = {"input_ids": [[5, 6, 7, 1]], "attention_mask": [[1] * 4], "num_beams": 2, "max_new_tokens": 8}


def outputs_when_copied(folder, target, *names):
    target.mkdir()
    for name in names:
        shutil.copy(folder / name, target)
    return [part.tolist() for part in run_loop(open_loop(target / names[0]), **FEED)]


def test_a_small_model_is_one_file_and_a_large_one_has_one_data_file(tiny, exported, tmp_path, monkeypatch):
    small = exported(tiny("t5"), single_file=True)
    assert [path.name for path in small.glob("model*")] == ["model.onnx"]
    expected = outputs_when_copied(small, tmp_path / "alone", "model.onnx")

    monkeypatch.setattr(saving, "SELF_CONTAINED_BYTES", 50_000)
    large, names = tmp_path / "large", ["model.onnx", "model.onnx_data"]
    seq2onnx.export(tiny("t5"), large, single_file=True)
    assert sorted(path.name for path in large.glob("model*")) == names
    assert set(names) <= json.loads((large / "seq2onnx.json").read_text())["files"].keys()
    assert outputs_when_copied(large, tmp_path / "pair", *names) == expected


@pytest.mark.parametrize("family", ["t5", "t5v1_1", "bart"])
def test_each_weight_is_stored_once(family, tiny, exported):
    model = onnx.load(exported(tiny(family), single_file=True) / "model.onnx")
    weights = [tensor.raw_data for tensor in model.graph.initializer if len(tensor.raw_data) > 1000]
    assert len(weights) == len(set(weights))
    assert sum(map(len, weights)) <= (tiny(family) / "model.safetensors").stat().st_size

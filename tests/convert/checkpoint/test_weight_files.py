import json

import numpy as np
import pytest
import torch

from seq2onnx.convert.checkpoint import open_checkpoint
from seq2onnx.convert.checkpoint.safetensors_file import read_safetensors
from seq2onnx.errors import CheckpointError
from seq2onnx.sources.hub import locate
from tests.support.checkpoints import load_reference
from tests.support.specs import describe, read_tensors, spec_of, write_tensors


def save_legacy(state, path):
    torch.save(state, path, _use_new_zipfile_serialization=False)


FORMATS = {
    "sharded": {"max_shard_size": "20KB"},
    "zip": {"safe_serialization": False},
    "zip_sharded": {"safe_serialization": False, "max_shard_size": "20KB"},
    "legacy": {"safe_serialization": False, "save_function": save_legacy},
    "legacy_sharded": {"safe_serialization": False, "save_function": save_legacy, "max_shard_size": "20KB"},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("family", ["t5", "mt5", "bart"])
def test_every_format_gives_the_spec_of_plain_safetensors(fresh, tmp_path, family, dtype):
    model = load_reference(fresh(family)).to(dtype)
    for name, options in {"single": {}, **FORMATS}.items():
        model.save_pretrained(tmp_path / name, **options)
        assert any((tmp_path / name).glob("*.index.json")) == ("sharded" in name)
    model.float().save_pretrained(tmp_path / "plain")
    expected = describe(spec_of(tmp_path / "plain"))
    assert [name for name in ["single", *FORMATS] if describe(spec_of(tmp_path / name)) != expected] == []


@pytest.mark.parametrize("form", ["sharded", "zip"])
def test_float32_rows_are_views_of_the_file(fresh, tmp_path, form):
    load_reference(fresh()).save_pretrained(tmp_path, **FORMATS[form])
    tensor = open_checkpoint(locate(tmp_path)).tensors["shared.weight"]
    assert np.shares_memory(tensor.read_rows(3, 9), tensor.read())
    assert not tensor.read().flags.writeable


def test_unaligned_data_is_read_into_aligned_rows(tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [3, 2], "data_offsets": [0, 24]}}).encode().ljust(101)
    values = np.arange(6, dtype=np.float32).reshape(3, 2)
    (tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header + values.tobytes())
    rows = read_safetensors(tmp_path / "file").tensors["w"].read_rows(1, 3)
    assert rows.flags.aligned
    np.testing.assert_array_equal(rows, values[1:])


def test_missing_shards_are_all_named(fresh, tmp_path):
    load_reference(fresh()).save_pretrained(tmp_path, **FORMATS["sharded"])
    shards = sorted(tmp_path.glob("model-*"))
    shards[0].unlink()
    shards[2].unlink()
    with pytest.raises(CheckpointError, match=f"lacks shards.*{shards[0].name}, {shards[2].name}"):
        spec_of(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": []}')
    with pytest.raises(CheckpointError, match="weight_map"):
        spec_of(tmp_path)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", POINTER, "Git LFS pointer.*git lfs pull"),
        ("pytorch_model.bin", POINTER, "Git LFS pointer"),
        ("model.safetensors", b"", "is empty"),
        ("model.safetensors", b"abc", "not a valid safetensors"),
        ("model.safetensors", b"<!DOCTYPE html>", "web page"),
        ("pytorch_model.bin", b"GGUF\x03", "GGUF"),
        ("t5-Q4.GGUF", b"GGUF\x03", "GGUF"),
        ("tf_model.h5", b"x", "TensorFlow"),
        ("flax_model.msgpack", b"x", "Flax"),
        ("model-00001-of-00002.safetensors", b"x", "no index"),
        ("notes.txt", b"x", "has no weights"),
    ],
)
def test_files_that_are_not_weights(fresh, name, content, message):
    folder = fresh()
    (folder / "model.safetensors").unlink()
    (folder / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        spec_of(folder)


def test_every_bad_tensor_is_listed_at_once(fresh):
    folder = fresh()
    tensors = read_tensors(folder)
    attention = "encoder.block.1.layer.0.SelfAttention"
    del tensors[f"{attention}.q.weight"], tensors[f"{attention}.k.weight"]
    tensors[f"{attention}.v.weight"] = torch.zeros(2, 3)
    tensors["classifier.weight"] = torch.zeros(2)
    tensors[f"{attention}.o.weight"] = tensors[f"{attention}.o.weight"].long()
    write_tensors(folder, tensors)
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(CheckpointError) as error:
        spec_of(folder)
    faults = dict(line.strip().split(": ", 1) for line in str(error.value).splitlines()[1:-1])
    assert faults.pop(f"{attention}.q.weight") == faults.pop(f"{attention}.k.weight") == "missing"
    assert faults.pop(f"{attention}.v.weight") == "has shape [2, 3], but config.json implies [30, 22]"
    assert faults.pop(f"{attention}.o.weight").startswith("stored as I64")
    assert faults.pop("classifier.weight").startswith("left over")
    assert faults == {"shared.weight": "truncated (model.safetensors ends too early)"}

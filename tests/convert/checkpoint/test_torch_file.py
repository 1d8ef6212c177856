import io
import os
import pickle
import random
import zipfile

import numpy as np
import pytest
import torch

from seq2onnx.convert.checkpoint.safetensors_file import read_safetensors
from seq2onnx.convert.checkpoint.torch_file import read_torch_file
from seq2onnx.errors import CheckpointError
from tests.support.specs import write_tensors

layouts = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def views():
    whole = torch.arange(120.0).reshape(10, 12)
    return {
        "whole": whole,
        "transposed": whole.T,
        "sliced": whole[2:9:2, 3::4],
        "expanded": whole[1].expand(4, 12),
        "parameter": torch.nn.Parameter(whole[5:]),
        "bfloat16": whole.bfloat16().T[1:],
        "half": whole.half()[:, 7],
    }


@layouts
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_strided_views(tmp_path, zipped, protocol):
    state = views() | {"steps": torch.arange(3), "epoch": 3, "placeholder": torch.zeros(0)}
    torch.save(state, tmp_path / "file", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    stored = read_torch_file(tmp_path / "file")
    assert stored.unusable.keys() == {"steps", "epoch", "placeholder"}
    for name, expected in views().items():
        np.testing.assert_array_equal(stored.tensors[name].read(), expected.detach().float())
        np.testing.assert_array_equal(stored.tensors[name].read_rows(1, 3), expected.detach().float()[1:3])


@layouts
@pytest.mark.parametrize("protocol", [2, 4])
def test_code_in_a_pickle_is_named_and_never_run(tmp_path, zipped, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    state = {"w": torch.ones(2), "x": MakesFolder()}
    torch.save(state, tmp_path / "file", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    with pytest.raises(CheckpointError, match=r"names '\w+\.mkdir'.*save_pretrained"):
        read_torch_file(tmp_path / "file")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x02})" + b"\x85" * 100_000 + b"Ns.",  # a key that would overflow the stack when hashed
        b"\x80\x02Nr\xff\xff\xff\x7f.",  # a memo index that would size a table
        b"\x80\x04\x8d" + (1 << 60).to_bytes(8, "little"),  # a string longer than memory
        pickle.dumps({"w": 1}),
    ],
    ids=["nested", "memo", "length", "plain"],
)
def test_pickles_that_are_not_weights(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(CheckpointError, match="not a PyTorch weights file"):
        read_torch_file(tmp_path / "file")


def test_a_view_cannot_reach_past_its_storage(tmp_path):
    saved = io.BytesIO()
    torch.save({"w": torch.ones(4, 4)}, saved)
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(tmp_path / "file", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[: -4 if "/data/" in name else None])
    assert "truncated" in read_torch_file(tmp_path / "file").unusable["w"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from unescaping damaged strings
@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
def test_fuzzed_files_are_read_or_refused(tmp_path, form):
    path = tmp_path / "file"
    if form == "safetensors":
        write_tensors(tmp_path, {name: x.detach().contiguous() for name, x in views().items()}, "file")
    else:
        torch.save(views(), path, _use_new_zipfile_serialization=form == "zip")
    read = read_safetensors if form == "safetensors" else read_torch_file
    original, chance, outcomes = path.read_bytes(), random.Random(0), set()
    for _ in range(2000):
        data = bytearray(original)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(min(len(data), chance.choice([900, len(data)])))
            data[at : at + chance.choice([1, 1, 1, 0, 5])] = chance.randbytes(1)
        path.unlink()
        path.write_bytes(data[: chance.randrange(len(data))] if chance.random() < 0.1 else data)
        try:
            tensors = read(path).tensors
        except CheckpointError:
            outcomes.add("refused")
            continue
        outcomes.add("read")
        assert all(tensor.read().shape == tensor.shape for tensor in tensors.values())
    assert outcomes == {"read", "refused"}

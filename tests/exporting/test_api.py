import json
import os
import shutil
import subprocess
import sys

import pytest
from safetensors.numpy import load_file, save_file

import seq2onnx
from seq2onnx.errors import CheckError, CheckpointError, ExportError, InputError, OptionError
from seq2onnx.exporting import build
from seq2onnx.formats.manifest import MANIFEST_NAME, FileRecord, Manifest
from tests.support.checkpoints import make_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("models") / "tiny")


def records(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): FileRecord.of(path) for path in files}


def test_the_manifest_describes_every_file(checkpoint, exported):
    folder = exported(checkpoint, ["int8", "fp32"])
    manifest = Manifest.read(folder)
    assert (manifest.source, manifest.family) == ("tiny", "t5")
    assert list(manifest.precisions) == list(manifest.checks) == ["int8", "fp32"]
    assert manifest.files == {
        name: record for name, record in records(folder).items() if name != MANIFEST_NAME
    }


def test_the_same_input_gives_the_same_bytes_from_any_place_and_process(checkpoint, exported, tmp_path):
    copy = shutil.copytree(checkpoint, tmp_path / "tiny")
    command = [sys.executable, "-m", "seq2onnx", "export", copy, tmp_path / "out", "--precision", "int8,fp32"]
    subprocess.run(command, check=True)
    assert records(tmp_path / "out") == records(exported(checkpoint, ["int8", "fp32"]))


def test_exporting_again_replaces_the_precisions_and_keeps_notes(checkpoint, tmp_path):
    folder = seq2onnx.export(checkpoint, tmp_path / "out", "int8", check=False)
    assert Manifest.read(folder).checks == {}
    (folder / "notes.txt").write_text("mine")
    seq2onnx.export(checkpoint, folder)
    assert records(folder).keys() == {*Manifest.read(folder).files, MANIFEST_NAME, "notes.txt"}
    assert not list(folder.rglob("*quantized*"))


def test_generation_options_become_the_defaults(checkpoint, tmp_path):
    options = {"num_beams": 3, "bad_words_ids": [[5, 6]], "forced_eos_token_id": [1]}
    folder = seq2onnx.export(checkpoint, tmp_path / "out", **options)
    assert json.loads((folder / "generation_config.json").read_text())["forced_eos_token_id"] == 1
    defaults = seq2onnx.load(folder).defaults
    assert (defaults.num_beams, defaults.bad_words_ids) == (3, ((5, 6),))


def test_a_failed_check_keeps_the_previous_export(checkpoint, tmp_path, monkeypatch):
    def fail(*_):
        raise CheckError("wrong logits")

    before = records(seq2onnx.export(checkpoint, tmp_path / "out"))
    monkeypatch.setattr(build, "check_export", fail)
    with pytest.raises(CheckError):
        seq2onnx.export(checkpoint, tmp_path / "out", "int8")
    assert records(tmp_path / "out") == before
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_someone_elses_folder_is_refused_before_the_model_is_looked_at(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(ExportError, match=r"thesis\.tex"):
        seq2onnx.export(tmp_path / "no such model", tmp_path)
    with pytest.raises(ExportError, match="is a file"):
        seq2onnx.export(tmp_path / "no such model", tmp_path / "thesis.tex")


def test_the_checkpoint_cannot_be_its_own_output(checkpoint, tmp_path):
    (tmp_path / "alias").symlink_to(checkpoint)
    with pytest.raises(ExportError, match="model being exported"):
        seq2onnx.export(checkpoint, tmp_path / "alias")


def test_an_export_is_not_a_checkpoint(checkpoint, exported, tmp_path):
    with pytest.raises(ExportError, match="already an export"):
        seq2onnx.export(exported(checkpoint, ["int8", "fp32"]), tmp_path / "out")


def test_a_broken_checkpoint_leaves_nothing(checkpoint, tmp_path):
    broken = shutil.copytree(checkpoint, tmp_path / "broken")
    tensors = load_file(broken / "model.safetensors")
    del tensors["encoder.final_layer_norm.weight"]
    save_file(tensors, broken / "model.safetensors")
    with pytest.raises(CheckpointError, match="final_layer_norm"):
        seq2onnx.export(broken, tmp_path / "deep" / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["broken"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"precision": "int3"}, OptionError, "fp32, fp16, int8, int4"),
        ({"precision": []}, OptionError, "at least one"),
        ({"required_inputs": True}, OptionError, "single_file"),
        ({"num_beam": 2}, OptionError, "num_beams"),
        ({"num_return_sequences": 2}, OptionError, "num_beams"),
        ({"task": "summarization"}, OptionError, "when you generate"),
        ({"calibration": "no such file"}, InputError, "no such file"),
        ({"calibration": "reviews.CSV"}, InputError, "plain lines"),
        ({"calibration": os.devnull}, InputError, "no text"),
    ],
)
@pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")
def test_impossible_requests_leave_nothing(checkpoint, tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        seq2onnx.export(checkpoint, tmp_path / "out", **arguments)
    assert not any(tmp_path.iterdir())


def test_running_out_of_space_while_writing_weights_is_one_message(checkpoint, tmp_path):
    resource = pytest.importorskip("resource")
    limit = (checkpoint / "model.safetensors").stat().st_size // 3
    script = (
        f"import resource, seq2onnx.cli as cli; resource.setrlimit({resource.RLIMIT_FSIZE}, [{limit}] * 2)"
    )
    command = [sys.executable, "-B", "-c", f"{script}; cli.main()", "export", checkpoint, tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith(f"Error: {tmp_path / 'out'} could not be written")
    assert done.stderr.count("\n") == 1
    assert not any(tmp_path.iterdir())

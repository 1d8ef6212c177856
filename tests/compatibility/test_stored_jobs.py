"""Resume records and pickles written by earlier releases. Never regenerate one.

`jobs/stored_v2` is a job that was stopped after two rows, and each `.pickle` is a model whose path was made
relative. The release that brought version 2 of the record wrote them all, from the export `format_2`.
"""

import hashlib
import json
import pickle
import shutil
from pathlib import Path

import pytest

import seq2onnx
from seq2onnx.cli.app import run
from seq2onnx.errors import FolderError
from seq2onnx.loading.api import ModelChoice
from seq2onnx.loading.fingerprint import is_same_model, model_fingerprint
from seq2onnx.sources.hub import Source
from seq2onnx.sources.location import Location
from tests.support import tiny

HERE = Path(__file__).parent
FLAGS = ["--column", "text", "--num-beams", "2", "--max-new-tokens", "6", "--bad-words-ids", "[[5,8]]"]
# What that release wrote for the rest of the input when it was not stopped.
REMAINING_ROWS = b'3,,\n4,it is raining in the town,ydyd tha\n5,the garden is large,"ydyd,d"\n'


@pytest.fixture
def job(tmp_path):
    return shutil.copytree(HERE.parent / "jobs/stored_v2", tmp_path / "job")


def resume(job, model, *more):
    files = ["--input", str(job / "in.csv"), "--output", str(job / "out.csv")]
    with pytest.raises(SystemExit) as ending:
        run(["generate", str(model), *files, *FLAGS, "--resume", *more])
    return ending.value.code


def test_a_job_with_a_version_2_record_resumes(job):
    assert json.loads((job / "out.csv.resume").read_text())["format_version"] == 2
    committed = (job / "out.csv").read_bytes()
    assert not resume(job, HERE / "format_2")
    assert (job / "out.csv").read_bytes() == committed + REMAINING_ROWS


@pytest.mark.parametrize("model", [[HERE / "format_1"], [HERE / "format_2", "--precision", "int8"]])
def test_a_version_2_record_still_refuses_another_model(job, model, capsys):
    committed = (job / "out.csv").read_bytes()
    assert resume(job, *model)
    assert "a change in the model" in " ".join(capsys.readouterr().err.split())
    assert (job / "out.csv").read_bytes() == committed


def test_a_released_pickle_loads_its_model_and_no_other(tmp_path, monkeypatch):
    pickled, folder = (HERE / "format_2.pickle").read_bytes(), tmp_path / "format_2"
    expected = seq2onnx.load(shutil.copytree(HERE / "format_2", folder)).score(["a cat"], ["a dog"])
    monkeypatch.chdir(tmp_path)
    assert pickle.loads(pickled).score(["a cat"], ["a dog"]) == expected
    (folder / "generation_config.json").write_text('{"num_beams": 2}')
    with pytest.raises(FolderError, match="has changed since"):
        pickle.loads(pickled)


def test_a_released_pickle_of_the_stand_in_keeps_its_settings(monkeypatch):
    monkeypatch.chdir(HERE)
    model = pickle.loads((HERE / "auto_model.pickle").read_bytes())
    assert model.generate([[5, 6, 7, 1]]).tolist() == [[0, 21, 5, 16]]  # with its max_new_tokens of 3


def released_fingerprint(*facts):
    """Compute what the releases stored for a checkpoint. It holds a path and times, so it is no fixture."""
    source = hashlib.sha256(repr(list(facts)).encode()).hexdigest()[:32]
    return hashlib.sha256(f"default\n\n{source}".encode()).hexdigest()


def test_a_released_fingerprint_matches_a_checkpoint_with_a_chat_template(tmp_path):
    folder = shutil.copytree(tiny.checkpoint("t5"), tmp_path.resolve() / "checkpoint")
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(folder.iterdir())]
    stored = released_fingerprint(str(folder), None, *files)
    (folder / "chat_template.jinja").write_text("The releases left this file out.")
    assert is_same_model(stored, ModelChoice(str(folder)).fingerprint())
    (folder / "generation_config.json").write_text("{}")
    assert not is_same_model(stored, ModelChoice(str(folder)).fingerprint())


def test_a_released_fingerprint_matches_a_commit_on_the_hub():
    source = Source("org/model", "a" * 40, False, ("chat_template.jinja", "config.json", "model.safetensors"))
    current = model_fingerprint(Location(source), None, None)
    assert is_same_model(released_fingerprint("org/model", "a" * 40), current)
    assert not is_same_model(released_fingerprint("org/model", "b" * 40), current)

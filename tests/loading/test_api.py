import json
import os
import shutil
import struct
import subprocess
import sys

import pytest

import seq2onnx
from seq2onnx.errors import FolderError, OptionError, Seq2OnnxWarning
from seq2onnx.formats import manifest
from tests.support.checkpoints import make_checkpoint

TEXT = "the house is small"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def folder(checkpoint, exported, tmp_path):
    return shutil.copytree(exported(checkpoint, ["fp32", "int8"]), tmp_path / "export")


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """Lists the exports in a new cache."""
    monkeypatch.setenv("SEQ2ONNX_CACHE", str(tmp_path / "cache"))
    return lambda: sorted(tmp_path.glob("cache/exports/*/*"))


def score(model):
    return model.score([TEXT], [TEXT])[0].score


def test_a_checkpoint_is_exported_once_for_each_precision(checkpoint, folder, entries):
    assert score(seq2onnx.load(checkpoint)) == score(seq2onnx.load(folder))
    (entry,) = entries()
    made = entry.stat().st_ino
    assert score(seq2onnx.load(checkpoint, "INT8")) == score(seq2onnx.load(folder, "int8"))
    seq2onnx.load(checkpoint, "fp32", progress=lambda *_: pytest.fail("exported again"))
    assert len(entries()) == 2
    assert entry.stat().st_ino == made


def test_a_changed_checkpoint_replaces_its_entry(tmp_path, entries):
    before = score(seq2onnx.load(make_checkpoint(tmp_path / "model", seed=0)))
    assert score(seq2onnx.load(make_checkpoint(tmp_path / "model", seed=1))) != before
    assert len(entries()) == 1


def test_releases_keep_their_own_entries_while_they_use_them(checkpoint, entries, monkeypatch):
    def load_in_other_release(**more):
        with monkeypatch.context() as patch:
            patch.setattr(manifest, "FORMAT_VERSION", manifest.FORMAT_VERSION + 1)
            seq2onnx.load(checkpoint, **more)

    load_in_other_release()
    (theirs,) = entries()
    seq2onnx.load(checkpoint)
    load_in_other_release(progress=lambda *_: pytest.fail("exported again"))
    (ours,) = set(entries()) - {theirs}
    assert ours.parent != theirs.parent  # the first release deletes whatever lies beside its entry
    os.utime(theirs, (0, 0))
    shutil.rmtree(ours)
    seq2onnx.load(checkpoint)
    assert entries() == [ours]


def test_an_entry_is_kept_while_another_process_runs_it(tmp_path, entries):
    script = "import sys, seq2onnx; model = seq2onnx.load(sys.argv[1]); print(flush=True); input()"
    seq2onnx.load(make_checkpoint(tmp_path / "model", seed=0))
    command = [sys.executable, "-c", script, tmp_path / "model"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        seq2onnx.load(make_checkpoint(tmp_path / "model", seed=1))
        assert len(entries()) == 2
        server.kill()
    seq2onnx.load(make_checkpoint(tmp_path / "model", seed=2))
    assert len(entries()) == 1


def test_a_path_that_is_not_utf8_is_named_as_the_cause(checkpoint, folder, tmp_path, monkeypatch):
    latin = tmp_path / os.fsdecode(b"mod\xe8le")
    message = r"mod\\xe8le.* not UTF-8"
    with pytest.raises(FolderError, match=message):
        seq2onnx.export(checkpoint, latin / "out")
    with pytest.raises(FolderError, match=f"{message}.*Rename"):
        seq2onnx.load(folder.rename(latin))
    monkeypatch.setenv("SEQ2ONNX_CACHE", str(latin))
    with pytest.raises(FolderError, match=f"{message}.*SEQ2ONNX_CACHE"):
        seq2onnx.load(checkpoint)


def test_a_damaged_entry_is_made_again(checkpoint, entries):
    expected = score(seq2onnx.load(checkpoint))
    (entries()[0] / "onnx/encoder_model.onnx_data").write_bytes(b"")
    with pytest.warns(Seq2OnnxWarning, match="damaged"):
        assert score(seq2onnx.load(checkpoint)) == expected


def test_two_processes_fill_the_cache_at_once_and_a_third_starts_without_the_exporter(checkpoint, entries):
    script = (
        "import sys, seq2onnx; print(seq2onnx.load(sys.argv[1]).generate('a', max_new_tokens=5).token_ids);"
        "print(sorted({'onnx', 'onnx_ir', 'torch', 'transformers', 'huggingface_hub'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, checkpoint]
    racers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    answers = [racer.communicate()[0].splitlines() for racer in racers]
    assert [racer.returncode for racer in racers] == [0, 0]
    assert len(entries()) == 1
    ids, imported = subprocess.check_output(command, text=True).splitlines()
    assert answers[0][0] == answers[1][0] == ids
    assert imported == "[]"


def test_damage_is_listed_for_the_chosen_precision_only(folder):
    (folder / "onnx/encoder_model.onnx_data").write_bytes(b"cut")
    (folder / "onnx/decoder_model_merged.onnx").unlink()
    with pytest.raises(FolderError, match=r"merged\.onnx is missing.*onnx_data has 3 bytes"):
        seq2onnx.load(folder)
    assert score(seq2onnx.load(folder, "int8")) < 0


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("layout.json", b"1e-06", b"1e+06"),
        ("encoder_model.onnx", struct.pack("<f", 1e-6), struct.pack("<f", 1e6)),
    ],
    ids=["layout", "graph"],
)
def test_a_changed_number_in_a_small_file_is_refused(folder, name, right, wrong):
    path = folder / "onnx" / name
    path.write_bytes(path.read_bytes().replace(right, wrong))
    with pytest.raises(FolderError, match=f"{name} has changed"):
        seq2onnx.load(folder)


def test_git_may_change_the_line_endings_of_a_layout(folder):
    expected, path = score(seq2onnx.load(folder)), folder / "onnx/layout.json"
    assert b"\n" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert score(seq2onnx.load(folder)) == expected


def test_settings_and_the_card_may_be_edited(folder):
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_beams": 2}))
    (folder / "README.md").unlink()
    assert seq2onnx.load(folder).defaults.num_beams == 2


def test_a_newer_format_asks_for_an_upgrade(folder):
    (folder / "seq2onnx.json").write_text('{"format_version": 999}')
    with pytest.raises(FolderError, match="Upgrade"):
        seq2onnx.load(folder)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"precision": "int4"}, FolderError, "holds fp32, int8, not int4"),
        ({"precision": "half"}, OptionError, "fp16"),
        ({"threads": 0}, OptionError, "at least 1"),
        ({"tokenizer": "other"}, OptionError, "own tokenizer"),
    ],
)
def test_impossible_requests(folder, arguments, error, message):
    with pytest.raises(error, match=message):
        seq2onnx.load(folder, **arguments)

"""What trainers leave behind gives the export of plain safetensors, or a message that can be followed."""

import argparse
import collections
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import seq2onnx
from seq2onnx.convert.checkpoint import open_checkpoint
from seq2onnx.convert.families import build_spec
from seq2onnx.errors import CheckpointError, HubError, Seq2OnnxWarning
from seq2onnx.formats.manifest import Manifest
from seq2onnx.sources.hub import locate
from seq2onnx.verify.run import verify
from tests.support.checkpoints import load_reference
from tests.support.fake_hub import FakeHub
from tests.support.specs import describe, read_tensors, spec_of, write_tensors

pytestmark = pytest.mark.filterwarnings("error::seq2onnx.errors.Seq2OnnxWarning")
VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 22), "v_head.summary.bias": torch.ones(1)}


def selected(model, subfolder=None, variant=None):
    return describe(build_spec(open_checkpoint(locate(model).select(subfolder, variant))))


def take_weights(folder, prefix=""):
    """The whole state dict, as a module that holds the model under `prefix` gives it."""
    state = load_reference(folder).state_dict(prefix=prefix)
    (folder / "model.safetensors").unlink()
    return state


def save_lightning(path, state, protocol=2, **more):
    settings = {"args": argparse.Namespace(lr=0.1), "data": Path("train.csv"), "best": np.float64(0.5)}
    checkpoint = {
        "epoch": 3,
        "state_dict": state,
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.5), "seen": {1, 2}}},
        "optimizer_states": [{"state": {0: {"step": torch.tensor(9.0), "exp_avg": torch.ones(3)}}}],
        "lr_schedulers": [{"milestones": collections.Counter([2, 4])}],
        "hyper_parameters": settings | more,
    }
    torch.save(checkpoint, path, pickle_protocol=protocol)


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize(
    ("prefix", "protocol"), [("", 2), ("model.", 2), ("net.", 4), ("module.summarizer.model._orig_mod.", 2)]
)
def test_a_lightning_checkpoint_with_any_prefix(fresh, family, prefix, protocol):
    expected = selected(folder := fresh(family))
    save_lightning(folder / "epoch=3.ckpt", take_weights(folder, prefix), protocol)
    (folder / "._epoch=3.ckpt").write_bytes(b"\0\5\26\7")
    assert selected(folder) == expected


def test_several_ckpt_files_are_named_and_the_advice_chooses_one(fresh):
    expected = selected(folder := fresh())
    state = take_weights(folder, "model.")
    save_lightning(folder / "best.ckpt", {name: -tensor for name, tensor in state.items()})
    save_lightning(folder / "last run.ckpt", state)
    with pytest.raises(CheckpointError, match=r"several \.ckpt files: best\.ckpt, last run\.ckpt") as error:
        selected(folder)
    assert selected(folder, variant=shlex.split(str(error.value)[:-1])[-1]) == expected
    assert selected(folder, variant="best.ckpt") != expected


def test_a_ckpt_without_a_config(fresh):
    save_lightning((folder := fresh()) / "last.ckpt", take_weights(folder))
    (folder / "config.json").unlink()
    with pytest.raises(CheckpointError, match=r"has last\.ckpt but no config\.json.*training started from"):
        selected(folder)


def test_a_ckpt_passes_through_the_allow_list(fresh, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_lightning((folder := fresh()) / "last.ckpt", take_weights(folder), hook=MakesFolder())
    with pytest.raises(CheckpointError, match=r"names '\w+\.mkdir'"):
        selected(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"teacher.decoder.block.0.x": torch.ones(1)}, r"2 models, .* 'net\.' and 'teacher\.'"),
        ({"lm_head.weight": torch.ones(1)}, r"outside it: lm_head\.weight"),
        ({"net.projection.weight": torch.ones(1)}, r"projection\.weight: left over"),
    ],
)
def test_unknown_tensors_are_still_refused(fresh, more, message):
    save_lightning((folder := fresh()) / "last.ckpt", take_weights(folder, "net.") | more)
    with pytest.raises(CheckpointError, match=message):
        selected(folder)


def test_a_ckpt_of_another_trainer_has_its_entries_listed(fresh):
    torch.save({"step": 1, "weights": take_weights(folder := fresh())}, folder / "last.ckpt")
    with pytest.raises(CheckpointError, match=r"no tensors under state_dict.*step, weights"):
        selected(folder)


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("prefix", ["", "pretrained_model."])
def test_a_value_head_is_skipped_with_a_notice(fresh, family, prefix):
    expected = selected(folder := fresh(family))
    write_tensors(folder, {prefix + name: x for name, x in read_tensors(folder).items()} | VALUE_HEAD)
    with pytest.warns(Seq2OnnxWarning, match=r"value head.*v_head\.summary\.bias"):
        assert selected(folder) == expected


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("shard", ["20KB", "1GB"])
def test_variants(fresh, tmp_path, safe, shard):
    model = load_reference(folder := fresh())
    model.save_pretrained(tmp_path, variant="no.ema", safe_serialization=safe, max_shard_size=shard)
    with pytest.raises(CheckpointError, match=r"only as variants: no\.ema\. .*--variant no\.ema\.$"):
        selected(tmp_path)
    write_tensors(tmp_path, {name: -tensor for name, tensor in read_tensors(folder).items()})
    assert selected(tmp_path, variant="no.ema") == describe(spec_of(folder)) != selected(tmp_path)
    with pytest.raises(CheckpointError, match=r"variant 'fp16'\. It has these: no\.ema\.$"):
        selected(tmp_path, variant="fp16")


@pytest.mark.parametrize("name", ["missing", "../t5", "/"])
def test_a_subfolder_that_is_not_there(fresh, name):
    with pytest.raises(HubError, match=r"no subfolder .* It has these: t5\."):
        selected(fresh().parent, name)


def test_a_subfolder_on_the_hub(fresh, tmp_path, monkeypatch):
    folder, hub = fresh(), FakeHub()
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    try:
        hub.publish("org/runs", {f"a/b/{path.name}": path.read_bytes() for path in folder.iterdir()})
        with pytest.raises(CheckpointError, match=r"org/runs/a holds no model.*--subfolder") as error:
            selected("org/runs", "a")
        assert selected("org/runs", re.search(r"--subfolder (\S+)\.", str(error.value))[1]) == selected(
            folder
        )
    finally:
        hub.shutdown()
        hub.server_close()


def test_the_exported_files_are_those_of_plain_safetensors(fresh, tmp_path):
    plain = fresh()
    inner = shutil.copytree(plain, tmp_path / "runs" / "t5")
    (inner / "model.safetensors").rename(inner / "model.best.safetensors")
    lightning = fresh()
    save_lightning(lightning / "last.ckpt", take_weights(lightning, "net."))
    choice = {"subfolder": "t5", "variant": "best"}
    first, *others = (
        Manifest.read(seq2onnx.export(model, tmp_path / "out", check=False, **options)).files
        for model, options in [(plain, {}), (lightning, {}), (inner.parent, choice)]
    )
    assert others == [first, first]
    report = verify(tmp_path / "out", inner.parent, new_tokens=2, threads=1, **choice)
    assert report.passed and "through Transformers" in report.as_text()

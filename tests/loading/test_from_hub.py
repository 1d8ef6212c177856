import shutil

import pytest

import seq2onnx
from tests.support.checkpoints import make_checkpoint
from tests.support.fake_hub import FakeHub


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = FakeHub()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN", "hf_stranger")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "downloads"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "downloads"))
    monkeypatch.setenv("SEQ2ONNX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def score(*arguments, **options):
    return seq2onnx.load(*arguments, **options).score(["the house"], ["is small"])[0].score


def test_only_the_chosen_precision_of_an_export_is_downloaded(hub, checkpoint, exported):
    folder = exported(checkpoint, ["fp32", "int8"])
    hub.publish("org/export", contents(folder))
    assert score("org/export", "int8") == score(folder, "int8")
    weights = [name for name in hub.downloads if name.endswith("_data")]
    assert weights
    assert all("_quantized" in name for name in weights)
    assert score("org/export") == score(folder)
    hub.outage = "hang up"
    assert score("org/export", "int8") == score(folder, "int8")


def test_a_cached_checkpoint_works_offline_even_without_its_download(hub, checkpoint, tmp_path):
    hub.publish("org/model", contents(checkpoint))
    expected = score("org/model")
    hub.outage = "hang up"
    shutil.rmtree(tmp_path / "downloads")
    assert score("org/model") == expected


def test_a_new_commit_is_noticed_and_a_pinned_revision_is_kept(hub, checkpoint, tmp_path):
    first = hub.publish("org/model", contents(checkpoint))
    before = score("org/model")
    hub.publish("org/model", contents(make_checkpoint(tmp_path / "retrained", seed=1)))
    assert score("org/model") != before
    assert len(list(tmp_path.glob("cache/exports/*/*"))) == 1
    assert score("org/model", revision=first) == before

import os
import shutil

import pytest
from transformers import AutoTokenizer, T5ForConditionalGeneration

import seq2onnx
from seq2onnx.errors import HubError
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
    monkeypatch.setattr("time.sleep", lambda _: None)  # between retries
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("models") / "retrained", seed=1)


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


def test_a_new_commit_is_noticed_and_a_pinned_revision_is_kept(hub, checkpoint, retrained, tmp_path):
    first = hub.publish("org/model", contents(checkpoint))
    before = score("org/model")
    hub.publish("org/model", contents(retrained))
    assert score("org/model") != before
    assert len(list(tmp_path.glob("cache/exports/*/*"))) == 1
    assert score("org/model", revision=first) == before


def test_a_file_that_cannot_be_downloaded_is_named(hub, checkpoint):
    hub.publish("org/model", contents(checkpoint))
    hub.outage, hub.failing = 503, ".safetensors"
    with pytest.raises(HubError, match=r"model\.safetensors of org/model .*HTTP 503"):
        score("org/model")


def test_transformers_finds_the_last_download_offline(hub, checkpoint, retrained, tmp_path):
    def found():
        offline = {"cache_dir": tmp_path / "downloads", "local_files_only": True}
        assert AutoTokenizer.from_pretrained("org/model", **offline)("the house").input_ids
        # The Auto class would ask the Hub for an adapter, despite local_files_only.
        return T5ForConditionalGeneration.from_pretrained("org/model", **offline).config._commit_hash

    first = hub.publish("org/model", contents(checkpoint))
    score("org/model")
    assert found() == first
    second = hub.publish("org/model", contents(retrained))
    seq2onnx.export("org/model", tmp_path / "out", check=False)
    assert found() == second


def test_links_to_a_replaced_or_long_unused_download_are_pruned(
    hub, checkpoint, retrained, exported, tmp_path
):
    for name in ("org/a", "org/b"):
        hub.publish(name, contents(exported(checkpoint)))
        score(name)
    hub.publish("org/a", contents(exported(retrained)))
    score("org/a")
    linked = list(tmp_path.glob("cache/linked/*"))
    assert len(linked) == 2
    for folder in linked:
        os.utime(folder, (0, 0))
    score("org/a")
    assert len(list(tmp_path.glob("cache/linked/*"))) == 1

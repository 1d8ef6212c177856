import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from seq2onnx.convert.checkpoint.weight_files import read_weights
from seq2onnx.errors import CheckpointError, HubError, Seq2OnnxWarning
from seq2onnx.sources.cache import cache_folder
from seq2onnx.sources.hub import cached_locate, locate, read_json
from tests.support.fake_hub import TOKEN, FakeHub

FILES = {"config.json": b'{"a": 1}', "onnx/graph.onnx": b"graph", "onnx/graph.onnx_data": b"weights"}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = FakeHub()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN", "hf_stranger")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setenv("SEQ2ONNX_CACHE", str(tmp_path / "our-cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr("time.sleep", seconds.append)
    return seconds


@pytest.fixture
def folder(tmp_path):
    for name, content in FILES.items():
        (tmp_path / "my-model" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "my-model" / name).write_bytes(content)
    return tmp_path / "my-model"


def test_only_the_preferred_weights_are_downloaded(hub):
    empty = (2).to_bytes(8, "little") + b"{}"
    hub.publish("org/m", {"model.safetensors": empty, "pytorch_model.bin": b"x", "tf_model.h5": b"y"})
    read_weights(locate("org/m"))
    read_weights(locate("org/m"))
    assert hub.downloads == ["model.safetensors"]


def test_a_source_stays_on_its_commit_while_the_branch_moves(hub):
    commit = hub.publish("org/m", FILES)
    first = locate("org/m")
    hub.publish("org/m", {"config.json": b'{"a": 2}'})
    second = locate("org/m")
    assert (first.revision, first.is_local, first.files()) == (commit, False, sorted(FILES))
    assert [read_json(source, "config.json") for source in (first, second)] == [{"a": 1}, {"a": 2}]
    assert first.fingerprint() != second.fingerprint()
    assert locate("org/m", commit).fingerprint() == first.fingerprint()


def test_revisions(hub):
    hub.publish("org/m", FILES)
    commit = hub.publish("org/m", {"config.json": b"{}"}, branch="refs/pr/1")
    assert locate("org/m", "refs/pr/1").revision == cached_locate("org/m", "refs/pr/1").revision == commit
    with pytest.raises(HubError, match="no revision 'v9'"):
        locate("org/m", "v9")


@pytest.mark.parametrize(
    ("access", "message"), [("private", "private model.*HF_TOKEN"), ("gated", "is gated")]
)
def test_restricted_models_need_the_token(hub, monkeypatch, access, message):
    hub.publish("org/m", FILES, access=access)
    with pytest.raises(HubError, match=message):
        locate("org/m").fetch("config.json")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert read_json(locate("org/m"), "config.json") == {"a": 1}


@pytest.mark.parametrize("outage", [503, "hang up"])
def test_only_a_cached_model_survives_an_outage(hub, outage):
    hub.publish("org/m", FILES)
    assert cached_locate("org/m") is None
    online = locate("org/m")
    online.fetch("config.json")
    hub.outage = outage
    with pytest.warns(Seq2OnnxWarning, match="cached copy is used"):
        assert locate("org/m") == cached_locate("org/m") == online
    assert read_json(locate("org/m"), "config.json") == {"a": 1}
    with pytest.raises(HubError, match="cannot be reached"):
        locate("org/other")


@pytest.mark.parametrize("failing", ["/api/", "/resolve/"])
@pytest.mark.filterwarnings("ignore:The Hub is busy")
def test_a_busy_hub_is_asked_again_when_it_says(hub, waits, failing):
    hub.publish("org/m", FILES)
    hub.failing, hub.refusals = failing, [(429,), (429, {"Retry-After": "7"})]
    assert read_json(locate("org/m"), "config.json") == {"a": 1}
    assert waits == [1, 7]


def test_a_first_lookup_outlasts_a_server_error(hub):
    commit = hub.publish("org/m", FILES)
    hub.refusals = [(502,)]
    assert locate("org/m").revision == commit


@pytest.mark.parametrize("refusals", [[(429,)] * 5, [(429, {"Retry-After": "3600"})]])
@pytest.mark.filterwarnings("ignore:The Hub is busy")
def test_a_lasting_rate_limit_is_named(hub, waits, refusals):
    hub.publish("org/m", FILES)
    hub.refusals = list(refusals)
    with pytest.raises(HubError, match=r"too many requests.*HF_TOKEN"):
        locate("org/m")
    assert sum(waits) <= 15


def test_offline_mode_names_the_file_that_is_not_cached(hub, monkeypatch):
    hub.publish("org/m", FILES)
    locate("org/m")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # read when the library is imported
    script = "from seq2onnx.sources.hub import locate; locate('org/m').fetch('config.json')"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "HubError: config.json of org/m is not cached, and HF_HUB_OFFLINE is set" in result.stderr


def test_another_tools_download_works_offline(hub):
    commit = hub.publish("org/m", FILES)
    hf_hub_download("org/m", "config.json", endpoint=hub.url, cache_dir=os.environ["HF_HUB_CACHE"])
    hub.outage = 503
    source = locate("org/m")
    assert (source.revision, read_json(source, "config.json")) == (commit, {"a": 1})


def test_an_unusable_download_cache_is_named(hub):
    hub.publish("org/m", FILES)
    Path(os.environ["HF_HUB_CACHE"]).write_text("a file where the folder should be")
    with pytest.raises(HubError, match=r"Cannot save.*HF_HUB_CACHE"):
        locate("org/m").fetch("config.json")


@pytest.mark.parametrize("can_link", [True, False])
def test_fetch_folder_gives_plain_files(hub, monkeypatch, can_link):
    def refuse_link(*_):
        raise OSError("another device")

    hub.publish("org/m", FILES)
    source = locate("org/m")
    assert all(source.fetch(name).is_symlink() for name in FILES)
    if not can_link:
        monkeypatch.setattr(os, "link", refuse_link)
    folder = source.fetch_folder(FILES)
    assert folder == source.fetch_folder(FILES)
    for name, content in FILES.items():
        assert (folder / name).read_bytes() == content
        assert not (folder / name).is_symlink()


def test_a_local_folder_is_used_in_place(folder):
    source = locate("my-model")
    assert (source.is_local, source.revision, source.files()) == (True, None, sorted(FILES))
    assert source.fetch_folder(FILES) == folder
    with pytest.raises(HubError, match="local folder, so it has no revision"):
        locate(folder, "main")


def test_a_local_fingerprint_follows_model_files_only(folder):
    before = locate(folder).fingerprint()
    (folder / "output.txt").write_text("translations")
    assert locate(folder).fingerprint() == before
    (folder / "config.json").write_text('{"a": 22}')
    assert locate(folder).fingerprint() != before


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/unknown", "neither a local folder nor a Hub model"),
        ("my-modle", "Did you mean my-model"),
        ("./my-modle", "no folder ./my-modle. Did you mean my-model"),
        (Path("org/m"), "no folder"),
        ("runs/a/b", "no folder"),
        ("~nobody-here/m", "no folder"),
        ("x" * 500, "neither a local folder"),
        ("my-model/config.json", "is a file. Pass the folder"),
        ("https://huggingface.co/org/m/tree/main", "id: org/m$"),
        ("", "empty"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_wrong_names(folder, name, message):
    with pytest.raises(HubError, match=message):
        locate(name)


def test_file_names_stay_inside_the_folder(folder):
    shutil.copy(folder / "config.json", folder.parent)
    for name in ["../config.json", str(folder.parent / "config.json")]:
        with pytest.raises(HubError, match="outside"):
            locate(folder).fetch(name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_in_any_usual_encoding(folder, encoding):
    (folder / "config.json").write_text('{"é": 1}', encoding)
    assert read_json(locate(folder), "config.json") == {"é": 1}


@pytest.mark.parametrize("content", [b"", b'{"a": ', b"[]", b"\xff\x00\xfe", b"[" * 100_000], ids=len)
def test_broken_json(folder, content):
    (folder / "config.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=r"config\.json in"):
        read_json(locate(folder), "config.json")


def test_cache_folder(tmp_path, monkeypatch):
    assert cache_folder() == tmp_path / "our-cache"
    monkeypatch.delenv("SEQ2ONNX_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "seq2onnx"


def test_local_and_cached_models_do_not_import_the_hub_library(hub, folder):
    hub.publish("org/m", FILES)
    locate("org/m").fetch("config.json")
    script = (
        "import sys; from seq2onnx.sources.hub import cached_locate, locate;"
        "locate('my-model').fetch('config.json'); assert cached_locate('org/m');"
        "assert 'huggingface_hub' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("failing", ["/api/", "/resolve/"])
@pytest.mark.parametrize("status", [400, 401, 403, 451, 507])
def test_a_refusal_keeps_the_hubs_own_message(hub, failing, status):
    hub.publish("org/m", FILES)
    hub.failing, hub.refusals = failing, [(status, {"X-Error-Message": "Ask your administrator."})] * 9
    with pytest.raises(HubError, match=f"HTTP {status}: Ask your administrator"):
        locate("org/m").fetch("config.json")


def test_a_rate_limit_with_requests_to_spare_names_no_wait(hub, waits):
    hub.publish("org/m", FILES)
    hub.refusals = [(429, {"RateLimit": '"api";r=40;t=240'})]
    locate("org/m")
    assert waits == [1]

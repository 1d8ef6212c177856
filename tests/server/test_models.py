"""Several models in one server."""

import asyncio
import json
import shutil
import weakref
from contextlib import closing

import httpx
import openai
import pytest

import seq2onnx
from seq2onnx.cli.serve import _by_name
from seq2onnx.errors import FolderError, OptionError
from seq2onnx.server.app import create_app
from seq2onnx.server.config import Config
from tests.support.processes import wait_until
from tests.support.workloads import tiny_export

TEXT = "the small house is red"
ENDLESS = {"prompt": "a", "min_new_tokens": 10**6, "max_tokens": 10**6}


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    """The tiny model with a default of two tokens, so that its output shows which model answered."""
    folder = tmp_path_factory.mktemp("models") / "terse"
    seq2onnx.export(tiny_export().with_name("workloads-checkpoint"), folder, max_new_tokens=2, check=False)
    return folder


@pytest.fixture(scope="module")
def server(serving, terse):
    with serving(terse, f"org/third={terse}", "--max-queue", 2, "--max-output-tokens", 10**6) as running:
        yield running


def test_a_request_picks_its_model(server, terse, model):
    assert [each.id for each in server.client.models.list()] == ["workloads", "terse", "org/third"]
    assert server.client.models.retrieve("org/third").id == "org/third"
    short, long = (
        seq2onnx.load(terse).generate(TEXT, max_new_tokens=2),
        model.generate(TEXT, max_new_tokens=256),
    )
    assert short.text != long.text
    for name, expected in [("workloads", long), ("terse", short), ("org/third", short)]:
        reply = server.client.completions.create(model=name, prompt=TEXT)
        assert (reply.model, reply.choices[0].text) == (name, expected.text)
    assert server.metric("output_tokens_total", model="terse") == 2
    assert server.metric("requests_total", model="org/third", status="200") == 1
    assert 'model=""' not in server.call(None, "/metrics")[1]


def test_an_unknown_or_missing_model_is_told_the_names_and_no_path(server, terse):
    with pytest.raises(openai.NotFoundError, match="This server has 'workloads', 'terse', 'org/third'"):
        server.complete(TEXT)
    status, body = server.call({"sources": "a", "targets": "a"}, "/v1/score")
    assert status == 400 and "model is missing" in body
    for path in ("/v1/models", "/metrics", "/openapi.json"):
        assert str(terse.parent) not in server.call(None, path)[1]


def test_one_models_full_queue_leaves_the_others_working(server):
    busy = ENDLESS | {"model": "workloads"}
    with closing(server.send(busy)), closing(server.send(busy)):
        wait_until(lambda: server.metric("inputs_running", model="workloads") == 2)
        assert server.call({"model": "workloads", "prompt": "a"})[0] == 429
        assert server.call({"model": "terse", "prompt": "a"})[0] == 200
    wait_until(lambda: server.metric("requests_in_progress", model="workloads") == 0)


def test_a_lone_model_shows_no_path_and_answers_to_it_as_before(serving):
    with serving() as server:
        reply = json.loads(server.call({"model": str(tiny_export()), "prompt": "a", "max_tokens": 1})[1])
        assert reply["model"] == server.client.models.list().data[0].id == "workloads"


def test_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=3").mkdir()
    (tmp_path / "en_de-1_0.argosmodel").touch()
    given = ["lr=3", "en_de-1_0.argosmodel", "org/model", "mine=lr=3", "."]
    names = ["lr=3", "en_de-1_0", "org/model", "mine", tmp_path.name]
    assert _by_name(given, None) == dict(zip(names, [*given[:3], "lr=3", "."], strict=True))
    assert _by_name(["lr=3/"], "mine") == {"mine": "lr=3/"}
    with pytest.raises(OptionError, match="Two models are called 'lr=3'"):
        _by_name(["lr=3", str(tmp_path / "lr=3")], None)
    with pytest.raises(OptionError, match="NAME=MODEL"):
        _by_name(["a/b", "a/c"], "mine")


class OnDemand:
    """A server in this process, which records each load and the models that are still in memory."""

    def __init__(self, max_loaded, **folders):
        self.loads, self.engines, self.most_at_once = "", weakref.WeakValueDictionary(), 0
        loaders = {name: lambda pair=(name, folder): self._load(*pair) for name, folder in folders.items()}
        app = create_app(loaders, Config(max_loaded=max_loaded, max_output_tokens=10**6))
        self.client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")

    def _load(self, name, folder):
        runner = seq2onnx.load(folder, threads=1).runner
        self.loads += name
        self.engines[name] = runner.engine
        self.most_at_once = max(self.most_at_once, len(self.engines))
        return runner

    async def ask(self, name, **fields):
        fields = {"model": name, "prompt": "a", "max_tokens": 2} | fields
        return await asyncio.wait_for(self.client.post("/v1/completions", json=fields), 120)


def test_the_least_recently_used_model_is_unloaded_and_its_memory_freed():
    server = OnDemand(2, a=tiny_export(), b=tiny_export(), c=tiny_export())
    assert (server.loads, set(server.engines)) == ("cab", {"a", "b"})

    async def use():
        for name, in_memory in zip("bacab", ["ab", "ab", "ac", "ac", "ab"], strict=True):
            assert (await server.ask(name)).status_code == 200
            assert set(server.engines) == set(in_memory)
        return (await server.client.get("/metrics")).text

    assert 'seq2onnx_model_loaded{model="c"} 0.0' in asyncio.run(use())
    assert (server.loads, server.most_at_once) == ("cabcb", 2)


def test_a_model_in_steady_use_finishes_its_requests_and_then_gives_way():
    server = OnDemand(1, a=tiny_export(), b=tiny_export())

    async def use():
        async def keep_busy():
            while not others.done():
                reply = await server.ask("a", min_new_tokens=50, max_tokens=50)
                assert reply.json()["usage"]["completion_tokens"] == 50

        busy = [asyncio.create_task(keep_busy()) for _ in range(4)]
        others = asyncio.gather(*(server.ask("b") for _ in range(8)))
        await asyncio.gather(*busy)
        return [reply.status_code for reply in await others]

    assert asyncio.run(use()) == [200] * 8
    assert (server.loads[:3], server.loads.count("b"), server.most_at_once) == ("bab", 2, 1)


def test_a_model_that_fails_to_load_is_tried_again_and_its_path_stays_private(tmp_path):
    folder = shutil.copytree(tiny_export(), tmp_path / "b")
    server = OnDemand(1, a=tiny_export(), b=folder)

    async def use():
        folder.rename(tmp_path / "away")
        failed = await server.ask("b")
        assert failed.status_code == 500 and str(tmp_path) not in failed.text
        assert (await server.ask("a")).status_code == 200
        (tmp_path / "away").rename(folder)
        assert (await server.ask("b")).status_code == 200

    asyncio.run(use())


def test_a_model_that_cannot_load_stops_the_start_even_if_it_would_load_on_demand(tmp_path):
    folder = shutil.copytree(tiny_export(), tmp_path / "b")
    (folder / "seq2onnx.json").write_text("{")
    with pytest.raises(FolderError):
        OnDemand(1, a=tiny_export(), b=folder)

"""Cases that need a broken model, a stalled client or another checkpoint's defaults."""

import asyncio
import json

import pytest

import seq2onnx
from seq2onnx.errors import OptionError
from seq2onnx.runtime.runner import Runner
from seq2onnx.server.app import create_app
from seq2onnx.server.config import Config
from seq2onnx.server.fields import parse_completion
from seq2onnx.server.planning import Planner
from tests.support.workloads import tiny_export


@pytest.fixture
def runner():
    return seq2onnx.load(tiny_export(), threads=1).runner


def post(app, fields, *, ends_body=True):
    """The status and the body that were sent."""
    incoming = [{"type": "http.request", "body": json.dumps(fields).encode(), "more_body": not ends_body}]
    sent = []

    async def receive():
        return incoming.pop() if incoming else await asyncio.Future()

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": [], "query_string": b""}
    asyncio.run(asyncio.wait_for(app(scope, receive, send), 60))
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:]).decode()


def test_a_stalled_client_loses_its_place(runner):
    app = create_app({"tiny": lambda: runner}, Config(max_queue=1, client_timeout=0.05))
    assert post(app, {"prompt": "a"}, ends_body=False)[0] == 408
    assert post(app, {"prompt": []})[0] == 400  # not 429


def test_a_failure_has_openais_shape_whole_or_in_a_stream(runner, monkeypatch):
    monkeypatch.setattr(runner.engine, "open", lambda *_: 1 / 0)
    app = create_app({"tiny": lambda: runner}, Config())
    status, body = post(app, {"prompt": "a"})
    assert (status, json.loads(body)["error"]["type"]) == (500, "server_error")
    assert post(app, {"prompt": "a", "stream": True}) == (200, f"data: {body}\n\n")


@pytest.mark.parametrize(
    "flags, fields, beams, samples",
    [
        ({}, {}, 4, False),
        ({}, {"temperature": 0}, 1, False),
        ({}, {"temperature": 0.7}, 1, True),
        ({}, {"temperature": 0, "num_beams": 3}, 3, False),
        ({"num_beams": 2, "do_sample": True}, {"temperature": 0}, 2, False),
        ({}, {"top_p": 0.9}, 1, True),
        ({}, {"top_p": 1}, 4, False),
        ({}, {"n": 4}, 4, False),
        ({}, {"n": 5}, 1, True),
        ({"num_beams": 2}, {"n": 3}, 1, True),
        ({"num_beams": 2}, {"n": 2, "temperature": 1}, 2, True),
        ({}, {"temperature": 0, "protect": True}, 4, False),
        ({"num_beams": 1}, {"n": 2, "protect": True}, 4, False),
        ({"num_beams": 1}, {"n": 2, "temperature": 0, "protect": True}, 4, False),
        ({"num_beams": 2}, {"n": 2, "temperature": 0}, 2, False),
        ({}, {"n": 2, "temperature": 0}, 1, True),
    ],
)
def test_a_request_overrides_the_flags_which_override_the_checkpoint(runner, flags, fields, beams, samples):
    defaults = runner.defaults.merge({"num_beams": 4, "max_length": 500})
    config = Config(options=flags, max_output_tokens=100)
    planner = Planner(Runner(runner.engine, runner.tokenizer, defaults), config)
    (group,) = planner.groups(parse_completion({"prompt": "a"} | fields, config))
    options = group.requests[0].settings.options
    assert (options.num_beams, options.do_sample, options.max_new_tokens) == (beams, samples, 100)


def test_flags_that_contradict_the_limits_stop_the_start(runner):
    with pytest.raises(OptionError, match="--max-width"):
        create_app({"tiny": lambda: runner}, Config(options={"num_beams": 20}))

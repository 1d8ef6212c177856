"""The Hub's refusals and its cache, under the huggingface_hub of Transformers 4 and under the newest."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import transformers5
from tests.support.fake_hub import FakeHub

FILES = {"config.json": b"{}", "model.safetensors": b"weights", "tf_model.h5": b"other weights"}
# The library reads its environment once, when it is imported, so each case has a process.
FETCH = """
import json, time
from seq2onnx.errors import HubError
from seq2onnx.sources.hub import locate

waits = []
time.sleep = waits.append
try:
    outcome = locate("org/m").fetch("model.safetensors").read_text()
except HubError as error:
    outcome = str(error)
print(json.dumps([outcome, waits]))
"""
SPENT_WINDOW = (429, {"RateLimit": '"resolvers";r=0;t=240', "RateLimit-Policy": '"fixed window";q=500;w=300'})


@pytest.fixture
def hub():
    server = FakeHub()
    server.publish("org/m", FILES)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(params=[sys.executable, transformers5.PYTHON], ids=["older", "newest"])
def run(request, hub, tmp_path):
    environment = os.environ | {
        "HF_ENDPOINT": hub.url,
        "HF_TOKEN": "hf_stranger",
        "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "SEQ2ONNX_CACHE": str(tmp_path / "our-cache"),
        "no_proxy": "127.0.0.1",
    }

    def run_script(script, **variables):
        command = [request.param, "-c", script]
        output = subprocess.check_output(command, env=environment | variables, cwd=tmp_path)
        return json.loads(output) if output else None

    return run_script


@pytest.mark.parametrize("variables", [{"HF_HUB_OFFLINE": "1"}, {}], ids=["offline", "outage"])
def test_a_download_that_left_out_other_formats_is_used_without_the_hub(hub, run, variables):
    run("from huggingface_hub import snapshot_download; snapshot_download('org/m', ignore_patterns='*.h5')")
    hub.outage = "hang up"
    assert run(FETCH, **variables) == ["weights", []]


@pytest.mark.parametrize("failing", ["/api/", "/resolve/"])
def test_a_spent_quota_is_told_in_the_hubs_words(hub, run, failing):
    headers = {"X-Error-Code": "EgressLimitReached", "X-Error-Message": "You have used 2 TB of 1 TB."}
    hub.failing, hub.refusals = failing, [(402, headers)] * 50
    message, waits = run(FETCH)
    assert "HTTP 402: You have used 2 TB of 1 TB." in message and "connection" not in message and not waits


@pytest.mark.parametrize("failing", ["/api/", "/resolve/"])
def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_says(hub, run, failing):
    hub.failing, hub.refusals = failing, [SPENT_WINDOW] * 2
    outcome, waits = run(FETCH)
    assert outcome == "weights" and set(waits) == {241}


def test_our_retries_never_multiply_the_librarys(hub, run):
    hub.failing, hub.refusals = "/resolve/", [SPENT_WINDOW] * 100
    message, waits = run(FETCH)
    assert "Wait 241 seconds" in message and 4 <= len(waits) <= 5

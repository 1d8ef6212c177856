import json
import signal
import socket
from contextlib import closing

import psutil
import pytest

from tests.support.processes import started, wait_until
from tests.support.workloads import tiny_export

ENDLESS = {"prompt": "a", "min_new_tokens": 10**6, "max_tokens": 10**6}


@pytest.fixture(scope="module")
def server(serving):
    with serving("--max-queue", 2, "--max-output-tokens", 10**6) as running:
        yield running


def test_it_listens_on_loopback_only(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


def test_a_full_queue_answers_429_and_a_disconnect_cancels_the_work(server):
    with (
        closing(server.send(ENDLESS | {"prompt": ["a"] * 100})),
        closing(server.send(ENDLESS | {"stream": True})),
    ):
        wait_until(lambda: server.metric("inputs_running") + server.metric("inputs_waiting") == 101)
        status, body = server.call({"prompt": "a"})
        assert (status, json.loads(body)["error"]["type"]) == (429, "rate_limit_error")
        assert server.call(None, "/health")[0] == 200
    wait_until(lambda: server.metric("inputs_running") + server.metric("inputs_waiting") == 0)
    assert server.metric("requests_total", status="499") == 2
    assert server.call({"prompt": "a", "model": "any name"})[0] == 200


def test_a_taken_port_is_explained(server):
    with started("serve", tiny_export(), "--port", server.port) as second:
        assert second.wait() == 1
        assert "Change --host or --port" in second.stderr.read()


def test_sigterm_finishes_what_is_running(serving):
    with serving("--max-output-tokens", 3000) as server:
        request = {"prompt": ["a"] * 4, "min_new_tokens": 3000, "max_tokens": 3000}
        with closing(server.send(request)) as connection:
            wait_until(lambda: server.metric("inputs_running"), pause=0)
            server.process.send_signal(signal.SIGTERM)
            assert json.loads(connection.getresponse().read())["usage"]["completion_tokens"] == 12_000
        assert (server.process.wait(), server.process.stderr.read()) == (0, "")
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", server.port))

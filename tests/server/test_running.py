import json
import os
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
    with serving("--max-output-tokens", 3000, "--client-timeout", 600) as server:
        request = {"prompt": ["a"] * 4, "min_new_tokens": 3000, "max_tokens": 3000}
        with closing(server.send(request)) as connection:
            wait_until(lambda: server.metric("inputs_running"), pause=0)
            server.process.send_signal(signal.SIGTERM)
            assert json.loads(connection.getresponse().read())["usage"]["completion_tokens"] == 12_000
        assert (server.process.wait(), server.process.stderr.read()) == (0, "")
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", server.port))


def test_sigterm_ends_in_time_whatever_the_clients_do(serving):
    with serving("--max-output-tokens", 10**6, "--client-timeout", 3) as server:
        with (
            closing(server.send(ENDLESS)) as waiting,
            closing(server.send(ENDLESS | {"stream": True})) as streaming,
            unread_stream(server),
        ):
            wait_until(lambda: server.metric("requests_in_progress") == 3)
            server.process.send_signal(signal.SIGTERM)
            assert b'"code": "stopping"' in streaming.getresponse().read()
            assert waiting.getresponse().status == 503
            assert server.process.wait(60) == 0
        assert "Traceback" not in server.process.stderr.read()


@pytest.fixture(scope="module")
def impatient(serving):
    with serving("--max-output-tokens", 10**6, "--client-timeout", 1) as running:
        yield running


def unread_stream(server):
    connection, body = socket.socket(), json.dumps(ENDLESS | {"prompt": ["a"] * 48, "stream": True})
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    connection.connect(("127.0.0.1", server.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


def test_a_client_that_stops_reading_loses_its_place(impatient):
    with unread_stream(impatient):
        wait_until(lambda: impatient.metric("requests_total", status="499") == 1, pause=0.2)
        wait_until(lambda: impatient.metric("inputs_running") == 0)


def test_a_connection_that_never_finishes_its_headers_is_closed(impatient):
    silent, trickling = (socket.create_connection(("127.0.0.1", impatient.port), 60) for _ in range(2))
    with silent, trickling, closing(impatient.send(None, "/health")) as reused:
        reused.getresponse().read()
        reused.sock.sendall(b"GET /hea")
        trickling.sendall(b"GET /health HTTP/1.1\r\nA: ")
        with pytest.raises(ConnectionError):
            wait_until(lambda: trickling.sendall(b"a"), seconds=60, pause=0.05)
        assert silent.recv(1) == reused.sock.recv(1) == b""


def test_a_slow_answer_is_not_the_clients_fault(impatient):
    reply = impatient.call(ENDLESS | {"max_time": 1.5})
    assert json.loads(reply[1])["choices"][0]["finish_reason"] == "length"


def test_an_empty_key_in_the_environment_is_refused():
    with started("serve", tiny_export(), "--port", 0, env=os.environ | {"SEQ2ONNX_API_KEY": ""}) as process:
        assert "SEQ2ONNX_API_KEY is set but empty" in process.stderr.readline()
        assert process.wait() != 0

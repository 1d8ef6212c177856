"""No request holds up `/health` or a shutdown."""

import asyncio
import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import closing

import h11._readers
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seq2onnx.server.app import create_app
from seq2onnx.server.config import Config
from tests.server.conftest import Server
from tests.support.workloads import tiny_export

PATIENCE = 15  # seconds; it only turns a hang into a failure
ROUTES = {
    "/v1/completions": lambda text: {"prompt": text},
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/score": lambda text: {"sources": text, "targets": "a"},
}
WITH_ENDLESS_TOKENIZER = """
import signal, sys
from seq2onnx.cli import main
from seq2onnx.tokenizer import Tokenizer

def encode(*_):
    print("tokenizing", flush=True)
    while True:
        pass

Tokenizer.encode = encode
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""


def exchange(server, data):
    """Send raw bytes, and give the status of the reply."""
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
        connection.sendall(data)
        return int(connection.recv(12)[9:])


def health(server):
    return exchange(server, b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")


@pytest.mark.parametrize(
    "path, stop, status",
    [
        ("/v1/completions", signal.SIGTERM, 0),
        ("/v1/chat/completions", signal.SIGINT, 130),
        ("/v1/score", signal.SIGTERM, 0),
    ],
)
def test_a_small_request_that_never_gets_through_tokenizing(path, stop, status):
    flags = ["serve", tiny_export(), "--port", "0", "--client-timeout", "3"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WITH_ENDLESS_TOKENIZER, *flags], **pipes) as process:
        try:
            server = Server(process)
            with server.client, closing(server.send(ROUTES[path]("a"), path)) as stuck:
                assert process.stdout.readline() == "tokenizing\n"
                assert health(server) == 200
                process.send_signal(stop)
                assert stuck.getresponse().status == 503
                assert process.wait(PATIENCE) == status
        finally:
            process.kill()


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("marks", ["\u0301\u0316", "\u0301\uff9e"], ids=ascii)
def test_a_long_run_of_combining_marks_is_refused_before_it_is_normalized(server, path, marks):
    status, body = server.call(ROUTES[path]("a" + marks * 128), path)
    assert status == 400 and "over 255 combining marks" in body
    assert server.call(ROUTES[path](("a" + marks * 127) * 2), path)[0] == 200


@pytest.mark.parametrize("path", ROUTES)
def test_a_body_of_countless_fields_is_refused(server, path):
    status, body = server.call(ROUTES[path]("a") | {f"field_{index}": 1 for index in range(50_000)}, path)
    assert status == 400 and "fields, and this server takes 256" in body


CHUNKED = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret\r\n"
CHUNKED += b"Transfer-Encoding: chunked\r\n\r\n"
BLANKS = b" \t" * 30_000


@pytest.mark.parametrize(
    "data",
    [
        b"GET /health HTTP/1.1\r\nHost: a\r\nA:" + BLANKS + b"\x00\r\n\r\n",
        CHUNKED + b"1;" + BLANKS + b"\n\r\n",
        CHUNKED + b"0\r\nA:" + BLANKS + b"\x0c\r\n\r\n",
    ],
    ids=["header", "chunk", "trailer"],
)
def test_malformed_http_with_a_long_run_of_blanks_is_refused_at_once(server, data):
    # Each took many seconds to refuse, so together they would outlast the patience of the check that follows.
    connections = [socket.create_connection(("127.0.0.1", server.port), PATIENCE) for _ in range(12)]
    for connection in connections:
        connection.sendall(data)
    assert health(server) == 200
    for connection in connections:
        with connection:
            assert connection.recv(12) == b"HTTP/1.1 400"


@pytest.fixture(scope="module")
def h11_patterns():
    """Each of h11's patterns that the server rewrites, before and after."""
    from seq2onnx.server.connections import make_h11_linear

    before = {name: each for name, each in vars(h11._readers).items() if isinstance(each, re.Pattern)}
    make_h11_linear()
    pairs = [(each, getattr(h11._readers, name)) for name, each in before.items()]
    vars(h11._readers).update(before)
    return [(old, new) for old, new in pairs if old.pattern != new.pattern]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.sampled_from([b"A:", b"1", b"1;"]),
    st.lists(st.sampled_from([b" ", b"\t", b"a", b"\x00", b"\n"]), max_size=5).map(b"".join),
    st.sampled_from([b"", b"\r\n"]),
)
def test_the_linear_patterns_accept_the_same_lines(h11_patterns, start, middle, end):
    assert len(h11_patterns) == 2
    for pair in h11_patterns:
        old, new = (pattern.fullmatch(start + middle + end) for pattern in pair)
        unread = {"chunk_ext": None}  # h11 discards a chunk's extension
        assert (old and old.groupdict() | unread) == (new and new.groupdict() | unread)


def test_a_connection_is_parsed_a_little_at_a_time(model, monkeypatch):
    import uvicorn

    from seq2onnx.server.connections import guarded_protocol

    sizes, receive_data = [], h11.Connection.receive_data
    monkeypatch.setattr(
        h11.Connection, "receive_data", lambda self, data: sizes.append(len(data)) or receive_data(self, data)
    )
    config = uvicorn.Config(create_app({"tiny": lambda: model.runner}, Config()), log_config=None, ws="none")
    body = b'{"prompt": "a", "max_tokens": 0}'.ljust(20_000)

    async def post():
        ours, theirs = socket.socketpair()
        theirs.sendall(CHUNKED + b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n")
        protocol = guarded_protocol(PATIENCE)(config, uvicorn.server.ServerState(), {})
        transport, _ = await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, ours)
        with theirs, closing(transport):
            return await asyncio.to_thread(theirs.recv, 12)

    assert asyncio.run(post()) == b"HTTP/1.1 200"
    assert max(sizes) <= 1 << 14 < sum(sizes)


LONG = {"min_new_tokens": 400, "max_tokens": 400}
CHAT_LOGPROBS = ROUTES["/v1/chat/completions"]("a") | LONG | {"logprobs": True, "top_logprobs": 20}


@pytest.mark.parametrize(
    "path, fields",
    [
        ("/v1/completions", {"prompt": ["a"] * 2, "logprobs": 20} | LONG),
        ("/v1/chat/completions", CHAT_LOGPROBS),
        ("/v1/chat/completions", CHAT_LOGPROBS | {"stream": True}),
        ("/v1/score", {"sources": "a", "targets": [[5] * 100] * 200}),
    ],
    ids=["completion", "chat", "stream", "scores"],
)
def test_the_event_loop_has_turns_while_a_long_reply_is_encoded(model, monkeypatch, path, fields):
    incoming, sent = [{"type": "http.request", "body": json.dumps(fields).encode()}], []
    encoded_in_turn, dumps = [0], json.dumps

    def counted_dumps(value):
        encoded_in_turn[-1] += len(text := dumps(value))
        return text

    async def receive():
        return incoming.pop() if incoming else await asyncio.Future()

    async def send(message):
        sent.append(message.get("body", b""))

    async def post():
        scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
        answering = asyncio.create_task(
            create_app({"tiny": lambda: model.runner}, Config())(scope, receive, send)
        )
        while not answering.done():
            if encoded_in_turn[-1]:
                encoded_in_turn.append(0)
            await asyncio.sleep(0)

    monkeypatch.setattr(json, "dumps", counted_dumps)
    asyncio.run(post())
    assert max(encoded_in_turn) < 100_000 < sum(encoded_in_turn) / 3
    for part in filter(None, sent):  # a stream is cut only between events
        for event in part.removesuffix(b"data: [DONE]\n\n").split(b"\n\n"):
            assert not event or "error" not in json.loads(event.removeprefix(b"data: "))

"""A bounded load on a loopback server, with bad requests and disconnects. Reports 5xx and memory."""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil

from benchmarks.clients import Connection, serving
from benchmarks.report import markdown
from benchmarks.tiny_model import export_tiny_model

_WORDS = ["the", "small", "old", "house", "is", "red", "and", "we", "see", "a", "big", "tree", "häuser"]
_OPTIONS: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"num_beams": 4, "no_repeat_ngram_size": 3},
    {"split_sentences": True},
    {"stop": ["e", " the"]},
    {"n": 3},
    {"logit_bias": {"5": 2.5}},
    {"max_tokens": 0},
    {"choices": ["red", "old"], "max_tokens": 32},
]
_BAD: list[dict[str, Any] | bytes] = [
    b"{not json",
    b"\xff\xfe\x00",
    {"prompt": ["a", 5]},
    {"prompt": [10**9]},
    {"prompt": "a", "max_tokens": 10**9},
    {"prompt": "a", "logprobs": 21},
    {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
    {"messages": [{"role": "user", "content": "a"}], "tools": [{"type": "function"}]},
    {"sources": ["a", "b"], "targets": ["a", "b", "c"]},
    {"prompt": "a", "num_beam": 2},
    {"prompt": "a " * 20_000},
]
_KINDS = {"plain": 50, "stream": 20, "bad": 15, "oversized": 2, "disconnect": 10, "half a body": 3}
_EXPECTED = {"plain": 200, "stream": 200, "bad": 400, "oversized": 413, "disconnect": 0, "half a body": 0}
_ROUTES = {"completions": 5, "chat/completions": 4, "score": 1}
_BURST, _BURST_EVERY = 40, 400  # requests; a burst makes the server change its number of workers
_MOST_AT_ONCE = 64
_SAMPLES = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: a tiny random one")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--rate", type=float, default=20, help="requests per second")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as work:
        model = arguments.model or export_tiny_model(Path(work))
        with serving(model) as (server, port):
            seen = asyncio.run(soak(server, port, arguments.seconds, arguments.rate))
    rows = [[kind, str(status or "none"), f"{count:,}"] for (kind, status), count in sorted(seen.items())]
    print("\n" + markdown(("Kind", "Status", "Requests"), rows))
    failures = sum(count for (_, status), count in seen.items() if status >= 500)
    surprises = sum(count for (kind, status), count in seen.items() if status != _EXPECTED[kind])
    print(f"\n{seen.total():,} requests: {failures} got a 5xx, and {surprises} an unexpected status.")
    sys.exit(bool(surprises))


async def soak(server: psutil.Process, port: int, seconds: float, rate: float) -> Counter[tuple[str, int]]:
    generator, seen = random.Random(0), Counter[tuple[str, int]]()
    running: set[asyncio.Task[None]] = set()

    async def count(kind: str) -> None:
        try:
            status = await attempt(port, kind, generator)
        except (OSError, EOFError, ValueError):
            status = -1  # the connection broke
        seen[kind, status] += 1

    started, sent, rows = time.monotonic(), 0, []
    for sample in range(1, _SAMPLES + 1):
        while time.monotonic() - started < seconds * sample / _SAMPLES:
            if len(running) < _MOST_AT_ONCE:
                running.add(
                    task := asyncio.create_task(count(*generator.choices([*_KINDS], [*_KINDS.values()])))
                )
                task.add_done_callback(running.discard)
                sent += 1
            if sent % _BURST_EVERY >= _BURST or len(running) >= _MOST_AT_ONCE:
                await asyncio.sleep(generator.expovariate(rate))
        memory = f"{server.memory_info().rss / 1e6:.1f}"
        rows.append([f"{time.monotonic() - started:.0f}", f"{sent:,}", memory, str(server.num_threads())])
    await asyncio.gather(*running)
    print(markdown(("Seconds", "Requests", "Resident MB", "Threads"), rows))
    return seen


async def attempt(port: int, kind: str, generator: random.Random) -> int:
    """The status, or 0 when the client left without one."""
    (route,) = generator.choices([*_ROUTES], [*_ROUTES.values()])
    request = make_request(route, kind, generator)
    connection = await Connection.open(port)
    try:
        if kind in ("oversized", "half a body"):
            connection.send(request, f"/v1/{route}", declared_size=10**9 if kind == "oversized" else 10**5)
        else:
            connection.send(generator.choice(_BAD) if kind == "bad" else request, f"/v1/{route}")
        if not _EXPECTED[kind]:
            await asyncio.sleep(generator.uniform(0, 0.03))
            return 0
        status, body = await connection.receive()
        # A stream that fails has already sent its 200.
        return 500 if request.get("stream") and status == 200 and not body.endswith(b"[DONE]\n\n") else status
    finally:
        connection.close()


def make_request(route: str, kind: str, generator: random.Random) -> dict[str, Any]:
    def text() -> str:
        return " ".join(generator.choices(_WORDS, k=generator.randint(1, 40)))

    texts = [text() for _ in range(generator.choice([1] * 9 + [10]))]
    if route == "score":
        return {"sources": text(), "targets": texts}
    has_logprobs = generator.random() < 0.2
    if route == "completions":
        request = {"prompt": texts, "logprobs": 2 if has_logprobs else None}
    else:
        request = {
            "messages": [{"role": "user", "content": each} for each in texts],
            "logprobs": has_logprobs,
        }
    if kind == "disconnect":
        return request | {"min_new_tokens": 900, "max_tokens": 900, "stream": generator.random() < 0.5}
    request |= {"max_tokens": generator.randint(1, 32), "stream": kind == "stream"}
    return request | generator.choice(_OPTIONS)


if __name__ == "__main__":
    main()

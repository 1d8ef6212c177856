"""The server's throughput under concurrent clients, as a share of offline throughput in the same run."""

import argparse
import asyncio
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import seq2onnx
from benchmarks.clients import Connection, serving
from benchmarks.report import markdown
from benchmarks.workloads import GREEDY, prompts
from seq2onnx.storage.manifest import PRECISIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English sentences, one per line")
    parser.add_argument("--model", default="google-t5/t5-small", help="a Hub id or a folder")
    parser.add_argument("--precision", choices=PRECISIONS, default="int8")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--count", type=int, default=1000, help="sentences in a round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    texts, rows, shares = prompts(arguments.source, arguments.count), [], []
    model = seq2onnx.load(arguments.model, arguments.precision)
    with serving(arguments.model, "--precision", arguments.precision) as (_, port):
        warm_up = texts[: 2 * arguments.clients]
        model.generate(warm_up, **GREEDY)
        asyncio.run(load_server(port, warm_up, arguments.clients))
        # The two take turns, so that a busy spell on the machine slows both.
        for number in range(1, arguments.rounds + 1):
            started = time.perf_counter()
            results = model.generate(texts, **GREEDY)
            offline = sum(len(result.token_ids) for result in results) / (time.perf_counter() - started)
            served, latencies, outputs = asyncio.run(load_server(port, texts, arguments.clients))
            same = sum(outputs[text] == result.text for text, result in zip(texts, results, strict=True))
            shares.append(served / offline)
            waits = [f"{statistics.quantiles(latencies, n=100)[rank - 1]:.2f}" for rank in (50, 99)]
            speeds = [f"{offline:,.0f}", f"{served:,.0f}", f"{shares[-1]:.0%}"]
            rows.append([str(number), *speeds, *waits, f"{same}/{len(texts)}"])
    heads = (
        "Round",
        "Offline tokens/s",
        "Server tokens/s",
        "Share",
        "Median s",
        "99th percentile s",
        "Same text",
    )
    print(markdown(heads, rows))
    print(
        f"\n{arguments.clients} clients get {statistics.median(shares):.0%} of offline throughput (median)."
    )


async def load_server(port: int, texts: list[str], clients: int) -> tuple[float, list[float], dict[str, str]]:
    """Tokens per second, each request's seconds and each text's output. A client waits for every answer."""
    latencies: list[float] = []
    outputs: dict[str, str] = {}

    async def client(unsent: Iterator[str]) -> int:
        connection, tokens = await Connection.open(port), 0
        for text in unsent:
            sent = time.perf_counter()
            connection.send({"prompt": text, **GREEDY})
            status, body = await connection.receive()
            if status != 200:
                raise RuntimeError(f"The server answered {status}: {body.decode()}")
            latencies.append(time.perf_counter() - sent)
            answer = json.loads(body)
            outputs[text] = answer["choices"][0]["text"]
            tokens += answer["usage"]["completion_tokens"]
        connection.close()
        return tokens

    started, shared = time.perf_counter(), iter(texts)
    counts = await asyncio.gather(*(client(shared) for _ in range(clients)))
    return sum(counts) / (time.perf_counter() - started), latencies, outputs


if __name__ == "__main__":
    main()

"""The server's throughput under concurrent clients, as a share of offline throughput, and its fairness."""

import argparse
import asyncio
import statistics
import time
from pathlib import Path
from typing import Any

import seq2onnx
from benchmarks.clients import Connection, ask_all, serving
from benchmarks.report import markdown
from benchmarks.workloads import GREEDY, prompts
from seq2onnx.formats.manifest import PRECISIONS

_LONG_PROMPTS = 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English sentences, one per line")
    parser.add_argument("--model", default="google-t5/t5-small", help="a Hub id or a folder")
    parser.add_argument("--precision", choices=PRECISIONS, default="int8")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--count", type=int, default=1000, help="sentences in a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long-tokens", type=int, default=2000, help="in each long prompt; 0 skips those")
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
        long = {
            "prompt": " ".join(texts[:200]),
            "max_input_tokens": arguments.long_tokens,
            "truncation": True,
        }
        fairness = [
            asyncio.run(beside_long(port, texts[0], long, n))
            for n in (1, _LONG_PROMPTS)
            if arguments.long_tokens
        ]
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
    if fairness:
        print(f"\nA short request beside {_LONG_PROMPTS} prompts of {arguments.long_tokens:,} tokens:\n")
        print(markdown(("Their clients", "Their seconds", "Its seconds", "Share"), fairness))


async def beside_long(port: int, text: str, long: dict[str, Any], clients: int) -> list[str]:
    """A row of the report. The short request is sent once the long ones are being encoded."""

    async def timed(request: dict[str, Any], delay: float = 0) -> float:
        await asyncio.sleep(delay)
        connection, sent = await Connection.open(port), time.perf_counter()
        await connection.ask(GREEDY | request)
        connection.close()
        return time.perf_counter() - sent

    request = long | {"prompt": [long["prompt"]] * (_LONG_PROMPTS // clients), "max_new_tokens": 4}
    short, *others = await asyncio.gather(
        timed({"prompt": text}, 1), *(timed(request) for _ in range(clients))
    )
    if max(others) < 1 + short:
        raise RuntimeError("The long prompts finished before the short one. Raise --long-tokens.")
    return [str(clients), f"{max(others):.1f}", f"{short:.2f}", f"{short / max(others):.1%}"]


async def load_server(port: int, texts: list[str], clients: int) -> tuple[float, list[float], dict[str, str]]:
    """Tokens per second, each request's seconds and each text's output."""
    started, requests = time.perf_counter(), [{"prompt": text, **GREEDY} for text in texts]
    replies, latencies = await ask_all(port, "/v1/completions", requests, clients)
    speed = sum(reply["usage"]["completion_tokens"] for reply in replies) / (time.perf_counter() - started)
    return (
        speed,
        latencies,
        {text: reply["choices"][0]["text"] for text, reply in zip(texts, replies, strict=True)},
    )


if __name__ == "__main__":
    main()

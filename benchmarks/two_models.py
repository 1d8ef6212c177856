"""The throughput of a server with two models and many clients, as a share of offline throughput."""

import argparse
import asyncio
import statistics
import time
from pathlib import Path
from typing import Any

import seq2onnx
from benchmarks.clients import ask_all, serving
from benchmarks.conversions import add_work_argument, ours
from benchmarks.report import markdown
from benchmarks.workloads import GREEDY, evenly_spaced
from seq2onnx.formats.textfiles import read_lines

_TASK = "translation_en_to_de"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English sentences, one per line")
    parser.add_argument("--models", nargs=2, default=["t5-small", "flan-t5-small"], help="with T5's presets")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument(
        "--count", type=int, default=400, help="sentences in a round; half as many with beams"
    )
    parser.add_argument("--rounds", type=int, default=3)
    add_work_argument(parser)
    arguments = parser.parse_args()

    folders = {
        name: ours(arguments.work, model, "int8") for name, model in zip("ab", arguments.models, strict=True)
    }
    models = {name: seq2onnx.load(folder) for name, folder in folders.items()}
    lines, rows = read_lines(arguments.source), []
    routes: list[tuple[str, int, str, dict[str, Any], dict[str, Any]]] = [
        # The route, its count, its field for the text, its other fields, and the same options offline.
        ("/v1/completions", arguments.count, "prompt", GREEDY | {"task": _TASK}, GREEDY),
        (
            "/translate",
            arguments.count // 2,
            "q",
            {"source": "en", "target": "de"},
            {"split_sentences": True},
        ),
    ]
    with serving(*(f"{name}={folder}" for name, folder in folders.items())) as (_, port):
        for route, count, field, fields, options in routes:
            texts = evenly_spaced(lines, count)
            requests = [{"model": "ab"[at % 2], field: text} | fields for at, text in enumerate(texts)]
            asyncio.run(ask_all(port, route, requests[:8], 8))
            shares = []
            for _ in range(arguments.rounds):  # the two take turns, so that a busy spell slows both
                started = time.perf_counter()
                offline = [
                    models[name].generate(texts[at::2], task=_TASK, **options) for at, name in enumerate("ab")
                ]
                middle = time.perf_counter()
                replies, _ = asyncio.run(ask_all(port, route, requests, arguments.clients))
                shares.append((middle - started) / (time.perf_counter() - middle))
            served = [
                reply["translatedText"] if field == "q" else reply["choices"][0]["text"] for reply in replies
            ]
            same = sum(text == offline[at % 2][at // 2].text for at, text in enumerate(served))
            spread = f"{min(shares):.0%} to {max(shares):.0%}"
            rows.append([route, f"{statistics.median(shares):.0%}", spread, f"{same}/{len(texts)}"])
    print(markdown(("Route", "Share of offline throughput", "Range", "Same text"), rows))


if __name__ == "__main__":
    main()

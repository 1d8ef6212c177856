"""What concurrent and lazy calls cost against one list, and how a long summary's time grows."""

import argparse
import asyncio
import tempfile
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

import seq2onnx
from benchmarks.report import markdown, spread
from benchmarks.tiny_model import export_tiny_model
from benchmarks.workloads import GREEDY, HUB_IDS, prompts
from seq2onnx.formats.textfiles import read_lines

Row = list[str]


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def time_against(baseline: Callable[[], object], work: Callable[[], object], rounds: int) -> list[float]:
    """The two take turns, so that a slow spell of the machine falls on both."""
    return [seconds(work) / seconds(baseline) for _ in range(rounds)]


def concurrent_rows(model: seq2onnx.Model, texts: list[str], rounds: int) -> Iterator[Row]:
    async def tasks() -> None:
        await asyncio.gather(*(model.agenerate(text, **GREEDY) for text in texts))

    def threads() -> None:
        with ThreadPoolExecutor(len(texts)) as pool:
            list(pool.map(partial(model.generate, **GREEDY), texts))

    as_list = partial(model.generate, texts, **GREEDY)
    as_list()
    for name, work in (("agenerate calls", lambda: asyncio.run(tasks())), ("threads", threads)):
        yield [f"Time of {len(texts)} {name}, against one list", spread(time_against(as_list, work, rounds))]


def lazy_row(model: seq2onnx.Model, texts: list[str], rounds: int) -> Row:
    ratios = time_against(
        lambda: model.generate(texts, **GREEDY),
        lambda: deque(model.generate_iter(iter(texts), **GREEDY), maxlen=0),
        rounds,
    )
    name = f"Speed of generate_iter on {len(texts):,} inputs, against one list"
    return [name, spread([1 / ratio for ratio in ratios])]


def memory_row(count: int) -> Row:
    """A tiny model with random weights makes this quick, and leaves a leak nothing to hide behind."""
    with tempfile.TemporaryDirectory() as work:
        model = seq2onnx.load(export_tiny_model(Path(work)))
    texts, process = (f"the house {number} is red" for number in range(count)), psutil.Process()
    marks = count // 10, count // 2, count
    results = enumerate(model.generate_iter(texts, max_new_tokens=4), 1)
    megabytes = [f"{process.memory_info().rss / 1e6:.1f}" for done, _ in results if done in marks]
    return [f"MB in use after {', '.join(f'{mark:,}' for mark in marks)} inputs", ", ".join(megabytes)]


def summary_rows(model: seq2onnx.Model, lines: list[str], sizes: list[int]) -> Iterator[Row]:
    for size in sizes:
        text = " ".join(lines[:size])
        taken = seconds(partial(model.generate, text, task="summarization", chunk_tokens=512))
        words = len(text.split())
        yield [f"Summary of {words:,} words", f"{taken:.2f} s, {1000 * taken / words:.2f} s for each 1,000"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English sentences, one for each line")
    parser.add_argument("--model", default=HUB_IDS["t5-small"])
    parser.add_argument("--calls", type=int, default=64)
    parser.add_argument("--lazy-size", type=int, default=1100)
    parser.add_argument("--memory-size", type=int, default=100_000)
    parser.add_argument("--summary-lines", nargs="+", type=int, default=[100, 200, 400])
    parser.add_argument("--rounds", type=int, default=3, help="generate_iter gets a third as many")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", seq2onnx.Seq2OnnxWarning)

    memory = memory_row(arguments.memory_size)
    model = seq2onnx.load(arguments.model, "int8")
    rows = [
        *concurrent_rows(model, prompts(arguments.source, arguments.calls), arguments.rounds),
        lazy_row(model, prompts(arguments.source, arguments.lazy_size), max(1, arguments.rounds // 3)),
        memory,
        *summary_rows(model, read_lines(arguments.source), arguments.summary_lines),
    ]
    print(markdown(("Measure", "Result"), rows))


if __name__ == "__main__":
    main()

"""Zero-shot classification against Transformers' pipeline, and what a second label costs a T5."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import seq2onnx
from benchmarks.hardware import core_count, describe_machine
from benchmarks.report import markdown
from benchmarks.workloads import evenly_spaced
from seq2onnx.formats.textfiles import read_lines

MNLI = "facebook/bart-large-mnli"
LABELS = ["politics", "sport", "business", "entertainment", "crime"]
_TOKENS, _ROUNDS = 100, 5


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def zero_shot(arguments: argparse.Namespace, texts: list[str]) -> str:
    import torch
    import transformers

    torch.set_num_threads(core_count())
    theirs = transformers.pipeline("zero-shot-classification", model=arguments.checkpoint, device="cpu")
    ours = seq2onnx.load(arguments.export or arguments.checkpoint, arguments.precision, threads=core_count())
    theirs(texts[0], LABELS), ours.classify(texts[0], LABELS)  # warm-up
    runs = {size: timed(partial(theirs, texts, LABELS, batch_size=size)) for size in arguments.batch_sizes}
    seconds, results = timed(partial(ours.classify, texts, LABELS))
    best, expected = min(runs.values(), key=lambda run: run[0])

    times = {f"Transformers, batch size {size}": run[0] for size, run in runs.items()}
    times[f"seq2onnx, {arguments.precision}"] = seconds
    rows = [[name, f"{len(texts) / taken:.2f}", f"{best / taken:.2f}x"] for name, taken in times.items()]
    pairs = list(zip(results, expected, strict=True))
    same = sum(next(iter(result)) == wanted["labels"][0] for result, wanted in pairs)
    error = max(
        abs(result[label] - score)
        for result, wanted in pairs
        for label, score in zip(wanted["labels"], wanted["scores"], strict=True)
    )
    table = markdown(("Engine", "Texts/s", "Against Transformers' best"), rows)
    return f"{table}\n\nThe same label for {same} of {len(texts)} texts. The largest error is {error:.2g}."


def second_label(name: str, lines: list[str]) -> str:
    model, rows = seq2onnx.load(name, "int8"), []
    texts = [" ".join(lines[start : start + 12]) for start in range(0, 12 * 32, 12)]
    classify = partial(model.classify, max_input_tokens=_TOKENS, truncation=True)
    for batch in texts[:1], texts:
        calls = [partial(classify, batch, LABELS[:count]) for count in (1, 2)]
        one, two = map(min, zip(*([timed(call)[0] for call in calls] for _ in range(_ROUNDS)), strict=True))
        rows.append([len(batch), f"{one * 1e3:.0f}", f"{two * 1e3:.0f}", f"{two / one:.2f}x"])
    return markdown((f"Texts of {_TOKENS} tokens", "One label, ms", "Two labels, ms", "Ratio"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a file with one English sentence on each line")
    parser.add_argument("--texts", type=int, default=20, help="how many of them to classify")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 5, 10, 25], help="Transformers'")
    parser.add_argument("--checkpoint", default=MNLI)
    parser.add_argument("--export", help="an export of that checkpoint. By default one is made in the cache")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--generative", default="google-t5/t5-small", help="the model for the second table")
    arguments = parser.parse_args()
    lines = read_lines(arguments.source)
    print(describe_machine()["cpu"], second_label(arguments.generative, lines), sep="\n\n", flush=True)
    print("", zero_shot(arguments, evenly_spaced(lines, arguments.texts)), sep="\n")


if __name__ == "__main__":
    main()

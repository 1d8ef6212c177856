"""What word alignments cost in time, and their error against human alignments."""

import argparse
import re
import time
from pathlib import Path

import seq2onnx
from benchmarks import conversions
from benchmarks.report import markdown, spread
from benchmarks.workloads import prompts

# Each of awesome-align's test sets, with its other language and whether English is its second side.
TEST_SETS = {"enfr": ("French", False), "roen": ("Romanian", True)}


def error_rate(model: seq2onnx.Model, pairs: Path, gold: Path, language: str, swapped: bool) -> float:
    """Return the alignment error rate. A human link is "1-2" if it is sure, and "1p2" if it is possible."""
    found, sure, possible = set(), set(), set()
    lines = zip(*(path.read_text(encoding="utf-8").splitlines() for path in (pairs, gold)), strict=True)
    for number, (pair, human) in enumerate(lines):
        order = slice(None, None, -1 if swapped else 1)
        source, target = [" ".join(side.split()) for side in pair.split("|||")][order]
        [links] = model.align(source, target, prefix=f"translate English to {language}: ")
        found |= {(number, source.count(" ", 0, a) + 1, target.count(" ", 0, b) + 1) for a, _, b, _ in links}
        for first, kind, second in re.findall(r"(\d+)([-p])(\d+)", human):
            (sure if kind == "-" else possible).add((number, *[int(first), int(second)][order]))
    return 1 - (len(found & sure) + len(found & (sure | possible))) / (len(found) + len(sure))


def time_ratios(model: seq2onnx.Model, calls: list, rounds: int, **options: object) -> list[float]:
    """Time some calls with alignments and without, in turns, and return each round's ratio."""
    ratios = []
    for number in range(rounds):
        seconds = {False: 0.0, True: 0.0}
        for index, inputs in enumerate(calls, number):
            for alignments in (False, True) if index % 2 else (True, False):
                start = time.perf_counter()
                model.generate(inputs, alignments=alignments, **options)
                seconds[alignments] += time.perf_counter() - start
        ratios.append(seconds[True] / seconds[False])
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="English sentences, one per line, to time")
    parser.add_argument("--gold", type=Path, help="the folder `examples` of github.com/neulab/awesome-align")
    parser.add_argument("--folder", type=Path, help="an export of T5. Default: t5-small in int8")
    parser.add_argument("--size", type=int, default=200, help="sentences in a batch")
    parser.add_argument("--rounds", type=int, default=5)
    conversions.add_work_argument(parser)
    arguments = parser.parse_args()

    model = seq2onnx.load(arguments.folder or conversions.ours(arguments.work, "t5-small", "int8"))
    if gold := arguments.gold:
        rows = []
        for name, (language, swapped) in TEST_SETS.items():
            error = error_rate(model, gold / f"{name}.src-tgt", gold / f"{name}.gold", language, swapped)
            rows.append([language, f"{error:.1%}"])
        print(markdown(("English to", "Alignment error rate"), rows))
    if arguments.source:
        texts, rows = prompts(arguments.source, arguments.size), []
        model.generate(texts[0], alignments=True)  # chooses the heads
        for name, calls, beams in (
            ("One sentence a call", texts[: -(-len(texts) // 8)], 1),
            ("One batch", [texts], 1),
            ("One batch, 4 beams", [texts[::2]], 4),
        ):
            ratios = time_ratios(model, calls, arguments.rounds, num_beams=beams)
            rows.append([name, spread(ratios)])
        print(markdown(("Workload", "Time with alignments, over time without (range)"), rows))


if __name__ == "__main__":
    main()

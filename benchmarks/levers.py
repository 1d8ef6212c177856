"""What head screening and prompt lookup gain on single inputs, as ratios of alternating runs."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import seq2onnx
from benchmarks import conversions
from benchmarks.report import markdown, spread
from benchmarks.workloads import FIXED_LENGTH, GREEDY, RANDOM_MODEL, articles, prompts


def speed_up(plain: Callable[[], object], tuned: Callable[[], object], rounds: int) -> str:
    ratios = []
    for _ in range(rounds):
        seconds = []
        for work in (plain, tuned):
            started = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - started)
        ratios.append(seconds[0] / seconds[1])
    return spread(ratios)


def screening(folder: Path, texts: list[str], settings: dict[str, int], rounds: int) -> str:
    model = seq2onnx.load(folder)
    programs = model.runner.engine.programs

    def run(screened: object) -> object:
        programs.screened = screened
        return [model.generate(text, **settings) for text in texts]

    return speed_up(partial(run, None), partial(run, programs.screened), rounds)


def lookup(folder: Path, texts: list[str], rounds: int) -> str:
    model = seq2onnx.load(folder)

    def run(drafted: int) -> object:
        return [model.generate(text, prompt_lookup_num_tokens=drafted, **GREEDY) for text in texts]

    return speed_up(lambda: run(0), lambda: run(4), rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English sentences, one per line")
    parser.add_argument("--documents", type=Path, required=True, help="the article of each sentence")
    parser.add_argument("--rounds", type=int, default=5)
    conversions.add_work_argument(parser)
    arguments = parser.parse_args()
    small, wide = (conversions.ours(arguments.work, name, "int8") for name in ("t5-small", RANDOM_MODEL))
    sentences, rounds = prompts(arguments.source, 6), arguments.rounds
    documents = [f"summarize: {text[:1500]}" for text in articles(arguments.source, arguments.documents, 4)]
    rows = [
        ("Head screening", "t5-small", screening(small, sentences, GREEDY, rounds)),
        ("Head screening", RANDOM_MODEL, screening(wide, sentences[:3], FIXED_LENGTH, rounds)),
        ("Prompt lookup of 4 tokens", "t5-small, summaries", lookup(small, documents, rounds)),
        ("Prompt lookup of 4 tokens", "t5-small, translation", lookup(small, sentences, rounds)),
    ]
    print(markdown(("Lever", "Model, in int8", "Speed-up (range)"), rows))


if __name__ == "__main__":
    main()

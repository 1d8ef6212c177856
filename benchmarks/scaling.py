"""Time per token and peak memory as one call grows. Each size runs in a new process."""

import argparse
from itertools import cycle, islice
from pathlib import Path

from benchmarks import conversions
from benchmarks.report import markdown
from benchmarks.worker import Worker
from benchmarks.workloads import GREEDY, prompts
from seq2onnx.formats.manifest import PRECISIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English sentences, one per line")
    parser.add_argument("--model", default="t5-small")
    parser.add_argument("--precision", choices=PRECISIONS, default="int8")
    parser.add_argument("--sizes", nargs="+", type=int, default=[1000, 10_000])
    conversions.add_work_argument(parser)
    arguments = parser.parse_args()

    folder = conversions.ours(arguments.work, arguments.model, arguments.precision)
    # Larger sizes repeat the smallest one's sentences, so that all have the same mix of lengths.
    sentences = prompts(arguments.source, min(arguments.sizes))
    rows = []
    for size in arguments.sizes:
        with Worker("seq2onnx", folder, arguments.precision) as worker:
            worker.warm_up(sentences, GREEDY, False)
            run = worker.run(list(islice(cycle(sentences), size)), GREEDY)
        rows.append(
            [f"{size:,}", f"{sum(run.lengths):,}", f"{1000 / run.rate:.3f}", f"{run.peak_megabytes:,.0f}"]
        )
    print(markdown(("Sentences", "Output tokens", "Milliseconds per token", "Peak MB"), rows))


if __name__ == "__main__":
    main()

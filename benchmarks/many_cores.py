"""Two things that decide how decoding scales to many cores, for int8 today and at a given commit.

The first is the CPU time that a batch spends outside the kernels, which is mostly Python and NumPy under
the GIL. The second is the speed with four threads for each core, relative to one for each core.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import conversions
from benchmarks.hardware import core_count, cpu_name
from benchmarks.report import markdown, spread
from benchmarks.worker import Worker
from benchmarks.workloads import WORKLOADS, Workload, prompts

_THREADS_PER_CORE = 4
# Idle threads of these libraries spin, which would count as CPU time.
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}


def start(arguments: argparse.Namespace, model: str, commit: str | None, **options: Any) -> Worker:
    """Start a worker on a commit's code and export, or on today's."""
    work, environment = arguments.work, _ONE_THREAD if options.get("python_only") else {}
    if commit is None:
        folder = conversions.ours(work, model, "int8", allow_stale=arguments.keep_exports)
        return Worker("seq2onnx", folder, "int8", environment, **options)
    folder = conversions.commit_export(work, model, "int8", commit)
    environment = environment | conversions.commit_environment(work, commit)
    return Worker("seq2onnx", folder, "int8", environment, **options)


def take_turns(arguments: argparse.Namespace, workload: Workload, workers: list[Worker]) -> list[list[float]]:
    """Return each worker's microseconds per output token in each round, and stop the workers."""
    texts = prompts(arguments.source, max(1, round(workload.size * arguments.share)))
    costs: dict[Worker, list[float]] = {worker: [] for worker in workers}
    with ExitStack() as stack:
        for worker in workers:
            stack.enter_context(worker).warm_up(texts, workload.settings, workload.one_per_call)
        for number in range(arguments.rounds):
            for worker in reversed(workers) if number % 2 else workers:
                costs[worker].append(1e6 / worker.run(texts, workload.settings, workload.one_per_call).rate)
    return list(costs.values())


def ratio(first: list[float], second: list[float]) -> str:
    return spread([one / other for one, other in zip(first, second, strict=True)])


def python_table(arguments: argparse.Namespace) -> str:
    rows = []
    for workload in WORKLOADS:
        if workload.model in ("t5-small", "opus-mt-shape") and not workload.one_per_call:
            workers = [
                start(arguments, workload.model, commit, python_only=True, threads=1)
                for commit in (None, arguments.against)
            ]
            today, before = take_turns(arguments, workload, workers)
            medians = (f"{median(costs):.1f}" for costs in (today, before))
            rows.append([workload.model, workload.name, *medians, ratio(today, before)])
    columns = ("Model", "Workload", "Microseconds per token outside the kernels", f"At {arguments.against}")
    return markdown((*columns, "Ratio (range)"), rows)


def threads_table(arguments: argparse.Namespace) -> str:
    counts, rows = (core_count(), _THREADS_PER_CORE * core_count()), []
    for workload in (each for each in WORKLOADS if each.model == "t5-small"):
        cells = []
        for commit in (None, arguments.against):
            workers = [start(arguments, workload.model, commit, threads=count) for count in counts]
            cells.append(ratio(*take_turns(arguments, workload, workers)))
        rows.append([workload.model, workload.name, *cells])
    speed = f"Speed of {counts[1]} threads relative to {counts[0]} (range)"
    return markdown(("Model", "Workload", speed, f"At {arguments.against}"), rows)


def main() -> None:
    tables = {"python": python_table, "threads": threads_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English sentences, one per line")
    parser.add_argument("--against", type=conversions.commit_id, required=True, metavar="COMMIT")
    parser.add_argument("--only", choices=tables)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--share", type=float, default=0.5, help="of the speed benchmark's sentences")
    parser.add_argument(
        "--keep-exports", action="store_true", help="do not export again after a change to the exporter"
    )
    conversions.add_work_argument(parser)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else tables:
        print(tables[name](arguments), end="\n\n", flush=True)
    print(f"{core_count()} cores of {cpu_name()}.")


if __name__ == "__main__":
    main()

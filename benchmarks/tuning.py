"""A short search for CTranslate2's best settings, remembered in the work folder."""

import json
import math
import platform
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from itertools import product
from pathlib import Path
from statistics import median

from benchmarks.conversions import log
from benchmarks.hardware import core_count, cpu_name
from benchmarks.worker import Worker
from benchmarks.workloads import Workload

# The first of each is where the search starts. 0 is all the inputs at once.
_BATCH_SIZES = {"latency": [0], "throughput": [32, 64, 16], "beam": [16, 8, 32], "summary": [1, 2]}
_FULL_BATCH_SIZES = {"throughput": [128, 256], "beam": [4, 48], "summary": [4]}
_SAMPLE_SIZES = {"latency": 2, "throughput": 128, "beam": 32, "summary": 2}


@dataclass(frozen=True)
class Tuning:
    inter_threads: int
    intra_threads: int
    batch_size: int
    mkl: bool | None  # None where there is no MKL

    def start(self, path: Path, precision: str) -> Worker:
        environment = {} if self.mkl is None else {"CT2_USE_MKL": str(int(self.mkl))}
        threads = {"inter_threads": self.inter_threads, "intra_threads": self.intra_threads}
        return Worker("ctranslate2", path, precision, environment, **threads)

    def __str__(self) -> str:
        batch = f", batch {self.batch_size}" if self.batch_size else ""
        return f"{self.inter_threads}x{self.intra_threads} threads{batch}{', MKL' if self.mkl else ''}"


def best_tuning(path: Path, precision: str, workload: Workload, texts: list[str], full: bool) -> Tuning:
    """Batch sizes are tried on the whole workload. The rest is tried on short texts, unless `full`."""
    memory = path.parent.parent / "ctranslate2-tuning.json"
    known = json.loads(memory.read_text()) if memory.exists() else {}
    machine = f"{core_count()} cores of {cpu_name()}, {version('ctranslate2')}"
    search = f"{precision}, {'full' if full else 'short'} search, {machine}"
    key = f"{workload.model}, {workload.name} of {len(texts)}, {search}"
    # Which matrix library and thread layout win depends on the machine far more than on the model.
    layout_key = key if full else f"{'one input' if workload.one_per_call else 'batches'}, {search}"
    if key not in known:
        trial = (workload, texts) if full else _shortened(workload, texts)
        if layout_key not in known:
            known[layout_key] = asdict(_best_layout(path, precision, *trial, full))
        layout = replace(Tuning(**known[layout_key]), batch_size=_BATCH_SIZES[workload.name][0])
        known[key] = asdict(_best_batch_size(path, precision, workload, texts, layout, full))
        memory.write_text(json.dumps(known, indent=2))
    return Tuning(**known[key])


def _shortened(workload: Workload, texts: list[str]) -> tuple[Workload, list[str]]:
    words = 100 if workload.name == "summary" else 7
    settings = workload.settings | {"max_new_tokens": 10, "min_new_tokens": 10}
    sample = [" ".join(text.split()[:words]) for text in texts[: _SAMPLE_SIZES[workload.name]]]
    return replace(workload, settings=settings), sample


def _best_layout(path: Path, precision: str, workload: Workload, texts: list[str], full: bool) -> Tuning:
    """Every matrix library and thread layout. They take turns, because one short trial is mostly noise."""
    cores = core_count()
    layouts = [(count, cores // count) for count in sorted({cores, max(cores // 4, 1), 1}, reverse=True)]
    if workload.one_per_call:
        layouts = [(1, count) for count in sorted({cores, max(cores // 2, 1)})]
    libraries = (False, True) if platform.machine().lower() in ("x86_64", "amd64") else (None,)
    with ExitStack() as stack:
        workers, warm_up_rates = {}, []
        for mkl, layout in product(libraries, layouts):
            tuning = Tuning(*layout, _BATCH_SIZES[workload.name][0], mkl)
            worker = stack.enter_context(tuning.start(path, precision))
            warm_up_rates.append(worker.warm_up(texts, workload.settings, True).rate)
            # MKL can be several times slower on AMD, where its trials would take most of the search.
            if full or not mkl or warm_up_rates[-1] > warm_up_rates[0] / 3:
                workers[tuning] = worker
        rates: dict[Tuning, list[float]] = {tuning: [] for tuning in workers}
        for _ in range(5 if workload.one_per_call else 3):
            for tuning, worker in workers.items():
                rates[tuning].append(_rate(worker, tuning, workload, texts))
    return max(rates, key=lambda tuning: median(rates[tuning]))


def _best_batch_size(
    path: Path, precision: str, workload: Workload, texts: list[str], layout: Tuning, full: bool
) -> Tuning:
    sizes = _BATCH_SIZES[workload.name] + (_FULL_BATCH_SIZES.get(workload.name, []) if full else [])
    # A batch larger than one thread's share of the inputs would leave the other threads idle.
    share = math.ceil(len(texts) / layout.inter_threads)
    tunings = [replace(layout, batch_size=size) for size in dict.fromkeys(min(size, share) for size in sizes)]
    if len(tunings) == 1:
        return tunings[0]
    with layout.start(path, precision) as worker:
        worker.warm_up(texts, workload.settings | {"batch_size": 1}, False)
        return max(tunings, key=lambda tuning: _rate(worker, tuning, workload, texts))


def _rate(worker: Worker, tuning: Tuning, workload: Workload, texts: list[str]) -> float:
    run = worker.run(texts, workload.settings | {"batch_size": tuning.batch_size}, workload.one_per_call)
    log(f"  CTranslate2 with {tuning}: {run.rate:.0f} tokens/s")
    return run.rate

"""Output tokens per second, text in to text out, against other engines.

Each engine runs in its own process and they take turns. --against adds a commit of seq2onnx itself, with
its own kernels and its own export. Speed drifts on shared machines, so trust the ratios, which compare turns
of the same round. A default run is short: slow workloads get fewer rounds, and flan-t5-base in fp32 gets
half the sentences. --full removes those savings.
"""

import argparse
import json
import subprocess
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import conversions
from benchmarks.conversions import log
from benchmarks.hardware import describe_machine
from benchmarks.report import ENGINE_NAMES, Row, draw_chart, speed_table
from benchmarks.tuning import best_tuning
from benchmarks.worker import EngineError, Run, Worker
from benchmarks.workloads import (
    HUB_IDS,
    PRECISIONS,
    WORKLOADS,
    Workload,
    articles,
    bleu,
    plain_precision,
    prompts,
)

_ROUNDS = 3
_SECONDS_FOR_MORE_ROUNDS = 35


@dataclass
class Entrant:
    worker: Worker
    settings: dict[str, Any]
    detail: str = ""  # its tuning, or its commit
    runs: list[Run] = field(default_factory=list)


@dataclass(frozen=True)
class Race:
    """One workload in one precision."""

    workload: Workload
    precision: str
    texts: list[str]
    arguments: argparse.Namespace

    def prepare(self) -> None:
        """Convert the model for every engine, and time nothing."""
        for engine in filter(self._takes_part, self.arguments.engines):
            self._converted(engine)

    def run(self) -> list[Row]:
        entrants: dict[str, Entrant] = {}
        errors: dict[str, str] = {}
        with ExitStack() as stack:
            for engine in filter(self._takes_part, self.arguments.engines):
                try:
                    entrant = self._enter(engine)
                    stack.enter_context(entrant.worker).warm_up(
                        self.texts, entrant.settings, self.workload.one_per_call
                    )
                    entrants[engine] = entrant
                except (EngineError, subprocess.CalledProcessError) as error:
                    errors[engine] = str(error) if isinstance(error, EngineError) else "its export failed"
                    log(f"  {engine} failed: {error}")
            self._take_turns(entrants)
        self._check_lengths(entrants)
        ours = entrants["seq2onnx"].runs if "seq2onnx" in entrants else []
        rows = [self._row(name) | self._figures(each, ours) for name, each in entrants.items()]
        return rows + [self._row(name) | {"error": error} for name, error in errors.items()]

    def _takes_part(self, engine: str) -> bool:
        if engine == "transformers":
            return self.precision == "fp32"
        return engine != "single-file" or self.workload.one_per_call

    def _converted(self, engine: str) -> Path:
        work, model, precision = self.arguments.work, self.workload.model, plain_precision(self.precision)
        if engine == "commit":
            return conversions.commit_export(work, model, precision, self.arguments.against)
        if engine == "ctranslate2":
            return conversions.ctranslate2(work, model, precision)
        if engine == "transformers":
            return Path(conversions.checkpoint(work, model))
        if engine == "optimum":
            return conversions.optimum(work, model, precision)
        options = {"single_file": True, **self.workload.settings} if engine == "single-file" else {}
        precision = self.precision if engine == "seq2onnx" else precision
        return conversions.ours(work, model, precision, allow_stale=self.arguments.keep_exports, **options)

    def _enter(self, engine: str) -> Entrant:
        path, precision, settings = (
            self._converted(engine),
            plain_precision(self.precision),
            self.workload.settings,
        )
        if engine == "ctranslate2":
            tuning = best_tuning(path, precision, self.workload, self.texts, self.arguments.full)
            batched = settings | {"batch_size": tuning.batch_size}
            return Entrant(tuning.start(path, precision), batched, str(tuning))
        if engine == "commit":
            commit = self.arguments.against
            environment = conversions.commit_environment(self.arguments.work, commit)
            return Entrant(Worker("seq2onnx", path, precision, environment), settings, commit)
        return Entrant(Worker(engine, path, precision), settings)

    def _take_turns(self, entrants: dict[str, Entrant]) -> None:
        order = list(entrants.items())
        hurried = not (self.arguments.rounds or self.arguments.full)
        started = time.monotonic()
        for _ in range(self.arguments.rounds or _ROUNDS):
            for engine, entrant in order:
                entrant.runs.append(
                    entrant.worker.run(self.texts, entrant.settings, self.workload.one_per_call)
                )
                log(f"  {engine}: {entrant.runs[-1].rate:.0f} tokens/s in {entrant.runs[-1].seconds:.1f} s")
            order.reverse()
            if hurried and time.monotonic() - started > _SECONDS_FOR_MORE_ROUNDS:
                break

    def _check_lengths(self, entrants: dict[str, Entrant]) -> None:
        """Stop if the workload fixes the output's length and an engine wrote another."""
        fixed = self.workload.settings.get("min_new_tokens")
        for engine, entrant in entrants.items():
            if fixed and (lengths := set(entrant.runs[-1].lengths)) != {fixed}:
                raise SystemExit(f"{engine} wrote outputs of {sorted(lengths)} tokens, instead of {fixed}.")

    def _row(self, engine: str) -> Row:
        names = {"workload": self.workload.name, "model": self.workload.model, "precision": self.precision}
        return names | {"engine": engine, "inputs": len(self.texts)}

    def _figures(self, entrant: Entrant, ours: list[Run]) -> Row:
        runs, last = entrant.runs, entrant.runs[-1]
        translates = self.workload.name != "summary" and self.workload.model in HUB_IDS
        pairs = [] if runs is ours else zip(ours, runs, strict=False)
        return {
            "detail": entrant.detail,
            "output_tokens": sum(last.lengths),
            "rates": [round(run.rate, 2) for run in runs],
            "ratios": [round(our.rate / run.rate, 3) for our, run in pairs],
            "peak_megabytes": round(last.peak_megabytes),
            "bleu": round(bleu(last.texts, self.arguments.reference), 2) if translates else None,
        }


def _texts(workload: Workload, precision: str, arguments: argparse.Namespace) -> list[str]:
    size = workload.full_size if arguments.full else workload.size
    slowest = (workload.model, precision) == ("flan-t5-base", "fp32") and not workload.one_per_call
    size = getattr(arguments, f"{workload.name}_size") or (
        size // 2 if slowest and not arguments.full else size
    )
    if workload.name == "summary":
        return articles(arguments.source, arguments.documents, size)
    return prompts(arguments.source, size)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English sentences, one per line")
    parser.add_argument("--reference", type=Path, required=True, help="their German translations")
    parser.add_argument(
        "--documents", type=Path, help="the article of each sentence, for the summary workload"
    )
    models = list(dict.fromkeys(workload.model for workload in WORKLOADS))
    names = list(dict.fromkeys(workload.name for workload in WORKLOADS))
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    engines = [name for name in ENGINE_NAMES if name != "commit"]
    parser.add_argument("--engines", nargs="+", choices=engines, default=["seq2onnx", "ctranslate2"])
    parser.add_argument(
        "--against", type=conversions.commit_id, metavar="COMMIT", help="also run this commit of seq2onnx"
    )
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--rounds", type=int, help=f"exactly this many, instead of up to {_ROUNDS}")
    for name in names:
        parser.add_argument(f"--{name}-size", type=int, metavar="INPUTS")
    parser.add_argument("--full", action="store_true", help="more inputs, every round, a longer search")
    parser.add_argument("--results", type=Path, help="JSON to merge into (default: speed.json in --work)")
    parser.add_argument("--chart", type=Path, help="SVG to draw (default: speed.svg in --work)")
    parser.add_argument("--prepare", action="store_true", help="only convert the models, for a later run")
    parser.add_argument(
        "--keep-exports", action="store_true", help="do not export again after a change to the exporter"
    )
    parser.add_argument("--report-only", action="store_true", help="print and draw the stored results")
    conversions.add_work_argument(parser)
    arguments = parser.parse_args()
    # In the report's order, so that the commit's turn is next to today's.
    wanted = [*arguments.engines, *(["commit"] if arguments.against else [])]
    arguments.engines = [name for name in ENGINE_NAMES if name in wanted]
    arguments.chosen = [
        (each, precision)
        for precision in arguments.precisions
        for each in WORKLOADS
        if each.model in arguments.models
        and each.name in arguments.workloads
        and precision in each.precisions
    ]
    if not arguments.chosen:
        parser.error("none of those models runs any of those workloads in any of those precisions")
    if arguments.documents is None and any(each.name == "summary" for each, _ in arguments.chosen):
        parser.error("the summary workload needs --documents")
    return arguments


def _measure(races: list[Race], results: dict[str, Any], path: Path) -> None:
    machine = describe_machine()
    if results.get("machine", machine)["cpu"] != machine["cpu"]:
        raise SystemExit(f"{path} was measured on {results['machine']['cpu']}. Name another --results file.")
    results["machine"] = machine
    for race in races:
        name = f"{race.workload.model} {race.workload.name} {race.precision}"
        log(name)
        results["rows"] |= {f"{name} {row['engine']}": row for row in race.run()}
        path.write_text(json.dumps(results, indent=1) + "\n")


def main() -> None:
    arguments = _parse_arguments()
    arguments.work.mkdir(parents=True, exist_ok=True)
    races = [
        Race(workload, precision, _texts(workload, precision, arguments), arguments)
        for workload, precision in arguments.chosen
    ]
    if arguments.prepare:
        for race in races:
            race.prepare()
        return
    path = arguments.results or arguments.work / "speed.json"
    results = json.loads(path.read_text()) if path.exists() or arguments.report_only else {"rows": {}}
    if not arguments.report_only:
        _measure(races, results, path)
    print(speed_table(results))
    draw_chart(results, arguments.chart or arguments.work / "speed.svg")


if __name__ == "__main__":
    main()

"""Exporting, and starting from an export, against Optimum. Each figure is for a whole command."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import conversions
from benchmarks.commands import SEQ2ONNX, Cost, measure
from benchmarks.report import markdown
from benchmarks.workloads import PROMPT

_TEXT = PROMPT + "How old are you?"
_OPTIMUM_ANSWER = """
import sys
from optimum.onnxruntime import ORTModelForSeq2SeqLM
from transformers import AutoTokenizer
folder, text = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(folder)
ids = ORTModelForSeq2SeqLM.from_pretrained(folder).generate(**tokenizer(text, return_tensors="pt"))
print(tokenizer.decode(ids[0], skip_special_tokens=True))
"""


def row(label: str, ours: list[float], theirs: list[float]) -> list[str]:
    ratio = median(other / our for our, other in zip(ours, theirs, strict=True))
    return [label, f"{median(ours):,.2f}", f"{median(theirs):,.2f}", f"{ratio:.1f}x"]


def export_rows(work: Path, model: str, rounds: int) -> list[list[str]]:
    source = conversions.checkpoint(work, model)
    conversions.ours(work, model, "fp32")  # so that neither side pays for the download
    commands = ([*SEQ2ONNX, "export", source], [*conversions.OPTIMUM_EXPORT, source])
    costs: tuple[list[Cost], ...] = ([], [])
    sizes: tuple[list[float], ...] = ([], [])
    for _ in range(rounds):
        for command, its_costs, its_sizes in zip(commands, costs, sizes, strict=True):
            with tempfile.TemporaryDirectory(dir=work) as scratch:
                its_costs.append(measure([*command, Path(scratch, "export")]))
                its_sizes.append(conversions.megabytes(Path(scratch)))
    figures = {
        "seconds": "seconds",
        "peak MB": "peak_megabytes",
        "peak MB, mapped files aside": "private_megabytes",
    }
    rows = [
        row(f"Export {model}: {label}", *([getattr(cost, name) for cost in side] for side in costs))
        for label, name in figures.items()
    ]
    return [*rows, row(f"Export {model}: MB on disk", *sizes)]


def start_row(work: Path, model: str, rounds: int) -> list[str]:
    """Ours is given the Hub id, so its time includes asking the Hub whether the checkpoint has changed."""
    ours = [*SEQ2ONNX, "generate", conversions.checkpoint(work, model), _TEXT]
    theirs = [sys.executable, "-c", _OPTIMUM_ANSWER, conversions.optimum(work, model, "fp32"), _TEXT]
    # The first round fills the caches.
    pairs = [(measure(ours), measure(theirs)) for _ in range(rounds + 1)][1:]
    conversions.log(f"Answers: {pairs[0][0].output!r} and {pairs[0][1].output!r}")
    seconds = [[cost.seconds for cost in side] for side in zip(*pairs, strict=True)]
    return row(f"Start {model} and answer: seconds", *seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--export-model", default="flan-t5-small")
    parser.add_argument("--start-model", default="t5-small")
    parser.add_argument("--only", choices=["export", "start"])
    parser.add_argument("--rounds", type=int, default=3)
    conversions.add_work_argument(parser)
    arguments = parser.parse_args()
    rows = []
    if arguments.only != "start":
        rows += export_rows(arguments.work, arguments.export_model, arguments.rounds)
    if arguments.only != "export":
        rows.append(start_row(arguments.work, arguments.start_model, arguments.rounds))
    print(markdown(("Median", "seq2onnx", "Optimum", "Optimum / seq2onnx"), rows))


if __name__ == "__main__":
    main()

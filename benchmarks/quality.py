"""What each precision costs in translation quality, beside CTranslate2's int8.

Outputs are kept in the work folder under each export's hash, so a long run can be done in parts.
"""

import argparse
import hashlib
import json
from pathlib import Path

from benchmarks import conversions
from benchmarks.report import ENGINE_NAMES, markdown
from benchmarks.worker import Worker
from benchmarks.workloads import GREEDY, bleu, evenly_spaced, prompts
from seq2onnx.formats.manifest import MANIFEST_NAME, PRECISIONS

_COLUMNS = ("Model", "Engine", "Precision", "BLEU", "Same as fp32", "Same alone as in a batch", "MB")
_CTRANSLATE2 = "ctranslate2-int8"


def outputs(
    engine: str, folder: Path, precision: str, texts: list[str], alone: bool, fresh: bool
) -> list[str]:
    export = (folder / MANIFEST_NAME).read_text() if engine == "seq2onnx" else folder.name
    key = hashlib.sha256(repr((export, texts, alone, GREEDY)).encode()).hexdigest()[:16]
    kept = folder.parent / "outputs" / f"{key}.json"
    if fresh or not kept.exists():
        conversions.log(f"{folder}: {len(texts)} sentences {'one by one' if alone else 'together'}")
        options, settings = {}, GREEDY
        if engine == "ctranslate2":
            options, settings = {"inter_threads": 1, "intra_threads": 0}, GREEDY | {"batch_size": 64}
        with Worker(engine, folder, precision, **options) as worker:
            run = worker.run(texts, settings, alone)
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(json.dumps(run.texts))
    return json.loads(kept.read_text())


def share_equal(first: list[str], second: list[str]) -> str:
    return f"{sum(one == other for one, other in zip(first, second, strict=True)) / len(first):.1%}"


def measure(model: str, arguments: argparse.Namespace) -> list[list[object]]:
    texts = prompts(arguments.source, arguments.sentences)
    rows, exact = [], None
    for name in dict.fromkeys(["fp32", *arguments.precisions]):
        engine, precision = name.split("-") if name == _CTRANSLATE2 else ("seq2onnx", name)
        convert = conversions.ours if engine == "seq2onnx" else conversions.ctranslate2
        folder = convert(arguments.work, model, precision)
        together = outputs(engine, folder, precision, texts, False, arguments.fresh)
        exact = exact or together
        stable = ""
        if arguments.alone:
            alone = outputs(
                engine, folder, precision, evenly_spaced(texts, arguments.alone), True, arguments.fresh
            )
            stable = share_equal(alone, evenly_spaced(together, arguments.alone))
        figures = [f"{bleu(together, arguments.reference):.2f}", share_equal(together, exact), stable]
        rows.append(
            [model, ENGINE_NAMES[engine], precision, *figures, f"{conversions.megabytes(folder):,.0f}"]
        )
    return rows


def main() -> None:
    choices = [*PRECISIONS, _CTRANSLATE2]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English sentences, one per line")
    parser.add_argument("--reference", type=Path, required=True, help="their German translations")
    parser.add_argument("--models", nargs="+", default=["t5-small", "flan-t5-base"])
    parser.add_argument("--precisions", nargs="+", choices=choices, default=choices, help="fp32 always runs")
    parser.add_argument("--sentences", type=int, help="default: all")
    parser.add_argument("--alone", type=int, default=100, help="how many of them to also run one by one")
    parser.add_argument("--fresh", action="store_true", help="run again, as after a change to the runtime")
    conversions.add_work_argument(parser)
    arguments = parser.parse_args()
    print(markdown(_COLUMNS, [row for model in arguments.models for row in measure(model, arguments)]))
    count = len(prompts(arguments.source, arguments.sentences))
    print(f"\nGreedy, {count:,} sentences, {min(arguments.alone, count)} of them also alone.")


if __name__ == "__main__":
    main()

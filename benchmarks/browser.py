"""text_model.onnx against transformers.js on Optimum's quantized export: text to text, in Chromium.

Both run greedy search on one WebAssembly thread, which is what a page gets without cross-origin isolation.
It needs Chromium, and `npm ci` in tests/js.
"""

import argparse
import shutil
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks import conversions
from benchmarks.report import markdown
from benchmarks.workloads import GREEDY, bleu, prompts
from tests.consumers.javascript import Worker, find_chromium

_COLUMNS = ("Engine", "Download MB", "Tokens/s", "Our ratio (range)", "BLEU")
_THEIR_GRAPHS = ("encoder_model_quantized.onnx", "decoder_model_merged_quantized.onnx")


def for_transformers_js(work: Path, model: str) -> Path:
    """Optimum's files, where transformers.js looks for them."""
    plain, quantized = (conversions.optimum(work, model, precision) for precision in ("fp32", "int8"))

    def arrange(folder: Path) -> None:
        (folder / "onnx").mkdir(parents=True)
        for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
            shutil.copy(plain / name, folder)
        for name in _THEIR_GRAPHS:
            shutil.copy(quantized / name, folder / "onnx")

    return conversions.kept(plain.with_name("optimum-transformers-js"), arrange)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English sentences, one per line")
    parser.add_argument("--reference", type=Path, required=True, help="their German translations")
    parser.add_argument("--model", default="t5-small")
    parser.add_argument("--sentences", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    conversions.add_work_argument(parser)
    arguments = parser.parse_args()
    texts, limit = prompts(arguments.source, arguments.sentences), GREEDY["max_new_tokens"]
    ours = conversions.ours(arguments.work, arguments.model, "int8", with_tokenizer=True, **GREEDY)
    theirs = for_transformers_js(arguments.work, arguments.model)
    engines = {
        "text_model.onnx in onnxruntime-web": ("ort", "timeTextModel", ours),
        "transformers.js, Optimum's quantized export": ("v4", "timePipeline", theirs),
    }
    runs = {engine: [] for engine in engines}
    with closing(Worker(find_chromium())) as browser:
        for _ in range(arguments.rounds):
            for engine, (library, name, folder) in engines.items():
                runs[engine].append(
                    browser.ask(library=library, name=name, folder=folder, texts=texts, limit=limit)
                )
                conversions.log(f"{engine}: {runs[engine][-1]['seconds']:.1f} s")
    rates = [[run["tokens"] / run["seconds"] for run in each] for each in runs.values()]
    ratios = [first / second for first, second in zip(*rates, strict=True)]
    sizes = (ours / "text_model.onnx").stat().st_size / 1e6, conversions.megabytes(theirs)
    cells = "", f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    rows = [
        [
            engine,
            f"{size:.0f}",
            f"{median(rate):.1f}",
            cell,
            f"{bleu(runs[engine][0]['texts'], arguments.reference):.1f}",
        ]
        for engine, size, rate, cell in zip(engines, sizes, rates, cells, strict=True)
    ]
    print(markdown(_COLUMNS, rows))


if __name__ == "__main__":
    main()

"""How well `format` places tags, and what it costs in BLEU and time, on tagged sentences with references."""

import argparse
import html
import re
import time
import warnings
from pathlib import Path

import sacrebleu

import seq2onnx
from benchmarks import conversions
from benchmarks.report import markdown
from benchmarks.workloads import evenly_spaced
from seq2onnx.formats.textfiles import read_lines

LANGUAGES = {"de": "German", "fr": "French"}
TAG = re.compile(r"<[^<>]+>")
TERM = re.compile(r'<g id="(\d+)">([^<]*)</g>')


def plain(text: str) -> str:
    return html.unescape(TAG.sub("", text))


def exact_terms(output: str, reference: str) -> list[bool]:
    """For each tagged term whose reference wording is in the output, whether its tag holds just that."""
    placed = {name: plain(term).strip() for name, term in TERM.findall(output)}
    wanted = {name: plain(term).strip() for name, term in TERM.findall(reference)}
    return [
        placed.get(name) == term
        for name, term in wanted.items()
        if term and re.search(rf"(?<!\w){re.escape(term)}(?!\w)", plain(output))
    ]


def is_intact(output: str, source: str) -> bool:
    """Whether an output has the tags of its source, and no more empty pairs."""
    empty = [sum(not term.strip() for _, term in TERM.findall(text)) for text in (output, source)]
    return sorted(TAG.findall(output)) == sorted(TAG.findall(source)) and empty[0] <= empty[1]


def row(model: seq2onnx.Model, stem: Path, language: str, count: int | None) -> list[str]:
    pairs = list(zip(*(read_lines(stem.with_suffix(f".{side}")) for side in ("en", language)), strict=True))
    sources, references = zip(*evenly_spaced(pairs, count or len(pairs)), strict=True)
    options = {"prefix": f"translate English to {LANGUAGES[language]}: "}
    model.generate("The <b>heads</b> are chosen once.", format="xml", **options)

    started = time.perf_counter()
    untagged = [
        each.text for each in model.generate(list(map(plain, sources)), split_sentences=True, **options)
    ]
    middle = time.perf_counter()
    outputs = [each.text for each in model.generate(sources, format="xml", **options)]
    ratio = (time.perf_counter() - middle) / (middle - started)

    terms = [each for pair in zip(outputs, references, strict=True) for each in exact_terms(*pair)]
    broken = sum(not is_intact(*pair) for pair in zip(outputs, sources, strict=True))
    expected = [list(map(plain, references))]
    bleu = [
        f"{sacrebleu.corpus_bleu(texts, expected).score:.2f}"
        for texts in (untagged, list(map(plain, outputs)))
    ]
    exact = f"{sum(terms)} of {len(terms)} ({sum(terms) / max(len(terms), 1):.1%})"
    return [stem.name, LANGUAGES[language], str(len(sources)), exact, str(broken), *bleu, f"{ratio:.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sets", type=Path, nargs="+", help="each names SET.en, SET.de and SET.fr, with XLIFF tags"
    )
    parser.add_argument("--count", type=int, help="lines to take of each set; all by default")
    parser.add_argument("--model", help="an export of t5-small in int8, if one is at hand")
    conversions.add_work_argument(parser)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", seq2onnx.Seq2OnnxWarning)
    model = seq2onnx.load(arguments.model or conversions.ours(arguments.work, "t5-small", "int8"))
    columns = ("Set", "Into", "Lines", "Tagged exactly", "Lost or empty", "BLEU plain", "BLEU tagged", "Time")
    rows = [row(model, stem, language, arguments.count) for stem in arguments.sets for language in LANGUAGES]
    print(markdown(columns, rows))


if __name__ == "__main__":
    main()

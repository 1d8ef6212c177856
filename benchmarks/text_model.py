"""text_model.onnx's tokenizer: its ids against Transformers', and its share of a sentence's time.

python -m benchmarks.text_model eng.txt deu.txt jpn.txt
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import seq2onnx
from seq2onnx.convert.graph.text.extraction import without_loop
from seq2onnx.formats.textfiles import read_lines
from seq2onnx.runtime.ort.single_file import run, text_feed
from tests.support.single_file import open_loop
from tests.support.text_graphs import Graphs, published_tokenizer

MODELS = ["google-t5/t5-small", "facebook/bart-base", "FacebookAI/xlm-roberta-base"]
LENGTHS = (2000, 8000, 32000)


def cpu_seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def compare(model, lines):
    """The number of lines whose ids differ."""
    theirs = AutoTokenizer.from_pretrained(model)
    graphs = Graphs(published_tokenizer(model), 10**6)
    expected, batches = theirs(lines).input_ids, range(0, len(lines), 64)
    found = [ids for start in batches for ids in graphs.encode(lines[start : start + 64])]
    same = sum(ours == ids for ours, ids in zip(found, expected, strict=True))
    decoded = [text for start in batches for text in graphs.decode(expected[start : start + 64])]
    texts = theirs.batch_decode(expected, skip_special_tokens=True)
    same_text = sum(ours == text for ours, text in zip(decoded, texts, strict=True))
    words = ["".join(random.Random(0).choices("etaoinshr", k=length)) for length in LENGTHS]
    endless = ", ".join(f"{cpu_seconds(graphs.encode, [word]):.2f}" for word in words)
    print(f"| {model} | {same:,} of {len(lines):,} | {same_text:,} | {endless} s |", flush=True)
    return 2 * len(lines) - same - same_text


def share_of_time(lines):
    with tempfile.TemporaryDirectory() as scratch:
        options = {"with_tokenizer": True, "required_inputs": True, "prefix": "translate English to German: "}
        path = seq2onnx.export(MODELS[0], Path(scratch, "t5"), "int8", **options) / "text_model.onnx"
        whole, parts = open_loop(path), open_loop(without_loop(path))
    for beams in (1, 4):
        seconds = np.zeros(2)
        for line in lines:
            feed = text_feed([line])
            sequences = run(whole, feed, None, beams)["sequences"]
            seconds += (
                cpu_seconds(run, whole, feed, None, beams),
                cpu_seconds(run, parts, feed | {"sequences": sequences}),
            )
        total, own = 1000 * seconds / len(lines)
        print(f"t5-small int8, {beams} beams: {total:.0f} ms a sentence, {own:.1f} ms for the text")
        print(f"  which adds {own / (total - own):.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", nargs="+", type=Path, help="files with one text on each line, English first")
    parser.add_argument("--sentences", type=int, default=30, help="how many of the first lines to time")
    arguments = parser.parse_args()
    lines = [line for path in arguments.texts for line in read_lines(path)]
    print(
        f"| Vocabulary | Same ids | Same text | One word of {', '.join(f'{n:,}' for n in LENGTHS)} letters |"
    )
    print("|---|---|---|---|")
    differing = sum(compare(model, lines) for model in MODELS)
    share_of_time(lines[: arguments.sentences])
    raise SystemExit(1 if differing else 0)


if __name__ == "__main__":
    main()

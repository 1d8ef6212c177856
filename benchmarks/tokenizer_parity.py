"""Compare a tokenizer built from a SentencePiece model alone with the model's published tokenizer.json.

python benchmarks/tokenizer_parity.py eng.txt deu.txt jpn.txt
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import tokenizers

from seq2onnx.convert.sidecars import write_tokenizer_files
from seq2onnx.formats.tokenizer_kinds import PIECE_FILES
from seq2onnx.sources.hub import locate, read_json
from seq2onnx.tokenizer import Tokenizer

MODELS = ["google-t5/t5-small", "FacebookAI/xlm-roberta-base"]


def build_from_pieces(source, scratch):
    """The tokenizer that an export gets from the SentencePiece file alone, and its loading time."""
    name = next(name for name in PIECE_FILES if name in source.files())
    checkpoint, export = scratch / "checkpoint", scratch / "export"
    checkpoint.mkdir()
    for file in (name, "config.json"):
        shutil.copyfile(source.fetch(file), checkpoint / file)
    write_tokenizer_files(export, locate(checkpoint), read_json(source, "config.json"))
    start = time.perf_counter()
    return Tokenizer.load(export), time.perf_counter() - start


def compare(model, paths, show):
    source = locate(model)
    published = tokenizers.Tokenizer.from_file(str(source.fetch("tokenizer.json")))
    published.no_truncation()
    published.no_padding()
    with tempfile.TemporaryDirectory() as scratch:
        built, seconds = build_from_pieces(source, Path(scratch))
    cells, differences = [], []
    for path in paths:
        lines = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
        rows = zip(lines, built.encode(lines), published.encode_batch(lines), strict=True)
        wrong = [line for line, ours, theirs in rows if ours != theirs.ids]
        cells.append(f"{len(lines) - len(wrong):,} of {len(lines):,}")
        differences += wrong
    print(f"| {model} | {' | '.join(cells)} | {seconds:.2f} s |")
    for line in differences[:show]:
        print(f"differs: {line!r}")
    return len(differences)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", nargs="+", type=Path, help="UTF-8 files with one text on each line")
    parser.add_argument("--model", action="append", help=f"a Hub id or folder (default: {', '.join(MODELS)})")
    parser.add_argument("--show", type=int, default=5, help="how many differing lines to print")
    arguments = parser.parse_args()
    print(f"| Model | {' | '.join(path.stem for path in arguments.texts)} | Loads in |")
    print("|---" * (len(arguments.texts) + 2) + "|")
    differing = sum(compare(model, arguments.texts, arguments.show) for model in arguments.model or MODELS)
    raise SystemExit(1 if differing else 0)


if __name__ == "__main__":
    main()

"""What trimming saves on an mT5-small shape with xlm-roberta-base's vocabulary."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import seq2onnx
from benchmarks import conversions
from benchmarks.random_checkpoint import MT5_SMALL, write_checkpoint
from benchmarks.report import markdown
from benchmarks.workloads import FIXED_LENGTH, evenly_spaced
from seq2onnx.formats.manifest import Manifest
from seq2onnx.formats.textfiles import read_lines

_COLUMNS = (
    "Vocabulary",
    "Tokens",
    "text_model.onnx, MB",
    "Tokens/s, native engine",
    "Tokens/s, text_model.onnx",
)
_IDS = {"eos_token_id": 2, "pad_token_id": 1, "decoder_start_token_id": 1}


def tokens_per_cpu_second(path: Path, texts: list[str]) -> float:
    """One sentence in each call, on one thread."""
    model = seq2onnx.load(path, threads=1)
    model.generate(texts[0], **FIXED_LENGTH)
    start = time.process_time()
    tokens = sum(len(model.generate(text, **FIXED_LENGTH).token_ids) for text in texts)
    return tokens / (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="files with one text on each line")
    parser.add_argument("--sentences", type=int, default=6, help="how many of the lines to time")
    arguments = parser.parse_args()
    lines = [line for path in arguments.texts for line in read_lines(path)]
    rows = []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_checkpoint(scratch / "checkpoint", MT5_SMALL | _IDS)
        (scratch / "texts.txt").write_text("\n".join(lines), encoding="utf-8")
        options = {"tokenizer": "FacebookAI/xlm-roberta-base", "with_tokenizer": True, "check": False}
        for label, trim_to in (("Trimmed", scratch / "texts.txt"), ("Whole", None)):
            folder = seq2onnx.export(
                scratch / "checkpoint", scratch / label, "int8", trim_to=trim_to, **options, **FIXED_LENGTH
            )
            file, texts = folder / "text_model.onnx", evenly_spaced(lines, arguments.sentences)
            rates = [f"{tokens_per_cpu_second(path, texts):.0f}" for path in (folder, file)]
            tokens = Manifest.read(folder).shapes.target_vocabulary
            rows.append([label, f"{tokens:,}", f"{file.stat().st_size / 1e6:.1f}", *rates])
            conversions.log(str(rows[-1]))
            shutil.rmtree(folder)
    print(markdown(_COLUMNS, rows[::-1]))


if __name__ == "__main__":
    main()

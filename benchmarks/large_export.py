"""Export a random checkpoint of MADLAD-400 3B's shape (11.8 GB), self-check included, and generate from it.

Needs 26 GB of disk, freed at the end. Exits with 1 when an export needs 4 GB of private memory.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from benchmarks import conversions
from benchmarks.commands import SEQ2ONNX, measure
from benchmarks.random_checkpoint import MADLAD_3B, write_checkpoint
from benchmarks.report import markdown
from seq2onnx.formats.manifest import PRECISIONS

_COLUMNS = (
    "Precision",
    "Export seconds",
    "Peak private MB",
    "MB on disk",
    "Tokens",
    "Seconds to load and generate",
)
_LIMIT_MEGABYTES = 4000
_GENERATE = ["How old are you?", "--json", "--min-new-tokens", "8", "--max-new-tokens", "8"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["fp32", "int8"])
    parser.add_argument("--layers", type=int, default=MADLAD_3B["num_layers"], help="fewer for a quick try")
    parser.add_argument("--vocabulary", type=int, default=MADLAD_3B["vocab_size"], help="at least 32100")
    conversions.add_work_argument(parser)
    arguments = parser.parse_args()
    config = MADLAD_3B | dict.fromkeys(["num_layers", "num_decoder_layers"], arguments.layers)
    config["vocab_size"] = arguments.vocabulary

    rows, passed = [], True
    arguments.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
        checkpoint, folder = Path(scratch, "checkpoint"), Path(scratch, "export")
        write_checkpoint(checkpoint, config, embedding="decoder.embed_tokens.weight")
        conversions.log(f"The checkpoint has {conversions.megabytes(checkpoint):,.0f} MB")
        for precision in arguments.precisions:
            export = measure([*SEQ2ONNX, "export", checkpoint, folder, "--precision", precision])
            conversions.log(
                f"{export.output}\n{export.seconds:.0f} s, {export.private_megabytes:,.0f} MB private"
            )
            answer = measure([*SEQ2ONNX, "generate", folder, *_GENERATE])
            tokens = len(json.loads(answer.output)["token_ids"])
            figures = (
                export.seconds,
                export.private_megabytes,
                conversions.megabytes(folder),
                tokens,
                answer.seconds,
            )
            rows.append([precision, *(f"{figure:,.0f}" for figure in figures)])
            passed &= export.private_megabytes < _LIMIT_MEGABYTES
            shutil.rmtree(folder)
    print(markdown(_COLUMNS, rows))
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()

"""Implements `seq2onnx evaluate`, which compares a model's precisions on the user's own data."""

import json
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from seq2onnx.cli import files
from seq2onnx.cli.flags import ModelFlags, flag, with_generation_flags
from seq2onnx.cli.terminal import ProgressBars, warn
from seq2onnx.errors import Seq2OnnxError
from seq2onnx.runtime.notices import cut_outputs

_HEADER = ("Precision", "BLEU", "chrF", "Exact match", "Agreement", "Tokens/s", "Size")


@dataclass(frozen=True)
class PrecisionsFlags(ModelFlags):
    """The flags that choose a model and several of its precisions."""

    precision: Annotated[
        list[str] | None, flag("NAME", "Repeat it for each. Default: all of an export's, or fp32 and int8.")
    ] = None  # type: ignore[assignment]


@with_generation_flags(without=["num_return_sequences"])
def evaluate(
    model: PrecisionsFlags,
    input: Annotated[Path, flag("FILE", "A .csv, .tsv, .xlsx, .parquet, .jsonl or text file.")],
    reference: Annotated[
        str, flag("NAME", "The column of expected outputs, or a text file's parallel file.")
    ],
    column: files.Column = None,
    as_json: Annotated[bool, flag(None, "Print the figures as JSON.", "--json")] = False,
    encoding: files.Encoding = None,
    quoting: files.Quoting = None,
    sheet: files.SheetName = None,
    **options: Any,
) -> None:
    """Compare the quality, speed and size of a model's precisions.

    Example: seq2onnx evaluate marian-onnx --input pairs.tsv --column en --reference de
    """
    if not find_spec("sacrebleu"):
        raise Seq2OnnxError("evaluate needs sacrebleu. Run: pip install 'seq2onnx[evaluate]'")
    from seq2onnx.jobs import evaluation

    pairs = evaluation.read_pairs(input, column, reference, encoding, quoting, sheet)
    choice = replace(model.choice(), precision=None)
    with ProgressBars() as progress:
        rows = list(evaluation.evaluate(choice, model.precision or [], pairs, options, progress))
    if as_json:
        print(json.dumps({"inputs": len(pairs), "precisions": list(map(asdict, rows))}, indent=2))
    else:
        print("".join(f"{name:>13}" for name in _HEADER))
        for row in rows:
            scores = f"{row.bleu:.1f}", f"{row.chrf:.1f}", f"{row.exact_match:.1f}%", f"{row.agreement:.1f}%"
            costs = f"{row.tokens_per_second:,.0f}", f"{row.megabytes:,.1f} MB"
            print("".join(f"{cell:>13}" for cell in (row.precision, *scores, *costs)))
        print(
            f"\nInputs: {len(pairs):,}. Agreement is with {rows[0].precision}. BLEU: {rows[0].bleu_signature}"
        )
    if cut := max(row.cut_outputs for row in rows):
        warn(f"{cut_outputs(cut, len(pairs))} Raise --max-new-tokens to get the rest.")

"""Implements `seq2onnx verify`, which checks an export."""

from pathlib import Path
from typing import Annotated

import typer

from seq2onnx.cli.flags import Subfolder, TokenizerName, Variant, flag
from seq2onnx.cli.terminal import ProgressBars
from seq2onnx.errors import OptionError
from seq2onnx.formats.textfiles import read_texts


def verify(
    folder: Annotated[
        str,
        typer.Argument(
            metavar="FOLDER",
            help="An export, ours or another tool's, or a single file of ours: a path or a Hub id.",
        ),
    ],
    against: Annotated[
        str | None, flag("CHECKPOINT", "Compare with this source: a Hub id or a folder.")
    ] = None,
    input_path: Annotated[Path | None, flag("FILE", "Your own texts, one per line.", "--input")] = None,
    as_json: Annotated[bool, flag(None, "Print the report as JSON.", "--json")] = False,
    max_new_tokens: Annotated[int, flag("N", "Most tokens to compare for each text.", min=1)] = 32,
    revision: Annotated[
        str | None,
        flag("NAME", "The source's Hub revision. Default: the one that was exported.", panel="Model"),
    ] = None,
    subfolder: Subfolder = None,
    variant: Variant = None,
    tokenizer: TokenizerName = None,
    threads: Annotated[int | None, flag("N", "Cores to use. Default: all.", min=1)] = None,
    device: Annotated[
        str, flag("NAME", "With cuda or cuda:N, also run there and compare with the CPU.")
    ] = "cpu",
) -> None:
    """Check an export's files and run all its graphs.

    The exit status is 1 if a check fails.

    Example: seq2onnx verify t5-onnx --against google-t5/t5-small
    """
    for name, value in {"--revision": revision, "--subfolder": subfolder, "--variant": variant}.items():
        if value and against is None:
            raise OptionError(f"{name} belongs to the source. Name the source with --against.")
    texts = None if input_path is None else read_texts(input_path, "to compare on")

    from seq2onnx.verify import run

    with ProgressBars() as progress:
        report = run.verify(
            folder,
            against,
            texts=texts,
            new_tokens=max_new_tokens,
            revision=revision,
            subfolder=subfolder,
            variant=variant,
            tokenizer=tokenizer,
            threads=threads,
            device=device,
            progress=progress,
        )
    print(report.as_json() if as_json else report.as_text(), flush=True)
    if not report.passed:
        raise typer.Exit(1)

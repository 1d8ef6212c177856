"""`seq2onnx verify`."""

from pathlib import Path
from typing import Annotated

import typer

from seq2onnx.cli.flags import Subfolder, TokenizerName, Variant
from seq2onnx.cli.terminal import ProgressBars
from seq2onnx.errors import InputError, OptionError
from seq2onnx.formats.textfiles import read_lines


def verify(
    folder: Annotated[
        str,
        typer.Argument(
            metavar="FOLDER",
            help="An export, ours or another tool's, or a single file of ours: a path or a Hub id.",
        ),
    ],
    against: Annotated[
        str | None, typer.Option(metavar="CHECKPOINT", help="Compare with this source: a Hub id or a folder.")
    ] = None,
    input_path: Annotated[
        Path | None, typer.Option("--input", metavar="FILE", help="Your own texts, one per line.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    max_new_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, help="Most tokens to compare for each text.")
    ] = 32,
    revision: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The source's Hub revision. Default: the one that was exported."),
    ] = None,
    subfolder: Subfolder = None,
    variant: Variant = None,
    tokenizer: TokenizerName = None,
    threads: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Cores to use. Default: all.")
    ] = None,
) -> None:
    """Check an export's files and run all its graphs. The exit status is 1 if a check fails.

    Example: seq2onnx verify t5-onnx --against google-t5/t5-small
    """
    for flag, value in {"--revision": revision, "--subfolder": subfolder, "--variant": variant}.items():
        if value and against is None:
            raise OptionError(f"{flag} belongs to the source. Name the source with --against.")
    texts = None if input_path is None else _read_texts(input_path)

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
            progress=progress,
        )
    print(report.as_json() if as_json else report.as_text(), flush=True)
    if not report.passed:
        raise typer.Exit(1)


def _read_texts(path: Path) -> list[str]:
    texts = [line for line in read_lines(path.expanduser()) if line.strip()]
    if not texts:
        raise InputError(f"{path} has no text. Give it typical inputs, one per line.")
    return texts

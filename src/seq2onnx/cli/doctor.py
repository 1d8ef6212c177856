"""`seq2onnx doctor`."""

import json
from typing import Annotated

import typer

from seq2onnx.cli.flags import Revision, TokenizerName


def doctor(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A folder, an ONNX file or a Hub id.")],
    precision: Annotated[
        str | None, typer.Option(metavar="NAME", help="Examine only fp32, fp16, int8 or int4.")
    ] = None,
    checkpoint: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="The model that was exported, to name in the mending commands."),
    ] = None,
    tokenizer: TokenizerName = None,
    revision: Revision = None,
    generate: Annotated[
        bool | None,
        typer.Option("--generate/--no-generate", help="Run a short generation. Default: up to 2 GB."),
    ] = None,
    text: Annotated[str | None, typer.Option("--text", help="The input for that generation.")] = None,
    tgt_lang: Annotated[
        str | None, typer.Option(metavar="CODE", help="Its target language, if the model needs one.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Say what some ONNX files are, which runtimes they work in, and how to mend them.

    Exits with 1 if they would fail, or give wrong text, in a runtime that they were made for.

    Example: seq2onnx doctor flan-t5-small-onnx
    """
    from seq2onnx.doctor import rendering
    from seq2onnx.doctor.api import diagnose
    from seq2onnx.doctor.trial import DEFAULT_TEXT, Trial

    report = diagnose(
        path,
        precision,
        revision=revision,
        tokenizer=tokenizer,
        checkpoint=checkpoint,
        generate=generate,
        trial=Trial(text or DEFAULT_TEXT, tgt_lang),
    )
    if as_json:
        print(json.dumps(rendering.as_json(report), ensure_ascii=False, indent=2), flush=True)
    else:
        print(rendering.as_text(report), flush=True)
    if report.problems:
        raise typer.Exit(1)

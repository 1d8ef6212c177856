"""Implements `seq2onnx doctor`, which diagnoses ONNX files."""

from typing import Annotated

import typer

from seq2onnx.cli.flags import Revision, TokenizerName, flag


def doctor(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A folder, an ONNX file or a Hub id.")],
    precision: Annotated[str | None, flag("NAME", "Examine only fp32, fp16, int8 or int4.")] = None,
    checkpoint: Annotated[
        str | None, flag("MODEL", "The model that was exported, to name in the mending commands.")
    ] = None,
    tokenizer: TokenizerName = None,
    revision: Revision = None,
    generate: Annotated[bool | None, flag(None, "Run a short generation. Default: up to 2 GB.")] = None,
    text: Annotated[str | None, flag("TEXT", "The input for that generation.", "--text")] = None,
    tgt_lang: Annotated[str | None, flag("CODE", "Its target language, if the model needs one.")] = None,
    as_json: Annotated[bool, flag(None, "Print the report as JSON.", "--json")] = False,
) -> None:
    """Say why ONNX files fail, and how to mend them.

    The report says what the files are and which runtimes they work in. The exit status is 1 if they would
    fail, or give wrong text, in a runtime that they were made for.

    Example: seq2onnx doctor flan-t5-small-onnx
    """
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
    print(report.as_json() if as_json else report.as_text(), flush=True)
    if report.problems:
        raise typer.Exit(1)

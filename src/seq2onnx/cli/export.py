"""Implements `seq2onnx export`, which also accepts optimum-cli's flags."""

import gc
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from seq2onnx.cli.flags import (
    Revision,
    Subfolder,
    Threads,
    TokenizerName,
    Variant,
    flag,
    with_generation_flags,
)
from seq2onnx.cli.terminal import ProgressBars, say
from seq2onnx.errors import OptionError
from seq2onnx.verify.limits import verdict

_TASKS = (
    "auto",
    "text2text-generation",
    "seq2seq-lm",
    "translation",
    "summarization",
    "text-classification",
    "zero-shot-classification",
)
_optimum = partial(flag, panel="Accepted for optimum-cli scripts")


@with_generation_flags(without=["task"])
def export(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL OUT",
            help="A Hub id or checkpoint folder, then a new or empty folder or an export to replace.",
        ),
    ],
    precision: Annotated[
        list[str] | None,
        flag(
            "NAME", "fp32 (the default), fp16, int8 or int4. Repeat it for several: the first is the default."
        ),
    ] = None,
    single_file: Annotated[
        bool, flag(None, "Add model.onnx, with the whole decoding loop in one graph.", "--single-file")
    ] = False,
    with_tokenizer: Annotated[
        bool, flag(None, "Add text_model.onnx: tokenizer and loop, from UTF-8 to UTF-8.", "--with-tokenizer")
    ] = False,
    required_inputs: Annotated[
        bool, flag(None, "Let JavaScript set length and beams in those two files.", "--required-inputs")
    ] = False,
    calibration: Annotated[
        Path | None,
        flag(
            "FILE", "Typical inputs to tune quantization on, one per line. A tab and its output may follow."
        ),
    ] = None,
    shortlist: Annotated[
        bool,
        flag(None, "Give int8 and int4 a faster, lossy output head, fitted on --calibration.", "--shortlist"),
    ] = False,
    trim_to: Annotated[
        Path | None, flag("FILE", "Keep only the tokens that these inputs and outputs need.")
    ] = None,
    trim_to_scripts: Annotated[
        list[str] | None, flag("NAMES", "Keep only the tokens of these scripts, such as Latin,Cyrillic.")
    ] = None,
    no_check: Annotated[
        bool, flag(None, "Skip comparing the graphs with the checkpoint.", "--no-check")
    ] = False,
    threads: Threads = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    variant: Variant = None,
    tokenizer: TokenizerName = None,
    model: Annotated[str | None, _optimum("NAME", "The same as MODEL.", "--model", "-m")] = None,
    task: Annotated[str | None, _optimum("NAME", "Not needed: the checkpoint decides.")] = None,
    optimize: Annotated[str | None, _optimum("NAME", "Not needed. O4 means --precision fp16.")] = None,
    dtype: Annotated[str | None, _optimum("NAME", "The same as --precision.")] = None,
    device: Annotated[str | None, _optimum("NAME", "Not needed: one export serves every device.")] = None,
    monolith: Annotated[bool, _optimum(None, "The same as --single-file.", "--monolith")] = False,
    **generation: Any,
) -> None:
    """Export a model to a folder of ONNX files.

    The model is a checkpoint, a CTranslate2 model or an Argos package.

    The folder runs in seq2onnx, Optimum, transformers.js and ONNX Runtime. Generation flags set the defaults
    that it stores.

    Example: seq2onnx export google-t5/t5-small t5 --precision int8 --precision fp32
    """
    paths = [model, *paths] if model else paths
    if len(paths) != 2:
        raise OptionError("Name one model and one output folder: seq2onnx export MODEL OUT")
    lists = [*(precision or []), *([dtype] if dtype else [])]
    named = [name for names in lists for name in names.split(",")]
    _explain_optimum_flags(task, device, monolith)
    precisions = _precisions_for(optimize, named)

    # The collector would spend half a second, now and at exit, on the lasting objects of these imports.
    gc.disable()
    try:
        from seq2onnx.exporting.api import export as export_folder
    finally:
        gc.freeze()
        gc.enable()

    with ProgressBars() as progress:
        folder = export_folder(
            paths[0],
            paths[1],
            precisions,
            revision=revision,
            subfolder=subfolder,
            variant=variant,
            tokenizer=tokenizer,
            single_file=single_file or monolith,
            with_tokenizer=with_tokenizer,
            required_inputs=required_inputs,
            calibration=calibration,
            shortlist=shortlist,
            trim_to=trim_to,
            trim_to_scripts=trim_to_scripts or None,
            check=not no_check,
            threads=threads,
            progress=progress,
            **generation,
        )
    _report(folder)


def _explain_optimum_flags(task: str | None, device: str | None, monolith: bool) -> None:
    if task is not None:
        if task.removesuffix("-with-past") not in _TASKS:
            raise OptionError(
                f"seq2onnx exports models to generate or classify text, not for {task}. Leave out --task."
            )
        say("Note: --task is not needed: the checkpoint decides, and a generating model gets a cache.")
    if device is not None:
        say("Note: --device is not needed: one export serves every device, and you choose when you run it.")
    if monolith:
        say(
            "Note: --monolith is --single-file here: model.onnx holds the whole loop and returns `sequences`."
        )


def _precisions_for(optimize: str | None, named: list[str]) -> list[str]:
    """Return the precisions to export, given the named ones and optimum-cli's --optimize."""
    if optimize is None:
        return named or ["fp32"]
    if optimize.upper() not in ("O1", "O2", "O3", "O4"):
        raise OptionError(f"--optimize takes O1, O2, O3 or O4, not {optimize!r}. You can leave it out.")
    if optimize.upper() == "O4" and not named:
        say("Note: --optimize O4 is --precision fp16 here: the graphs are always fused.")
        return ["fp16"]
    say("Note: --optimize is not needed: the graphs are always fused.")
    return named or ["fp32"]


def _report(folder: Path) -> None:
    from seq2onnx.formats.manifest import Manifest
    from seq2onnx.formats.trimming import Trimming

    manifest = Manifest.read(folder)
    for precision in manifest.precisions:
        print(f"{precision}: {verdict(precision, manifest.checks.get(precision))}")
    if trimming := Trimming.read(folder):
        print(trimming.summary())
    megabytes = sum(record.size for record in manifest.files.values()) / 1e6
    print(f"Exported {manifest.source} to {folder} ({megabytes:,.1f} MB)", flush=True)

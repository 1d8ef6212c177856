"""Defines `seq2onnx.export`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from threadpoolctl import threadpool_limits

from seq2onnx.convert import samples
from seq2onnx.convert.checkpoint import open_checkpoint
from seq2onnx.convert.ctranslate2 import ImportedModel, is_ctranslate2
from seq2onnx.convert.families import build_spec
from seq2onnx.convert.shortlist import SHORTLIST_PRECISIONS, ShortlistTexts
from seq2onnx.convert.single_files import Wanted
from seq2onnx.convert.trim import TrimTo, parse_scripts
from seq2onnx.convert.write import Progress
from seq2onnx.errors import ExportError, InputError, OptionError, notify
from seq2onnx.exporting.build import Recipe, build
from seq2onnx.exporting.in_memory import Saveable, is_name, save_model, save_tokenizer
from seq2onnx.exporting.publish import check_replaceable, publish, staging
from seq2onnx.formats.manifest import MANIFEST_NAME, parse_precisions
from seq2onnx.formats.textfiles import read_texts
from seq2onnx.options.generation import OURS, options_with
from seq2onnx.options.generation import convert as convert_option
from seq2onnx.runtime.cores import check_threads, thread_count
from seq2onnx.sources.disks import check_path
from seq2onnx.sources.hub import Source, locate
from seq2onnx.sources.location import Location


def export(
    model: str | Path | Saveable,
    output: str | Path,
    precision: str | Sequence[str] = "fp32",
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    tokenizer: str | Path | Saveable | None = None,
    single_file: bool = False,
    with_tokenizer: bool = False,
    required_inputs: bool = False,
    calibration: str | Path | None = None,
    shortlist: bool = False,
    trim_to: str | Path | None = None,
    trim_to_scripts: str | Sequence[str] | None = None,
    check: bool = True,
    threads: int | None = None,
    progress: Progress | None = None,
    **generation: Any,
) -> Path:
    """Export a checkpoint to the folder `output`, and return that folder's absolute path.

    Args:
        model: A Hub id or a folder with a checkpoint or a CTranslate2 model, an Argos package, or a
            Transformers or PEFT model in memory.
        output: A new or empty folder, or an earlier export, which is replaced. Files added to it are kept.
        precision: "fp32", "fp16", "int8" or "int4", or a list of them whose first is the default.
        revision: A branch, tag or commit on the Hub.
        subfolder: The folder inside `model` that holds the checkpoint.
        variant: Which weights to read: "fp16" for `model.fp16.safetensors`, or "last" for `last.ckpt`.
        tokenizer: A Hub id, a folder or a Transformers tokenizer, in place of the checkpoint's own.
        single_file: Also write `model.onnx`, with the whole decoding loop in one graph.
        with_tokenizer: Also write `text_model.onnx`: the same with its tokenizer, from UTF-8 to UTF-8.
        required_inputs: Give those two required inputs for length, beams and so on, as JavaScript needs.
        calibration: A text file of typical inputs, one per line, to tune quantization on.
        shortlist: Give int8 and int4 a faster, lossy output head, fitted on the calibration text's outputs.
        trim_to: A text file of typical inputs and outputs. Only the tokens that they need are kept.
        trim_to_scripts: Unicode scripts such as "Latin,Cyrillic", all of whose tokens are kept.
        check: Compare the graphs with the checkpoint before publishing them.
        threads: The most cores to compute on. NumPy's whole process is held to it until the export ends.
        progress: Called with a label, the work done and the total.
        generation: `GenerationOptions` fields, which become the folder's defaults.
    """
    folder = Path(output).expanduser().resolve()
    check_path(folder, "Name another folder for the output.")
    precisions = parse_precisions(precision)
    check_threads(threads)
    if required_inputs and not (single_file or with_tokenizer):
        raise OptionError.naming(
            "`required_inputs` applies to model.onnx and text_model.onnx only. "
            "Add `single_file` or `with_tokenizer`."
        )
    defaults = _stored_defaults(generation)
    if revision is not None and not is_name(model):
        raise OptionError("revision applies to a Hub id, not to a model in memory. Leave it out.")
    if (subfolder or variant) and not is_name(model):
        raise OptionError("subfolder and variant choose files, and this model is in memory. Leave them out.")
    if isinstance(model, str | Path) and Path(model).expanduser().resolve() == folder and folder.exists():
        raise ExportError(f"{folder} is the model being exported. Name another folder for the output.")
    check_replaceable(folder)
    texts = None if calibration is None else _read_calibration(Path(calibration), precisions)
    shortlist_texts = _shortlist_texts(texts, precisions) if shortlist else None
    kept = _read_trim_to(trim_to, trim_to_scripts)
    with ExitStack() as temporary:
        checkpoint, vocabulary = _on_disk(model, tokenizer, temporary)
        recipe = Recipe(
            precisions=precisions,
            single_files=Wanted(single_file, with_tokenizer, required_inputs),
            calibration=texts,
            shortlist=shortlist_texts,
            trim_to=kept,
            tokenizer=None if vocabulary is None else locate(vocabulary),
            check=check,
            generation=defaults,
            threads=threads and thread_count(threads),
        )
        export_source(locate(checkpoint, revision).select(subfolder, variant), folder, recipe, progress)
    return folder


def export_source(
    source: Source, folder: Path, recipe: Recipe, progress: Progress | None, *, reuse: bool = False
) -> None:
    """Export a checkpoint that has been located, and put the result in place as `folder`.

    With `reuse`, an export that another process has finished in the meantime is left as it is.
    """
    if Location(source).kind == "export":
        raise ExportError(f"{source.name} is already an export. Name the checkpoint that it was made from.")
    if is_ctranslate2(source):
        imported = ImportedModel(source)
        checkpoint, spec = imported.as_checkpoint(recipe.tokenizer), imported.spec
        recipe = replace(recipe, tokenizer=None)
        imported.explain(checkpoint)
    else:
        checkpoint = open_checkpoint(source)
        spec = build_spec(checkpoint)
    with staging(folder) as new:
        if not (reuse and (folder / MANIFEST_NAME).exists()):
            with threadpool_limits(recipe.threads, user_api="blas"):
                build(new, source, checkpoint, spec, recipe, progress)
            publish(new, folder)


def _on_disk(model: Any, tokenizer: Any, temporary: ExitStack) -> tuple[str | Path, str | Path | None]:
    """Return a Hub id or path for a model and its tokenizer. One in memory is saved in a temporary folder.

    That folder lasts until `temporary` closes.
    """
    if is_name(model) and (tokenizer is None or is_name(tokenizer)):
        return model, tokenizer
    directory = TemporaryDirectory(prefix="seq2onnx-", ignore_cleanup_errors=True)
    scratch = Path(temporary.enter_context(directory))
    tokenizer = tokenizer if is_name(tokenizer) else save_tokenizer(tokenizer, scratch)
    return model if is_name(model) else save_model(model, scratch), tokenizer


def _stored_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    """Convert options to the values that generation_config.json holds. None removes a checkpoint's own."""
    if "task" in generation:
        raise OptionError("A folder keeps the presets of every task. Pass task when you generate.")
    stored = {}
    for name, given in generation.items():
        value = convert_option(name, given)
        if name.endswith("_token_id") and isinstance(value, tuple) and len(value) == 1:
            value = value[0]
        stored[name] = None if given is None or value == () else json.loads(json.dumps(value))
    if private := [name for name in options_with(OURS) if stored.get(name) is not None]:
        notify(f"Optimum and transformers.js will not apply these defaults: {', '.join(private)}.")
    return stored


def _read_trim_to(path: str | Path | None, scripts: str | Sequence[str] | None) -> TrimTo | None:
    if path is None and scripts is None:
        return None
    lines = [] if path is None else _read_texts(Path(path), "to trim to")
    # As for calibration, a tab may part an input from its output. It may also be in the text.
    texts = [text for line in lines for text in dict.fromkeys([line, *line.split("\t")])]
    return TrimTo(texts, frozenset() if scripts is None else parse_scripts(scripts))


def _read_texts(path: Path, purpose: str) -> list[str]:
    if path.suffix.lower() in (".csv", ".json", ".jsonl"):
        raise InputError(
            f"{path} would be read as plain lines. Save its inputs as a .txt file, one per line."
        )
    return read_texts(path, purpose)


def _shortlist_texts(lines: list[str] | None, precisions: list[str]) -> ShortlistTexts:
    """Choose the pairs for a shortlist: the calibration lines that give an output, or the built-in ones."""
    if not set(precisions) & set(SHORTLIST_PRECISIONS):
        raise OptionError.naming("`shortlist` applies to int8 and int4 only. Add one of them to `precision`.")
    if lines is None:
        notify(
            "The shortlist is fitted on the built-in texts. It misses fewer tokens if --calibration gives "
            "a few dozen of your own inputs, each with a tab and its output."
        )
        return ShortlistTexts()
    parted = (line.partition("\t") for line in lines)
    if not (pairs := [(source, output) for source, _, output in parted if output.strip()]):
        raise InputError(
            "A shortlist is fitted on outputs, and the calibration file has none. "
            "Follow each input with a tab and its output."
        )
    if len(pairs) < len(lines):
        notify(
            f"Only {len(pairs):,} of {len(lines):,} calibration lines give the output that a shortlist needs."
        )
    return ShortlistTexts.split(pairs)


def _read_calibration(path: Path, precisions: list[str]) -> list[str]:
    texts = _read_texts(path, "to calibrate on")
    if precisions == ["fp32"]:
        notify(f"{path} is not used: fp32 is not calibrated.")
    elif len(texts) < len(samples.CALIBRATION):
        notify(
            f"{path} has only {len(texts)} of the {len(samples.CALIBRATION)} or more texts that "
            "calibration needs, so it may do worse than the built-in text. Give it a few dozen lines."
        )
    return texts

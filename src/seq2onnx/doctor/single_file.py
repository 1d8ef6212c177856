"""The diagnosis of one of our single files."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator

from seq2onnx.doctor.mending import UNKNOWN_CHECKPOINT
from seq2onnx.doctor.report import Diagnosis, Effect, FileSummary, Finding, Runtime, Sample, everywhere
from seq2onnx.doctor.trial import Trial
from seq2onnx.errors import FolderError, InputError, OptionError, TokenizerError
from seq2onnx.runtime.cores import usable_cores
from seq2onnx.runtime.foreign.data_files import data_names
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.single_file import SingleFileLocation, SingleFileRunner
from seq2onnx.sources.hub import Source

_NEW_TOKENS = 20
_FOR_OTHERS = Finding(
    "whole-loop",
    "The file holds the whole decoding loop. Optimum and transformers.js run the loop themselves, so give "
    "them the exported folder.",
    dict.fromkeys((Runtime.OPTIMUM, Runtime.TRANSFORMERS_JS), Effect.FAILS),
    None,
)


def diagnose_standalone(
    file: SingleFileLocation, supplier: Source | None, checkpoint: str | None, most_bytes: float, trial: Trial
) -> Diagnosis:
    """A file of more than `most_bytes` is not run."""
    record, mend = file.record, _export_again(file, checkpoint)
    findings, files, skipped, sample = [_FOR_OTHERS], [], [], None
    try:
        size = file.graph.outline.total_bytes
        files.append(FileSummary(file.name, file.graph.role.value, record.precision, size))
        data_names(file.location, file.graph)
        findings += _check_javascript(file, f"{mend} --required-inputs")
        if size <= most_bytes:
            sample = _try_out(file, supplier, trial)
        elif most_bytes:
            skipped.append(f"No text was generated, as that loads {size / 1e9:.1f} GB. Ask with --generate.")
    except (InputError, OptionError, TokenizerError) as error:
        skipped.append(f"No text was generated. {error}")
    except FolderError as error:
        findings.append(Finding("damaged-export", str(error), everywhere(Effect.FAILS), mend))
    carried = "text" if record.with_tokenizer else "token ids"
    kind = f"seq2onnx single file of {record.source}, with {carried} in and out"
    return Diagnosis(
        file.location.label, kind, files, {Runtime.SEQ2ONNX, Runtime.ONNX_RUNTIME}, findings, sample, skipped
    )


def _check_javascript(file: SingleFileLocation, mend: str) -> Iterator[Finding]:
    if not file.record.with_tokenizer and "num_beams" not in file.graph.outline.inputs:
        cause = "JavaScript cannot set its optional inputs: Node ignores them, and the web build throws."
        yield Finding("optional-inputs", cause, {Runtime.ONNX_RUNTIME: Effect.CAVEAT}, mend)


def _try_out(file: SingleFileLocation, supplier: Source | None, trial: Trial) -> Sample:
    tokenizer = None if file.record.with_tokenizer else file.tokenizer(supplier)
    runner = SingleFileRunner(file, SessionSettings(usable_cores()), tokenizer)
    short = {"max_new_tokens": max(_NEW_TOKENS, runner.defaults.length_limits()[0])}
    given = (short if "max_new_tokens" in runner.settable else {}) | (
        {"tgt_lang": trial.tgt_lang} if trial.tgt_lang else {}
    )
    text = trial.text.removeprefix(runner.defaults.prefix)
    (answer,) = runner.answers([text], runner.settings(given))
    if not math.isfinite(answer.score):
        raise FolderError("The scores are not finite, so the file's weights are damaged.")
    return Sample(text, answer.text)


def _export_again(file: SingleFileLocation, checkpoint: str | None) -> str:
    record = file.record
    source = checkpoint or (record.source if record.revision else UNKNOWN_CHECKPOINT)
    flag = "--with-tokenizer" if record.with_tokenizer else "--single-file"
    return shlex.join(["seq2onnx", "export", source, "mended", "--precision", record.precision, flag])

"""Checks on one of our single files, without the step graphs that its folder has."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from seq2onnx.convert import samples
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.single_file import Answer, SingleFileLocation, SingleFileRunner
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.verify.files import check_hashes
from seq2onnx.verify.limits import LOOP_TOLERANCES, NEAR_TIES
from seq2onnx.verify.measures import Reference
from seq2onnx.verify.replay import Generated, replay_error
from seq2onnx.verify.report import CheckResult
from seq2onnx.verify.text_model import TextModel

_BATCH_SIZE = 8


def check_standalone(
    file: SingleFileLocation,
    session: SessionSettings,
    tokenizer: Tokenizer | None,
    reference: Reference | None,
    texts: list[str] | None,
    new_tokens: int,
) -> Iterator[CheckResult]:
    subject, path = f"{file.record.precision} {file.name}", file.fetch()
    if file.manifest:
        own = {name: record for name, record in file.manifest.files.items() if name.startswith(file.name)}
        yield check_hashes(path.parent, replace(file.manifest, files=own))
    texts = texts or [source for source, _ in samples.CHECK]
    if file.record.with_tokenizer and tokenizer:
        yield from TextModel(path, session, tokenizer).check_tokenizer(subject, texts)
    runner = SingleFileRunner(file, session, tokenizer)
    settings = _settings(runner, new_tokens)
    alone = [answer for text in texts for answer in runner.answers([text], settings)]
    together = runner.answers(texts[:_BATCH_SIZE], settings)
    yield _check_padding(subject, list(zip(alone, together, strict=False)), file.record.precision)
    if reference:
        outputs = [Generated(each.source, each.sequence, each.score, settings) for each in alone]
        errors = [replay_error(each, reference.logits(each.source, each.tokens[:-1])) for each in outputs]
        yield _judged(subject, f"outputs against {reference.name}", errors, NEAR_TIES[file.record.precision])


def _settings(runner: SingleFileRunner, new_tokens: int) -> DecodingSettings:
    options = runner.defaults
    if "max_new_tokens" in runner.settable:
        options = replace(options, max_new_tokens=new_tokens)
    if "tgt_lang" in runner.settable and options.tgt_lang is None and runner.file.record.languages:
        options = replace(options, tgt_lang=runner.file.record.languages[0])
    if runner.tokenizer:
        options = runner.tokenizer.apply_target_language(options)
    return DecodingSettings(replace(options, do_sample=False, num_return_sequences=1), runner.limits)


def _check_padding(subject: str, pairs: list[tuple[Answer, Answer]], precision: str) -> CheckResult:
    """Rounding may take the other of two tied tokens, which parts two outputs. But not for every text."""
    same = [(alone, padded) for alone, padded in pairs if alone.sequence == padded.sequence]
    errors = [
        abs(alone.score - padded.score) / max(len(alone.sequence), -alone.score) for alone, padded in same
    ]
    result = _judged(subject, "padding", errors or [np.inf], LOOP_TOLERANCES[precision])
    return replace(
        result, summary=f"{len(same)} of {len(pairs)} outputs the same in a batch, {result.summary}"
    )


def _judged(subject: str, check: str, errors: list[float], limit: float) -> CheckResult:
    error = float(np.max(errors))  # which keeps a NaN
    summary = f"largest error per token {error:.2g} (limit {limit:g})"
    return CheckResult(
        subject, check, error <= limit, summary, {"largest_error": error, "error_limit": limit}
    )

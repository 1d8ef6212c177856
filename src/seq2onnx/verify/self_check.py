"""Runs an export's self-check, which is a short run of verify's checks, against the NumPy forward pass."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from seq2onnx.convert import samples
from seq2onnx.convert.reference import Forward
from seq2onnx.convert.spec import Spec
from seq2onnx.convert.tensor import Floats
from seq2onnx.errors import CheckError, notify
from seq2onnx.formats.json_files import read_object
from seq2onnx.formats.manifest import Manifest
from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.cores import usable_cores
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.verify.cases import SAMPLE_TEXTS, Cases, stop_tokens
from seq2onnx.verify.classifier import classifier_logits, compare_logits
from seq2onnx.verify.limits import is_poor
from seq2onnx.verify.measures import Reference
from seq2onnx.verify.replay import judge_outputs
from seq2onnx.verify.report import Finding
from seq2onnx.verify.searches import check_searches
from seq2onnx.verify.shortlist import check_shortlist
from seq2onnx.verify.single_file import TokenModel
from seq2onnx.verify.steps import StepChecks
from seq2onnx.verify.subjects import StepGraphs, our_graphs
from seq2onnx.verify.text_model import check_text_model

_TOKENS, _CACHED_STEPS, _SINGLE_FILE_STEPS = 48, 4, 6
_SEARCHED_TOKENS = 4
_MOST_ENGINES = 3
# Larger weights are checked on one engine at a time, and the native engine's copy of them goes to disk, so
# that an export needs little memory.
_MOST_BYTES_IN_MEMORY = 1 << 29
_LOSSY_REMEDY = "Try --calibration with your own texts, or a higher precision."
_NOT_FINITE = "The checkpoint itself gives NaN or infinite scores. Its weights are damaged."
_OUR_FAULT = "This is a fault in seq2onnx: please report it with the model's config.json."


def check_export(
    spec: Spec,
    folder: Path,
    manifest: Manifest,
    tokenizer: Tokenizer,
    defaults: GenerationOptions,
    threads: int | None,
    held_out: samples.Pairs = (),
) -> dict[str, dict[str, float]]:
    """Check a new export against its checkpoint, and raise `CheckError` if they differ.

    Return each precision's error, such as its KL divergence, on its worst engine. The figures are rounded so
    that they do not vary between runs. `held_out` is inputs with their outputs, on which a low-rank output
    head is checked for the best tokens that it misses.
    """
    if spec.classifier:
        return _check_classifier(spec, folder, manifest, tokenizer, threads or usable_cores())
    sources, decoder_ids = samples.encode_pairs(tokenizer, defaults, samples.CHECK, manifest.shapes, _TOKENS)
    # Nothing reads the scores for a forced first token, and a model is free to make them erratic.
    unscored = int(defaults.forced_bos_token_id is not None)
    pairs = list(zip(sources, decoder_ids, strict=True))
    prompt, stops = decoder_ids[0][: 1 + unscored], stop_tokens(defaults, read_object(folder / "config.json"))
    searched = [min(sources, key=len)]
    cases = Cases(tokenizer, [], prompt, stops, 0, pairs, searched, _SEARCHED_TOKENS, _CACHED_STEPS, unscored)
    expected = Forward(spec).logits(sources, decoder_ids)
    if not all(np.isfinite(logits[unscored:]).all() for logits in expected):
        raise CheckError(_NOT_FINITE)

    def logits(source: list[int], decoder_ids: list[int]) -> Floats:
        return expected[pairs.index((source, decoder_ids))]

    reference = Reference("numpy", "the checkpoint", "", manifest.shapes.target_vocabulary, logits)
    check = partial(_check_graphs, cases=cases, reference=reference, defaults=defaults)
    cores, checks = threads or usable_cores(), {}
    for precision in manifest.precisions:
        size = sum((folder / name).stat().st_size for name in manifest.precisions[precision].data_files)
        is_small = size <= _MOST_BYTES_IN_MEMORY
        # The steps of a small model divide poorly among threads, so its engines run side by side instead,
        # unless the caller has limited the threads.
        side_by_side = is_small and threads is None and cores > 1
        share = max(1, cores // _MOST_ENGINES) if side_by_side else cores
        # Unpacked weights cost no memory, but int4's kernel would expand them again at every step.
        settings = SessionSettings(share, pack_weights=precision == "int4", keep_memory=is_small)
        subjects = our_graphs(folder, manifest, precision, settings, None if is_small else folder)
        with ThreadPoolExecutor(_MOST_ENGINES) as pool:
            engines = list(pool.map(check, subjects) if side_by_side else map(check, subjects))
        checks[precision] = _worst(precision, engines)
        if manifest.precisions[precision].shortlist:
            texts = samples.encode_pairs(tokenizer, defaults, held_out, manifest.shapes, _TOKENS)
            checks[precision] |= check_shortlist(subjects[-1], *texts, unscored)
    return checks


def _check_classifier(
    spec: Spec, folder: Path, manifest: Manifest, tokenizer: Tokenizer, threads: int
) -> dict[str, dict[str, float]]:
    """Compare a classifier's logits with its checkpoint's, on one engine at a time."""
    sources = samples.encode_for_classifier(tokenizer, samples.CHECK, manifest.shapes, _TOKENS)
    if not np.isfinite(expected := Forward(spec).classify(sources)).all():
        raise CheckError(_NOT_FINITE)
    checks = {}
    for precision in manifest.precisions:
        settings, engines = SessionSettings(threads, pack_weights=precision == "int4"), []
        remedy = _OUR_FAULT if precision == "fp32" else _LOSSY_REMEDY
        for graphs in our_graphs(folder, manifest, precision, settings, folder):
            finding = compare_logits("", precision, expected, classifier_logits(graphs, sources))
            _require(finding, f"{graphs.name} differ from the checkpoint", remedy)
            engines.append(finding.figures)
        checks[precision] = _worst(precision, engines)
    return checks


def _worst(precision: str, engines: list[dict[str, float]]) -> dict[str, float]:
    """Return the worst of the engines' figures for one precision, and warn if they are poor."""
    kl, top1 = max(each["kl"] for each in engines), min(each["top1_agreement"] for each in engines)
    figures = {"kl": round(kl, 5), "top1_agreement": round(top1, 3)}
    if is_poor(precision, figures):
        message = f"KL divergence {kl:.3f}, the same best token at {top1:.0%} of positions"
        notify(f"{precision} follows fp32 poorly ({message}). {_LOSSY_REMEDY}")
    return figures


def _check_graphs(
    graphs: StepGraphs, cases: Cases, reference: Reference, defaults: GenerationOptions
) -> dict[str, float]:
    """Run the self-check on one engine's graphs, and return how well they match the checkpoint."""
    engine, name, precision = graphs.open(), graphs.name, graphs.precision
    remedy = _OUR_FAULT if precision == "fp32" else _LOSSY_REMEDY
    steps = StepChecks(graphs, engine, cases, reference)
    if graphs.skips_steps:
        # fp32's limit holds for every token, so one text shows a fault. The others' are for a mean over all.
        compared = steps.compare(cases.lengths[:1] if precision == "fp32" else cases.lengths)
    else:
        cached, padded, forked, compared = steps.run()
        _require(cached, f"{name} change their output with a cache", remedy)
        _require(padded, f"{name} change their output with padding", remedy)
        _require(forked, f"{name} change their output when a beam forks", remedy)
    _require(compared, f"{name} differ from the checkpoint", remedy)
    for finding in [] if graphs.skips_searches else check_searches(graphs, engine, cases):
        _require(finding, f"{name} fail the check of {finding.check}", remedy)
    if graphs.single_file:
        model, outputs = TokenModel(graphs, engine, cases.tokenizer, defaults), []
        sources = [source for source, _ in cases.lengths]
        for batch, beams in ((sources[-1:], 1), (sources, 1), (sources, 2)):
            outputs += model.generate(batch, beams, _SINGLE_FILE_STEPS)
        finding = judge_outputs("", outputs, engine, precision)
        _require(finding, f"{precision} single file differs from the other graphs")
    if graphs.text_model:
        for finding in check_text_model(graphs, engine, cases.tokenizer, SAMPLE_TEXTS[::2]):
            _require(finding, f"{precision} {graphs.text_model.name} fails the check of its {finding.check}")
    return compared.figures


def _require(finding: Finding, failure: str, remedy: str = _OUR_FAULT) -> None:
    if not finding.passed:
        summary = finding.summary.replace("KL", "KL divergence")
        raise CheckError(f"The {failure}: {summary}. {remedy} --no-check skips this check.")

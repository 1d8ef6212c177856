"""Writes a model as the ONNX graphs and weight files of an exported folder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from seq2onnx.convert import samples
from seq2onnx.convert.graph import portable, step
from seq2onnx.convert.graph.classifier import build_classifier
from seq2onnx.convert.graph.weights import StoredModel
from seq2onnx.convert.layout import describe
from seq2onnx.convert.quantize.calibration import Statistics, calibrate
from seq2onnx.convert.quantize.headroom import fit_fp16
from seq2onnx.convert.quantize.rounding import Moments
from seq2onnx.convert.quantize.smoothing import smooth
from seq2onnx.convert.reference import Texts
from seq2onnx.convert.shortlist import SHORTLIST_PRECISIONS, write_shortlist
from seq2onnx.convert.single_files import SingleFileWriter
from seq2onnx.convert.spec import Spec, named_tensors, shapes_of
from seq2onnx.convert.tensor import Tensor
from seq2onnx.formats.manifest import SUFFIXES, Graphs
from seq2onnx.options import GenerationOptions
from seq2onnx.tokenizer import Tokenizer

Progress = Callable[[str, int, int], None]  # label, done, total

_CALIBRATION_TOKENS = 256


def write_graphs(
    spec: Spec,
    folder: Path,
    tokenizer: Tokenizer,
    defaults: GenerationOptions,
    precisions: Sequence[str],
    *,
    single_files: SingleFileWriter,
    calibration: list[str] | None = None,
    shortlist: samples.Pairs = (),
    report: Progress,
) -> dict[str, Graphs]:
    """Write the graphs, weights and layout of each precision, and return the files' names by precision.

    The quantized precisions get a shortlist if there are `shortlist` pairs to fit one on.
    """
    (folder / "onnx").mkdir(exist_ok=True)
    statistics: Statistics = {}
    if set(precisions) != {"fp32"}:
        report("Calibrating", 0, 1)
        statistics = _calibrate(spec, tokenizer, defaults, calibration)
        report("Calibrating", 1, 1)
    written, fitted = {}, None
    if shortlist:
        fitted = samples.encode_pairs(tokenizer, defaults, shortlist, shapes_of(spec), _CALIBRATION_TOKENS)
    for precision in precisions:
        model, graphs = _write(spec, folder, precision, statistics, fitted, report)
        written[precision] = single_files.write(model, graphs, is_default=precision == precisions[0])
    return written


def _calibrate(
    spec: Spec, tokenizer: Tokenizer, defaults: GenerationOptions, lines: list[str] | None
) -> Statistics:
    """Measure the model's activations on the user's lines, or else on our own samples.

    A user's line is a source, then optionally a tab and its answer.
    """
    pairs = samples.CALIBRATION
    if lines:
        parted = [line.partition("\t") for line in lines]
        pairs = [(source, answer or source) for source, _, answer in parted]
    if spec.classifier:
        sources = samples.encode_for_classifier(tokenizer, pairs, shapes_of(spec), _CALIBRATION_TOKENS)
        return calibrate(spec, sources, list(map(spec.classifier.decoder_ids, sources)))
    return calibrate(
        spec, *samples.encode_pairs(tokenizer, defaults, pairs, shapes_of(spec), _CALIBRATION_TOKENS)
    )


def _write(
    spec: Spec,
    folder: Path,
    precision: str,
    statistics: Statistics,
    fitted: tuple[Texts, Texts] | None,
    report: Progress,
) -> tuple[StoredModel, Graphs]:
    inputs: dict[Tensor, Moments] = {}
    if precision == "fp16":
        spec = fit_fp16(spec, statistics)
    elif precision != "fp32":
        spec, inputs = smooth(spec, statistics)
    total = len({tensor for _, tensor in named_tensors(spec)})
    stored: set[Tensor] = set()

    def on_stored(tensor: Tensor) -> None:
        stored.add(tensor)
        report(f"Writing {precision}", len(stored), total)

    suffix = SUFFIXES[precision]
    encoder, decoder = f"onnx/encoder_model{suffix}.onnx", f"onnx/decoder_model_merged{suffix}.onnx"
    layout = f"onnx/layout{suffix}.json"
    prefill, one_step = f"onnx/prefill{suffix}.onnx", f"onnx/step{suffix}.onnx"
    whole = f"onnx/model{suffix}.onnx"
    graphs = (
        Graphs(whole, whole, layout)
        if spec.classifier
        else Graphs(encoder, decoder, layout, prefill, one_step)
    )
    data_files = folder / graphs.data_files[0], folder / graphs.data_files[1]
    model = StoredModel.create(spec, precision, data_files, inputs, on_stored)
    if spec.classifier:
        build_classifier(model, spec.classifier).save(folder / whole)
    else:
        portable.build_encoder(model).save(folder / encoder)
        portable.build_decoder(model).save(folder / decoder)
        step.build_prefill(model).save(folder / prefill)
        step.build_step(model).save(folder / one_step)
    shortlist = None
    if fitted and precision in SHORTLIST_PRECISIONS:
        report("Fitting the shortlist", 0, 1)
        name = f"onnx/shortlist{suffix}.data"
        shortlist, graphs = write_shortlist(folder / name, spec, *fitted), replace(graphs, shortlist=name)
        report("Fitting the shortlist", 1, 1)
    describe(model, shortlist).write(folder / layout)
    return model, graphs

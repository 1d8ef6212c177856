"""From a spec to the graphs and data files of a folder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from seq2onnx.convert import samples
from seq2onnx.convert.graph import portable
from seq2onnx.convert.graph.loop import LoopSettings, build_loop, save_with_weights
from seq2onnx.convert.graph.weights import StoredModel
from seq2onnx.convert.layout import describe
from seq2onnx.convert.quantize.calibration import Statistics, calibrate
from seq2onnx.convert.quantize.headroom import fit_fp16
from seq2onnx.convert.quantize.rounding import Moments
from seq2onnx.convert.quantize.smoothing import smooth
from seq2onnx.convert.spec import Spec, named_tensors
from seq2onnx.convert.tensor import Tensor
from seq2onnx.errors import notify
from seq2onnx.options import GenerationOptions
from seq2onnx.storage.manifest import SUFFIXES, Graphs, Shapes
from seq2onnx.tokenizer import Tokenizer

Progress = Callable[[str, int, int], None]  # label, done, total

_CALIBRATION_TOKENS = 256
_TAKE_ROWS = "onnx/take_rows.onnx"


def shapes_of(spec: Spec) -> Shapes:
    attention = spec.decoder.layers[0].attention
    return Shapes(
        width=spec.decoder.hidden_size,
        layers=len(spec.decoder.layers),
        heads=attention.heads,
        head_size=attention.head_size,
        source_vocabulary=spec.encoder.embedding.shape[0],
        target_vocabulary=spec.head.weight.shape[0],
        source_length=spec.encoder.max_length,
        target_length=spec.decoder.max_length,
    )


def write_graphs(
    spec: Spec,
    folder: Path,
    tokenizer: Tokenizer,
    defaults: GenerationOptions,
    precisions: Sequence[str],
    *,
    single_file: bool = False,
    required_inputs: bool = False,
    calibration: list[str] | None = None,
    report: Progress,
) -> dict[str, Graphs]:
    """`folder` must already hold the generation settings."""
    loop = None
    if single_file:
        options = tokenizer.apply_target_language(defaults)
        if tokenizer.lacks_target_language(options, text=None):
            notify(f"model.onnx will pick its own target language. {tokenizer.target_language_advice}")
        loop = LoopSettings.read(folder, options, spec.head.weight.shape[0], required_inputs)
    (folder / "onnx").mkdir(exist_ok=True)
    portable.build_take_rows().save(folder / _TAKE_ROWS)
    statistics: Statistics = {}
    if set(precisions) != {"fp32"}:
        report("Calibrating", 0, 1)
        statistics = _calibrate(spec, tokenizer, defaults, calibration)
        report("Calibrating", 1, 1)
    written = {}
    for precision in precisions:
        model, written[precision] = _write(spec, folder, precision, statistics, report)
        if loop:
            name = "model.onnx" if precision == precisions[0] else f"model_{precision}.onnx"
            save_with_weights(build_loop(model, loop), folder / name)
            written[precision] = replace(written[precision], single_file=name)
    return written


def _calibrate(
    spec: Spec, tokenizer: Tokenizer, defaults: GenerationOptions, lines: list[str] | None
) -> Statistics:
    """A user's line is a source, then optionally a tab and its answer."""
    pairs = samples.CALIBRATION
    if lines:
        pairs = [(source, answer or source) for source, _, answer in (line.partition("\t") for line in lines)]
    return calibrate(
        spec, *samples.encode_pairs(tokenizer, defaults, pairs, shapes_of(spec), _CALIBRATION_TOKENS)
    )


def _write(
    spec: Spec, folder: Path, precision: str, statistics: Statistics, report: Progress
) -> tuple[StoredModel, Graphs]:
    inputs: dict[Tensor, Moments] = {}
    if precision == "fp16":
        spec = fit_fp16(spec, statistics)
    elif precision != "fp32":
        spec, inputs = smooth(spec, statistics)
    total, stored = len({tensor for _, tensor in named_tensors(spec)}), set()

    def on_stored(tensor: Tensor) -> None:
        stored.add(tensor)
        report(f"Writing {precision}", len(stored), total)

    suffix = SUFFIXES[precision]
    encoder, decoder = f"onnx/encoder_model{suffix}.onnx", f"onnx/decoder_model_merged{suffix}.onnx"
    layout = f"onnx/layout{suffix}.json"
    graphs = Graphs(encoder, decoder, layout, _TAKE_ROWS)
    data_files = folder / graphs.data_files[0], folder / graphs.data_files[1]
    model = StoredModel.create(spec, precision, data_files, inputs, on_stored)
    portable.build_encoder(model).save(folder / encoder)
    portable.build_decoder(model).save(folder / decoder)
    describe(model).write(folder / layout)
    return model, graphs

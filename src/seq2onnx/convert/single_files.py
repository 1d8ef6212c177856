"""Writes the single files, model.onnx and text_model.onnx, for each precision of an export."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from seq2onnx.convert.graph.single_file.model import build_loop
from seq2onnx.convert.graph.single_file.saving import save_with_weights
from seq2onnx.convert.graph.single_file.settings import LoopSettings, refuse_unhonoured
from seq2onnx.convert.graph.text.model import build_text_model, check_expressible
from seq2onnx.convert.graph.weights import StoredModel
from seq2onnx.convert.spec import Spec, shapes_of
from seq2onnx.errors import OptionMessage, notify
from seq2onnx.formats.manifest import Graphs
from seq2onnx.formats.single_file import METADATA_KEY, SingleFile, file_name
from seq2onnx.options import GenerationOptions
from seq2onnx.tokenizer import Tokenizer


@dataclass(frozen=True)
class Wanted:
    """Says whether to export model.onnx and text_model.onnx, and whether all their inputs are required."""

    single_file: bool = False
    with_tokenizer: bool = False
    required_inputs: bool = False


class SingleFileWriter:
    """Writes an export's model.onnx and text_model.onnx, with the generation settings in `folder`.

    Creating one checks the settings and the tokenizer, so that a refusal comes before any weight is written.
    """

    def __init__(
        self,
        wanted: Wanted,
        spec: Spec,
        folder: Path,
        tokenizer: Tokenizer,
        defaults: GenerationOptions,
        origin: tuple[str, str | None],
    ) -> None:
        self._folder, self._tokenizer, self._origin = folder, tokenizer, origin
        self._settings: list[LoopSettings] = []
        for with_tokenizer, is_wanted in ((False, wanted.single_file), (True, wanted.with_tokenizer)):
            if not is_wanted:
                continue
            options, saved = tokenizer.apply_target_language(defaults), tokenizer.generation_config
            refuse_unhonoured(saved, with_tokenizer)
            start, pad = options.decoder_start_token_id or 0, saved.get("pad_token_id") or 0
            options.check_token_ids(spec.head.weight.shape[0], pad_token_id=[pad])
            settings = LoopSettings(options, start, pad, wanted.required_inputs, with_tokenizer)
            self._settings.append(settings)
            if with_tokenizer:
                check_expressible(tokenizer, settings, spec)
            _warn_of_what_is_missing(tokenizer, settings)

    def write(self, model: StoredModel, graphs: Graphs, is_default: bool) -> Graphs:
        """Write one precision's model.onnx and text_model.onnx as asked, and add their names to `graphs`."""
        precision = model.encoder.precision
        for settings in self._settings:
            if with_tokenizer := settings.with_tokenizer:
                b = build_text_model(model, self._tokenizer, settings)
            else:
                b = build_loop(model, settings)
            usual = asdict(GenerationOptions())
            chosen = {name: value for name, value in asdict(settings.options).items() if value != usual[name]}
            shapes, languages = shapes_of(model.spec), self._tokenizer.languages.targets()
            record = SingleFile(*self._origin, precision, shapes, with_tokenizer, chosen, languages)
            name = file_name(precision, is_default, with_tokenizer)
            save_with_weights(b, self._folder / name, {METADATA_KEY: record.as_metadata()})
            graphs = replace(graphs, text_model=name) if with_tokenizer else replace(graphs, single_file=name)
        return graphs


def _warn_of_what_is_missing(tokenizer: Tokenizer, settings: LoopSettings) -> None:
    options, with_tokenizer = settings.options, settings.with_tokenizer
    name, text = file_name("", True, with_tokenizer), options.prefix if with_tokenizer else None
    is_told_later = with_tokenizer and settings.required_inputs
    if not is_told_later and tokenizer.languages.lacks_target(options, text):
        notify(OptionMessage("{} will pick its own target language. {}", name, tokenizer.languages.advice))
    if with_tokenizer and tokenizer.expected_prefix.strip() and not options.prefix:
        notify(
            f"The checkpoint's config.json has the prefix {tokenizer.expected_prefix!r}, and {name} will not "
            "add it. If the model was trained with it, pass it as prefix (--prefix)."
        )

"""Writes all the sidecar files of an export: its config, its generation config and its tokenizer."""

from __future__ import annotations

from pathlib import Path

from seq2onnx.convert.checkpoint import Checkpoint
from seq2onnx.convert.sidecars.model_config import model_config
from seq2onnx.convert.sidecars.tokenizer_files import write_tokenizer_files
from seq2onnx.convert.spec import Spec
from seq2onnx.errors import TokenizerError
from seq2onnx.formats.json_files import Json, write_json
from seq2onnx.options import GenerationOptions
from seq2onnx.options.defaults import (
    CHECKPOINT_KEY,
    OVERRIDES_KEY,
    SUPPLIED_LENGTH_KEY,
    generation_config,
    sets_length,
)
from seq2onnx.sources.hub import Source, read_json
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.config import FILE_NAMES, has_vocabulary
from seq2onnx.tokenizer.languages import START_OPTIONS

_LANGUAGE_OPTIONS = ("src_lang", "tgt_lang")


def write_sidecars(
    folder: Path,
    checkpoint: Checkpoint,
    spec: Spec,
    precisions: list[str],
    tokenizer: Source | None,
    generation: Json,
) -> None:
    """Write config.json, generation_config.json and the tokenizer. `generation` overrides the checkpoint."""
    languages = {key: generation[key] for key in _LANGUAGE_OPTIONS if generation.get(key) is not None}
    write_tokenizer_files(folder, *_tokenizer_source(checkpoint, tokenizer), **languages)
    overrides = {key: value for key, value in generation.items() if key not in (*_LANGUAGE_OPTIONS, "prefix")}
    saved = _saved_generation(checkpoint)
    settings = generation_config(checkpoint.config, saved, overrides, spec.decoder.max_length)
    if languages:
        _apply_languages(folder, languages, settings, overrides)
    write_json(folder / "generation_config.json", settings)
    config = model_config(checkpoint.config, spec, precisions, settings)
    if "prefix" in generation:  # where the pipelines of Transformers and transformers.js look
        config["prefix"] = generation["prefix"]
    if not sets_length(checkpoint.config, saved, overrides):
        config[SUPPLIED_LENGTH_KEY] = settings["max_length"]
    record = {"config": _changed_values(checkpoint.config, config), "generation_config": saved}
    write_json(folder / "config.json", config | {OVERRIDES_KEY: generation, CHECKPOINT_KEY: record})


def _changed_values(saved: Json, exported: Json) -> Json:
    """Return the checkpoint's config values that the export changed or dropped.

    The Transformers stand-in restores them in its `model.config`.
    """
    changed = {key: value for key, value in saved.items() if key not in exported or exported[key] != value}
    # A path of the machine that saved it is private, and a stack's own section may hold one too.
    # A prefix that was given to the export replaces the checkpoint's.
    left_out = ("_name_or_path", "encoder", "decoder", "prefix")
    return {key: value for key, value in changed.items() if key not in left_out}


def _tokenizer_source(checkpoint: Checkpoint, named: Source | None) -> tuple[Source, Json]:
    """Return where the tokenizer's files are, and the model config that goes with them."""
    config = checkpoint.config
    if named is not None:
        own = read_json(named, "config.json") if "config.json" in named.files() else config
        return named, own | {"transformers_version": config.get("transformers_version")}
    for source in (checkpoint.source, checkpoint.base):
        if has_vocabulary(source.fetch_present(FILE_NAMES), config):
            return source, config
    raise TokenizerError(
        f"{checkpoint.source.label} has no tokenizer files. Name the tokenizer's Hub id or folder with "
        "--tokenizer: for a fine-tuned model, that is usually the model it started from."
    )


def _saved_generation(checkpoint: Checkpoint) -> Json | None:
    for source in (checkpoint.source, checkpoint.base):
        if "generation_config.json" in source.files():
            return read_json(source, "generation_config.json")
    return None


def _apply_languages(folder: Path, languages: Json, settings: Json, given: Json) -> None:
    """Validate an export's default `src_lang` and `tgt_lang`, and put the first tokens in `settings`."""
    tokenizer = Tokenizer.load(folder)
    if "src_lang" in languages:
        tokenizer.encode([], src_lang=languages["src_lang"])  # refuses an unknown code
    if "tgt_lang" in languages:
        start = {name: settings.get(name) for name in START_OPTIONS}
        options = GenerationOptions().merge({"tgt_lang": languages["tgt_lang"], **start})
        options = tokenizer.apply_target_language(options, given)
        settings |= {name: token for name in START_OPTIONS if (token := getattr(options, name)) is not None}

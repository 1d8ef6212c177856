"""The tokenizer files of an export."""

from __future__ import annotations

import json
import shutil
import warnings
from pathlib import Path

from seq2onnx.errors import Seq2OnnxWarning, TokenizerError
from seq2onnx.storage.hub import Source
from seq2onnx.tokenizer.backend import JsonCodec
from seq2onnx.tokenizer.codec import open_codec
from seq2onnx.tokenizer.config import (
    CONFIG_FILES,
    FILE_NAMES,
    VOCABULARY_FILES,
    Json,
    Settings,
    read_object,
    read_settings,
)
from seq2onnx.tokenizer.conversion import convert, template
from seq2onnx.tokenizer.languages import CodeLanguages, read_languages


def has_tokenizer(source: Source, config: Json) -> bool:
    names = set(source.files())
    if names & {"tokenizer.json", *VOCABULARY_FILES}:
        return True
    files = {name: source.fetch(name) for name in CONFIG_FILES if name in names}
    return read_settings(files, config).kind == "ByT5"  # which needs no vocabulary


def write_tokenizer_files(folder: Path, source: Source, config: Json) -> None:
    """Write `source`'s tokenizer into `folder`, always with a tokenizer.json and a tokenizer_config.json.

    `config` is the model's config.json, which decides the tokenizer's class when its own files do not.
    """
    if not has_tokenizer(source, config):
        raise TokenizerError(
            f"{source.name} has no tokenizer files. Name a model that does with --tokenizer."
        )
    names = set(source.files())
    files = {name: source.fetch(name) for name in FILE_NAMES if name in names}
    settings = read_settings(files, config)
    description = (
        read_object(files["tokenizer.json"]) if "tokenizer.json" in files else convert(files, settings)
    )
    description |= {"truncation": None, "padding": None}
    codec = JsonCodec.of(description, settings)
    description["added_tokens"] = codec.added_tokens()
    _frame(description, codec, settings)
    if settings.kind in ("Marian", "M2M100"):
        open_codec(files, settings)  # the run side reads more files than the conversion did
    if settings.values.get("separate_vocabs"):
        warnings.warn(
            "This model has a separate target vocabulary, and tokenizer.json can hold only the source's. "
            "In transformers.js, decode the output ids with target_vocab.json.",
            Seq2OnnxWarning,
            stacklevel=2,
        )

    folder.mkdir(parents=True, exist_ok=True)
    for name in VOCABULARY_FILES:
        if name in files and not ((folder / name).exists() and (folder / name).samefile(files[name])):
            shutil.copyfile(files[name], folder / name)
    # With this table in the config, Transformers needs no special_tokens_map.json or added_tokens.json.
    table = {str(token["id"]): _without_id(token) for token in description["added_tokens"]}
    write_json(folder / "tokenizer_config.json", {**settings.values, "added_tokens_decoder": table})
    if settings.kind == "Marian":
        description["added_tokens"] += _marian_tags(description)
    write_json(folder / "tokenizer.json", description, indent=None)


def frame_source_language(folder: Path) -> None:
    """Bring a written tokenizer.json in line with a new `src_lang` in its tokenizer_config.json."""
    settings = read_settings({"tokenizer_config.json": folder / "tokenizer_config.json"}, {})
    description = read_object(folder / "tokenizer.json")
    _frame(description, JsonCodec.of(description, settings), settings)
    write_json(folder / "tokenizer.json", description, indent=None)


def write_json(path: Path, value: Json, indent: int | None = 2) -> None:
    separators = (",", ": " if indent else ":")
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators)
    path.write_bytes(f"{text}\n".encode())


def _frame(description: Json, codec: JsonCodec, settings: Settings) -> None:
    """Transformers sets the source language's token on loading; transformers.js takes it from the file."""
    languages = read_languages(codec, settings, {})
    if isinstance(languages, CodeLanguages):
        names = {token["id"]: token["content"] for token in description["added_tokens"]}
        before, after = ([names[index] for index in side] for side in languages.source_frame(None))
        description["post_processor"] = template(
            before, after, {name: index for index, name in names.items()}
        )


def _marian_tags(description: Json) -> list[Json]:
    """Marian's own class splits off a tag like >>fra<<. Readers of tokenizer.json alone must be told to."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    added = {token["content"] for token in description["added_tokens"]}
    entries = description["model"]["vocab"]  # a dict for BPE, and pairs with a score for Unigram
    ids = entries if isinstance(entries, dict) else {token: index for index, (token, _) in enumerate(entries)}
    return [
        {"id": index, "content": token, **flags}
        for token, index in ids.items()
        if token.startswith(">>") and token.endswith("<<") and token not in added
    ]


def _without_id(token: Json) -> Json:
    return {key: value for key, value in token.items() if key != "id"}

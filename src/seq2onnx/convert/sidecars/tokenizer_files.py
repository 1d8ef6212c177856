"""Writes the tokenizer files of an export."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path

from seq2onnx.errors import TokenizerError, notify
from seq2onnx.formats.json_files import Json, read_object, write_json
from seq2onnx.sources.hub import Source
from seq2onnx.tokenizer.backend import JsonCodec
from seq2onnx.tokenizer.codec import open_codec
from seq2onnx.tokenizer.config import (
    FILE_NAMES,
    IMPORTED_KEY,
    VOCABULARY_FILES,
    TokenizerConfig,
    damaged,
    has_vocabulary,
    read_tokenizer_config,
)
from seq2onnx.tokenizer.conversion import convert, plain_token, template
from seq2onnx.tokenizer.languages import CodeLanguages, read_languages
from seq2onnx.tokenizer.vocabulary import ids_of


def write_tokenizer_files(folder: Path, source: Source, model_config: Json, **languages: str) -> None:
    """Write `source`'s tokenizer into `folder`, always with a tokenizer.json and a tokenizer_config.json.

    `model_config` decides the tokenizer's class when its own files do not. `languages` may give a new default
    `src_lang` and `tgt_lang`.
    """
    files = source.fetch_present(FILE_NAMES)
    if not has_vocabulary(files, model_config):
        raise TokenizerError(
            f"{source.name} has no tokenizer files. Name a model that does with --tokenizer."
        )
    config = read_tokenizer_config(files, model_config)
    description = (
        read_object(files["tokenizer.json"], damaged) if "tokenizer.json" in files else convert(files, config)
    )
    codec = JsonCodec.of(description, config)
    description |= codec.overridden
    description |= {"truncation": None, "padding": None, "added_tokens": codec.added_tokens()}
    _frame(description, codec, replace(config, values=config.values | languages))
    if config.kind.id_file:
        open_codec(files, config)  # the run side reads more files than the conversion did
    if config.values.get("separate_vocabs"):
        others = "Optimum and transformers.js" if IMPORTED_KEY in config.values else "transformers.js"
        notify(
            "This model has a separate target vocabulary, and tokenizer.json can hold only the source's. "
            f"In {others}, decode the output ids with target_vocab.json."
        )

    folder.mkdir(parents=True, exist_ok=True)
    for name in VOCABULARY_FILES:
        if name in files and not ((folder / name).exists() and (folder / name).samefile(files[name])):
            shutil.copyfile(files[name], folder / name)
    side = {"truncation_side": "left"} if codec.truncation_side == "left" else {}
    flags = {}
    if config.kind.frames_by_flags:  # without them, Transformers 4 would put its own default frame
        flags = dict(zip(("add_bos_token", "add_eos_token"), map(bool, codec.frame()), strict=True))
    # With this table in the config, Transformers needs no special_tokens_map.json or added_tokens.json.
    table = {"added_tokens_decoder": _declared(description, config)}
    write_json(folder / "tokenizer_config.json", side | config.values | flags | table | languages)
    if config.kind.splits_off_tag:
        description["added_tokens"] += _marian_tags(description)
    write_json(folder / "tokenizer.json", description, indent=None)


def _frame(description: Json, codec: JsonCodec, config: TokenizerConfig) -> None:
    """Write into a tokenizer.json the special tokens that go around a source, such as its language's.

    Transformers sets the source language's token on loading; transformers.js takes it from the file.
    """
    languages = read_languages(codec, config, {})
    if isinstance(languages, CodeLanguages) or config.kind.frames_by_flags:
        names = {token["id"]: token["content"] for token in description["added_tokens"]}
        before, after = ([names[index] for index in side] for side in languages.source_frame(None))
        ids = {name: index for index, name in names.items()}
        description["post_processor"] = template(before, after, ids)


def _declared(description: Json, config: TokenizerConfig) -> Json:
    """Return the added tokens that tokenizer_config.json should list, by their ids.

    A conversion adds SentencePiece's own symbols, which are left out: a slow tokenizer must not split at
    them.
    """
    names = {token.content for token in config.added}
    tokens = (each for each in description["added_tokens"] if each["content"] in names or not config.is_slow)
    return {str(token["id"]): {key: token[key] for key in token if key != "id"} for token in tokens}


def _marian_tags(description: Json) -> list[Json]:
    """Return Marian's language tags, such as >>fra<<, as added tokens for a tokenizer.json.

    Marian's own class splits off a tag, but readers of tokenizer.json alone must be told to.
    """
    added = {token["content"] for token in description["added_tokens"]}
    return [
        plain_token(index, token, special=False)
        for token, index in ids_of(description["model"]).items()
        if token.startswith(">>") and token.endswith("<<") and token not in added
    ]

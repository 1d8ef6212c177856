"""Writes the tokenizer files of an export."""

from __future__ import annotations

import shutil
from pathlib import Path

from seq2onnx.errors import TokenizerError, notify
from seq2onnx.formats.json_files import Json, read_object, write_json
from seq2onnx.sources.hub import Source
from seq2onnx.tokenizer.backend import JsonCodec
from seq2onnx.tokenizer.codec import open_codec
from seq2onnx.tokenizer.config import (
    FILE_NAMES,
    VOCABULARY_FILES,
    TokenizerConfig,
    damaged,
    has_vocabulary,
    read_tokenizer_config,
)
from seq2onnx.tokenizer.conversion import convert, plain_token, template
from seq2onnx.tokenizer.languages import CodeLanguages, read_languages


def has_tokenizer(source: Source, model_config: Json) -> bool:
    return has_vocabulary(source.fetch_present(FILE_NAMES), model_config)


def write_tokenizer_files(folder: Path, source: Source, model_config: Json) -> None:
    """Write `source`'s tokenizer into `folder`, always with a tokenizer.json and a tokenizer_config.json.

    `model_config` decides the tokenizer's class when its own files do not.
    """
    if not has_tokenizer(source, model_config):
        raise TokenizerError(
            f"{source.name} has no tokenizer files. Name a model that does with --tokenizer."
        )
    files = source.fetch_present(FILE_NAMES)
    config = read_tokenizer_config(files, model_config)
    description = (
        read_object(files["tokenizer.json"], damaged) if "tokenizer.json" in files else convert(files, config)
    )
    codec = JsonCodec.of(description, config)
    description |= codec.overridden
    description |= {"truncation": None, "padding": None, "added_tokens": codec.added_tokens()}
    _frame(description, codec, config)
    if config.kind.id_file:
        open_codec(files, config)  # the run side reads more files than the conversion did
    if config.values.get("separate_vocabs"):
        notify(
            "This model has a separate target vocabulary, and tokenizer.json can hold only the source's. "
            "In transformers.js, decode the output ids with target_vocab.json."
        )

    folder.mkdir(parents=True, exist_ok=True)
    for name in VOCABULARY_FILES:
        if name in files and not ((folder / name).exists() and (folder / name).samefile(files[name])):
            shutil.copyfile(files[name], folder / name)
    # With this table in the config, Transformers needs no special_tokens_map.json or added_tokens.json.
    table = {str(token["id"]): _without_id(token) for token in _declared(description, config)}
    side = {"truncation_side": "left"} if codec.truncation_side == "left" else {}
    flags = {}
    if config.kind.frames_by_flags:  # without them, Transformers 4 would put its own default frame
        flags = dict(zip(("add_bos_token", "add_eos_token"), map(bool, codec.frame()), strict=True))
    write_json(
        folder / "tokenizer_config.json", {**side, **config.values, **flags, "added_tokens_decoder": table}
    )
    if config.kind.splits_off_tag:
        description["added_tokens"] += _marian_tags(description)
    write_json(folder / "tokenizer.json", description, indent=None)


def frame_source_language(folder: Path) -> None:
    """Bring a written tokenizer.json in line with a new `src_lang` in its tokenizer_config.json."""
    config = read_tokenizer_config({"tokenizer_config.json": folder / "tokenizer_config.json"}, {})
    description = read_object(folder / "tokenizer.json", damaged)
    _frame(description, JsonCodec.of(description, config), config)
    write_json(folder / "tokenizer.json", description, indent=None)


def _frame(description: Json, codec: JsonCodec, config: TokenizerConfig) -> None:
    """Write into a tokenizer.json the special tokens that go around a source, such as its language's.

    Transformers sets the source language's token on loading; transformers.js takes it from the file.
    """
    languages = read_languages(codec, config, {})
    if isinstance(languages, CodeLanguages) or config.kind.frames_by_flags:
        names = {token["id"]: token["content"] for token in description["added_tokens"]}
        before, after = ([names[index] for index in side] for side in languages.source_frame(None))
        description["post_processor"] = template(
            before, after, {name: index for index, name in names.items()}
        )


def _declared(description: Json, config: TokenizerConfig) -> list[Json]:
    """Return the added tokens that tokenizer_config.json should list.

    A conversion adds SentencePiece's own symbols, which are left out: a slow tokenizer must not split at
    them.
    """
    names = {token.content for token in config.added}
    return [token for token in description["added_tokens"] if token["content"] in names or not config.is_slow]


def _marian_tags(description: Json) -> list[Json]:
    """Return Marian's language tags, such as >>fra<<, as added tokens for a tokenizer.json.

    Marian's own class splits off a tag, but readers of tokenizer.json alone must be told to.
    """
    added = {token["content"] for token in description["added_tokens"]}
    entries = description["model"]["vocab"]  # a dict for BPE, and pairs with a score for Unigram
    ids = entries if isinstance(entries, dict) else {token: index for index, (token, _) in enumerate(entries)}
    return [
        plain_token(index, token, special=False)
        for token, index in ids.items()
        if token.startswith(">>") and token.endswith("<<") and token not in added
    ]


def _without_id(token: Json) -> Json:
    return {key: value for key, value in token.items() if key != "id"}

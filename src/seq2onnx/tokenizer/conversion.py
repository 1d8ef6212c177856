"""Builds the contents of a tokenizer.json from a family's older tokenizer files."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seq2onnx.errors import TokenizerError
from seq2onnx.formats.json_files import Json
from seq2onnx.tokenizer import vocabulary
from seq2onnx.tokenizer.config import Files, TokenizerConfig, damaged, read_text
from seq2onnx.tokenizer.pieces import BPE, CONTROL, NORMAL, SPACE, USER_DEFINED, WORD, parse_model
from seq2onnx.tokenizer.vocabulary import required

# For a token that has an id but that the SentencePiece model would never choose, per character.
_FOREIGN_SCORE = -100.0


def convert(files: Files, config: TokenizerConfig) -> Json:
    """Build a tokenizer.json from a slow tokenizer's files. `JsonCodec` adds most added tokens later."""
    kind = config.kind
    if kind.algorithm == "bytes":
        ids = vocabulary.from_bytes(config)
        parts = _byte_parts(ids)
    elif kind.algorithm == "sentencepiece":
        model = _read_model(required(files, config, *kind.piece_files, "tokenizer.json"))
        ids = vocabulary.from_pieces([piece.piece for piece in model.pieces], files, config)
        parts = _piece_parts(model, ids, config)
    elif kind.algorithm == "byte_level":
        ids = vocabulary.from_file(required(files, config, "vocab.json", "tokenizer.json"), config)
        parts = _byte_level_parts(ids, required(files, config, "merges.txt"), config)
    elif kind.algorithm == "word_piece":
        ids = vocabulary.from_lines(required(files, config, "vocab.txt", "tokenizer.json"), config)
        parts = _word_piece_parts(ids, config)
    elif kind.algorithm == "spaces":
        ids = vocabulary.from_files(files, config)[0]
        splitter = {"type": "WordLevel", "vocab": _dense(ids), "unk_token": config.unknown_token}
        parts = {"pre_tokenizer": {"type": "WhitespaceSplit"}, "decoder": None, "model": splitter}
    else:
        raise TokenizerError(
            f"A {config.values['tokenizer_class']} needs a tokenizer.json, and there is none. If "
            "Transformers has a fast class for it, save it with that. Otherwise it is not supported."
        )
    ending = template(*config.frame, ids, kind.separators)
    empty: Json = {"truncation": None, "padding": None, "added_tokens": [], "normalizer": None}
    return {"version": "1.0", **empty, "post_processor": ending, **parts}


def plain_token(index: int, text: str, special: bool) -> Json:
    """Make an entry of tokenizer.json's `added_tokens` that matches its exact text and strips nothing."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": text, **flags, "special": special}


def template(before: Sequence[str], after: Sequence[str], ids: dict[str, int], separators: int = 0) -> Json:
    """Describe a post-processor that puts special tokens around a text, and between the two of a pair."""

    def items(kind: str, names: Sequence[str]) -> list[Json]:
        return [{kind: {"id": name, "type_id": 0}} for name in names]

    opening, closing = items("SpecialToken", before), items("SpecialToken", after)
    first, second = items("Sequence", ["A", "B"])
    special = {name: {"id": name, "ids": [ids[name]], "tokens": [name]} for name in (*before, *after)}
    return {
        "type": "TemplateProcessing",
        "single": [*opening, first, *closing],
        "pair": [*opening, first, *closing * separators, second, *closing],
        "special_tokens": special,
    }


def _read_model(path: Path) -> Any:
    from google.protobuf.message import DecodeError

    try:
        model = parse_model(path.read_bytes())
    except (OSError, DecodeError) as error:
        raise damaged(path, error) from error
    # A file cut between two pieces still parses, but has lost the settings that follow them.
    if not model.pieces or not model.HasField("normalizer_spec"):
        raise damaged(path, "it is not a whole SentencePiece model")
    if model.trainer_spec.treat_whitespace_as_suffix:
        raise TokenizerError(
            f"{path} keeps each space with the word before it (treat_whitespace_as_suffix), which is not "
            "supported. If you have a tokenizer.json that gives the same ids, put it beside this file."
        )
    return model


def _piece_parts(model: Any, ids: dict[str, int], config: TokenizerConfig) -> Json:
    """Describe a SentencePiece model as the stages of a tokenizer.json."""
    unknown = config.unknown_token
    bytes_too = model.trainer_spec.byte_fallback
    scores = {piece.piece: piece.score for piece in model.pieces}
    whole = [(piece.piece, piece.type) for piece in model.pieces if piece.type in (CONTROL, USER_DEFINED)]
    if config.kind.has_albert_rules:  # so that the comma is split off a number
        for piece in filter(is_number_and_comma, scores):
            scores[piece] += _FOREIGN_SCORE
    if model.trainer_spec.model_type == WORD:
        splitter: Json = {"type": "WordLevel", "vocab": _dense(ids), "unk_token": unknown}
    elif model.trainer_spec.model_type != BPE:  # a character model is a unigram one with short pieces
        # User-defined symbols score 0, so they win without being split off beforehand.
        whole = [(name, kind) for name, kind in whole if kind == CONTROL]
        pieces = [[token, scores.get(token, _FOREIGN_SCORE * len(token))] for token in _in_order(ids)]
        splitter = {"type": "Unigram", "unk_id": ids[unknown], "vocab": pieces, "byte_fallback": bytes_too}
    else:
        splitter = _bpe(ids, _merges(model, ids), unk_token=unknown, fuse_unk=True, byte_fallback=bytes_too)
    added = [plain_token(ids[name], name, kind == CONTROL) for name, kind in whole if name in ids]
    spans_words = any(SPACE in piece[1:] for piece in scores)
    return {"added_tokens": added, **_spacing(model, config, spans_words), "model": splitter}


def _spacing(model: Any, config: TokenizerConfig, spans_words: bool) -> Json:
    """Describe the normalizer, pre-tokenizer and decoder that treat spaces as SentencePiece does."""
    rules = model.normalizer_spec
    prefixed = rules.add_dummy_prefix and config.values.get("add_prefix_space") is not False
    scheme = "never"
    if prefixed:
        scheme = "first" if config.values.get("legacy") is False else "always"
    steps = _albert_steps(config) if config.kind.has_albert_rules else []
    if rules.precompiled_charsmap:
        table = base64.b64encode(rules.precompiled_charsmap).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": table})
    if rules.remove_extra_whitespaces:
        steps.append({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "})
        steps.append({"type": "Strip", "strip_left": not prefixed, "strip_right": True})
    elif scheme == "always":  # Metaspace adds no marker to a text that starts with a space
        steps.append({"type": "Prepend", "prepend": SPACE})
    marker = {"type": "Metaspace", "replacement": SPACE, "add_prefix_space": prefixed}
    marker |= {"prepend_scheme": scheme, "split": not spans_words}
    decoder = marker
    if model.trainer_spec.byte_fallback:
        spaces = {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
        strip = {"type": "Strip", "content": " ", "start": int(prefixed), "stop": 0}
        decoders = [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]
        decoder = {"type": "Sequence", "decoders": decoders}
    normalizer = {"type": "Sequence", "normalizers": steps}
    return {"normalizer": normalizer, "pre_tokenizer": marker, "decoder": decoder}


def is_number_and_comma(piece: str) -> bool:
    """Tell whether a piece ends in a digit and a comma, which ALBERT splits apart."""
    return piece.endswith(",") and piece[-2:-1].isdigit()


def _albert_steps(config: TokenizerConfig) -> list[Json]:
    quotes = [{"type": "Replace", "pattern": {"String": pair}, "content": '"'} for pair in ("``", "''")]
    names = [] if config.values.get("keep_accents") else ["NFKD", "StripAccents"]
    names += ["Lowercase"] if config.values["do_lower_case"] else []
    return [*quotes, *({"type": name} for name in names)]


def _word_piece_parts(ids: dict[str, int], config: TokenizerConfig) -> Json:
    splitter = {"type": "WordPiece", "unk_token": config.unknown_token, "continuing_subword_prefix": "##"}
    return {
        "normalizer": {"type": "BertNormalizer", "clean_text": True, **bert_rules(config)},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {**splitter, "max_input_chars_per_word": 100, "vocab": _dense(ids)},
    }


def bert_rules(config: TokenizerConfig) -> Json:
    """Return the settings of a BertNormalizer that the configuration asks for."""
    strips = config.values.get("strip_accents")
    return {
        "handle_chinese_chars": bool(config.values["tokenize_chinese_chars"]),
        "strip_accents": None if strips is None else bool(strips),
        "lowercase": bool(config.values["do_lower_case"]),
    }


def _dense(ids: dict[str, int]) -> dict[str, int]:
    return {token: index for index, token in enumerate(_in_order(ids))}


def _in_order(ids: dict[str, int]) -> list[str]:
    """List a vocabulary's tokens by id, with a placeholder for each id that has none."""
    tokens = {index: token for token, index in ids.items()}
    return [tokens.get(index, f"<unused_{index}>") for index in range(max(tokens) + 1)]


def _merges(model: Any, ids: dict[str, int]) -> list[list[str]]:
    """List BPE's merges, best first. SentencePiece stores none, and allows every split of a piece."""
    pieces = sorted((piece for piece in model.pieces if piece.type == NORMAL), key=lambda piece: -piece.score)
    usable = dict.fromkeys(piece.piece for piece in pieces if piece.piece in ids)
    return [
        [piece[:cut], piece[cut:]]
        for piece in usable
        for cut in range(1, len(piece))
        if piece[:cut] in usable and piece[cut:] in usable
    ]


def _bpe(ids: dict[str, int], merges: list[list[str]], **options: Any) -> Json:
    return {"type": "BPE", "unk_token": None, **options, "vocab": _dense(ids), "merges": merges}


def _byte_parts(ids: dict[str, int]) -> Json:
    # No character is in the vocabulary, so all of them fall back to their bytes.
    decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    return {"pre_tokenizer": None, "decoder": decoder, "model": _bpe(ids, [], byte_fallback=True)}


def _byte_level_parts(ids: dict[str, int], path: Path, config: TokenizerConfig) -> Json:
    lines = read_text(path).split("\n")
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    if any(len(pair) != 2 for pair in merges):
        raise damaged(path, "a line is not a pair of tokens")
    prefixed = bool(config.values.get("add_prefix_space"))
    level = {"type": "ByteLevel", "add_prefix_space": prefixed, "trim_offsets": True, "use_regex": True}
    return {"pre_tokenizer": level, "decoder": level, "model": _bpe(ids, merges)}

"""Builds a tokenizer.json as a graph, stage by stage in the order of the `tokenizers` library."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from seq2onnx.convert.graph.text import byte_level, utf8
from seq2onnx.convert.graph.text.added_tokens import match_added_tokens
from seq2onnx.convert.graph.text.arrays import Array, where
from seq2onnx.convert.graph.text.bpe import Bpe, Merge
from seq2onnx.convert.graph.text.characters import WHITESPACE, is_in
from seq2onnx.convert.graph.text.charsmap import read_charsmap
from seq2onnx.convert.graph.text.refusal import inexpressible
from seq2onnx.convert.graph.text.spelling import spell, spell_with_bytes, without_tokens
from seq2onnx.convert.graph.text.symbols import (
    GAP,
    MARK,
    ROW,
    SPACE,
    find,
    find_runs,
    insert_after,
    insert_before,
    interleave,
    is_segment_start,
    leading,
    trailing,
)
from seq2onnx.convert.graph.text.unigram import UNKNOWN_PENALTY, split_unigram
from seq2onnx.convert.graph.text.unknown import as_bytes, as_unknown, match_whole_segments
from seq2onnx.formats.json_files import Json
from seq2onnx.tokenizer.backend import JsonCodec
from seq2onnx.tokenizer.config import AddedToken
from seq2onnx.tokenizer.vocabulary import BYTE_PIECES

# One character or a class of them, and how often. Anything else would need a regular expression engine.
_CHARACTER = r"\\[nrts]|[^\\\[\](){}|.*+?^$&]"
_RUN = re.compile(rf"({_CHARACTER}|\[(?:{_CHARACTER})+\])(\+|\{{([1-9]\d*),\}})?")
_BYTE_DECODERS = (["ByteFallback", "Fuse"], ["Replace", "ByteFallback", "Fuse"])
_SPLIT_AFTER_SPACES = {
    "type": "Split",
    "pattern": {"String": " "},
    "behavior": "MergedWithPrevious",
    "invert": False,
}


class FastGraph:
    """Adds the nodes that encode and decode text as a tokenizer.json describes."""

    def __init__(self, codec: JsonCodec) -> None:
        self._codec, self._description = codec, codec.description()
        self._added = [AddedToken(**added) for added in self._description["added_tokens"]]

    def split(self, symbols: Array) -> Array:
        """Turn characters into tokens: match added tokens, normalize, pre-tokenize and apply the model."""
        normalizers = list(_steps(self._description["normalizer"], "normalizers"))
        pre_tokenizers = list(_steps(self._description["pre_tokenizer"], "pretokenizers"))
        _check_first_word(normalizers, pre_tokenizers)
        symbols = match_added_tokens(symbols, [added for added in self._added if not added.normalized])
        for step in normalizers:
            symbols = _normalize(symbols, step)
        late = [added for added in self._added if added.normalized]
        normalized = [replace(added, content=self._codec.normalize(added.content)) for added in late]
        if len({added.content for added in normalized}) < len(normalized):
            raise inexpressible("two added tokens that normalize to the same text")
        symbols = match_added_tokens(symbols, normalized)
        for step in pre_tokenizers:
            symbols = _pre_tokenize(symbols, step)
        model = self._description["model"]
        if model["type"] not in ("Unigram", "BPE"):
            raise inexpressible(f"a {model['type']} model")
        return _unigram(symbols, model) if model["type"] == "Unigram" else _bpe(symbols, model)

    def pieces(self) -> dict[int, str]:
        """Return the text of each token by its id, leaving out the special tokens."""
        vocabulary = self._description["model"]["vocab"]
        if isinstance(vocabulary, dict):
            pieces = {index: piece for piece, index in vocabulary.items()}
        else:
            pieces = {index: piece for index, (piece, _) in enumerate(vocabulary)}
        # The library decodes a token that it normalizes from its content all the same.
        pieces |= {added.id or 0: added.content for added in self._added}
        special = {added.content for added in self._added if added.special}
        return {index: piece for index, piece in pieces.items() if piece not in special}

    def join(self, symbols: Array) -> Array:
        """Turn tokens back into characters, leaving out the special tokens."""
        pieces, steps = self.pieces(), list(_steps(self._description["decoder"], "decoders"))
        symbols, kinds = without_tokens(symbols, pieces), [step["type"] for step in steps]
        if kinds == ["ByteLevel"]:
            surfaces = {index: byte_level.read_bytes(piece) for index, piece in pieces.items()}
            return utf8.decode(spell(symbols, surfaces), "replace")
        if kinds == ["Metaspace"]:
            return _join_metaspace(symbols, pieces, steps[0])
        strip = steps.pop() if kinds[-1:] == ["Strip"] else None
        if kinds[: len(steps)] not in _BYTE_DECODERS or (strip and (strip["start"] > 1 or strip["stop"])):
            raise inexpressible(f"the decoder {' + '.join(kinds)}" if kinds else "no decoder")
        if kinds[0] == "Replace":
            if "String" not in steps[0]["pattern"]:
                raise inexpressible("a regular expression in its decoder")
            old, new = steps[0]["pattern"]["String"], steps[0]["content"]
            pieces = {index: piece.replace(old, new) for index, piece in pieces.items()}
        symbols = spell_with_bytes(symbols, pieces, "replace the segment")
        if strip and strip["start"]:
            return symbols[~(is_segment_start(symbols) & (symbols == ord(strip["content"])))]
        return symbols


def _steps(stage: Json | None, key: str) -> Iterator[Json]:
    if stage and stage["type"] == "Sequence":
        for step in stage[key]:
            yield from _steps(step, key)
    elif stage:
        yield stage


def _normalize(symbols: Array, step: Json) -> Array:
    if step["type"] == "Precompiled":
        return read_charsmap(base64.b64decode(step["precompiled_charsmap"])).by_clusters(symbols)
    if step["type"] == "Prepend":
        return insert_after(symbols, is_segment_start(symbols).after(), list(map(ord, step["prepend"])))
    if step["type"] == "Replace":
        return _replace(symbols, step["pattern"], step["content"])
    if step["type"] != "Strip":
        raise inexpressible(f"a {step['type']} normalizer")
    if step["strip_right"]:
        symbols = symbols[~trailing(symbols, is_in(symbols, WHITESPACE))]
    if step["strip_left"]:
        # A GAP, since what follows no longer counts as the start of the text.
        symbols = where(leading(symbols, is_in(symbols, WHITESPACE)), GAP, symbols)
    return symbols


def _replace(symbols: Array, pattern: Json, new: str) -> Array:
    if pattern.get("String"):
        starts, covered = find(symbols, pattern["String"])
    elif run := _RUN.fullmatch(pattern.get("Regex", "")):
        mask = is_in(symbols, run[1])
        starts, covered = find_runs(mask, int(run[3] or 1)) if run[2] else (mask, mask)
    else:
        raise inexpressible(f"a normalizer that replaces {next(iter(pattern.values()))!r}")
    # The library places the new text at the last character of the old, which may not be the text's start.
    opens = starts & (symbols.before() == ROW)
    moves = opens & (covered & ~starts).after() if new else opens
    return interleave((GAP, moves), *((ord(character), starts) for character in new), (symbols, ~covered))


def _check_first_word(normalizers: list[Json], pre_tokenizers: list[Json]) -> None:
    """Refuse a tokenizer for which a graph cannot tell whether a word is the text's first.

    That depends on the word's offset in the raw text, which a normalization map blurs.
    """
    steps = [*normalizers, *pre_tokenizers]
    drops_start = any(step.get("strip_left") or step["type"] == "WhitespaceSplit" for step in steps)
    has_map = any(step["type"] == "Precompiled" for step in steps)
    if drops_start and has_map and any(step.get("prepend_scheme") == "first" for step in steps):
        raise inexpressible('prepend_scheme "first" after steps that both map and drop leading characters')


def _pre_tokenize(symbols: Array, step: Json) -> Array:
    if step["type"] == "WhitespaceSplit":
        return where(is_in(symbols, WHITESPACE), GAP, symbols)
    if step["type"] == "ByteLevel":
        if step["add_prefix_space"]:
            symbols = insert_before(symbols, is_segment_start(symbols) & (symbols != SPACE), SPACE)
        return byte_level.spell_bytes(byte_level.split_words(symbols) if step["use_regex"] else symbols)
    if step == _SPLIT_AFTER_SPACES:
        return insert_before(symbols, (symbols.before() == SPACE) & (symbols >= 0), GAP)
    if step["type"] != "Metaspace":
        raise inexpressible(f"a {step['type']} pre-tokenizer")
    marker = ord(step["replacement"])
    symbols = where(symbols == SPACE, marker, symbols)
    if step["prepend_scheme"] != "never":
        starts = is_segment_start(symbols) & (symbols != marker)
        starts = starts & (symbols.before() == ROW) if step["prepend_scheme"] == "first" else starts
        symbols = insert_before(symbols, starts, marker)
    if step["split"]:
        symbols = insert_before(symbols, (symbols == marker) & (symbols.before() >= 0), GAP)
    return symbols


def _unigram(symbols: Array, model: Json) -> Array:
    pieces = [piece for piece, _ in model["vocab"]]
    scores = np.array([score for _, score in model["vocab"]], float)
    if (unknown := model["unk_id"]) is None:
        raise inexpressible("a unigram model without an unknown token")
    # The unknown token's own text joins the unknown characters around it.
    ids = [None if index == unknown else index for index in range(len(pieces))]
    symbols = split_unigram(symbols, pieces, scores, ids, scores.min() - UNKNOWN_PENALTY)
    if byte_ids := _byte_ids(model, {piece: index for index, piece in enumerate(pieces)}):
        return as_bytes(match_whole_segments(symbols, {pieces[unknown]: unknown}), byte_ids)
    return as_unknown(symbols, unknown)


def _bpe(symbols: Array, model: Json) -> Array:
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges"):
        if model.get(option):
            raise inexpressible(f"a BPE model with {option}")
    ids, unknown = model["vocab"], model["unk_token"]
    byte_ids, leftovers = _byte_ids(model, ids), {unknown, *(BYTE_PIECES if model["byte_fallback"] else ())}
    merges = [Merge(left, right, rank) for rank, (left, right) in enumerate(model["merges"])]
    if any(left in leftovers or right in leftovers for left, right, _ in merges):
        raise inexpressible("a merge of a byte's token or of the unknown token")
    bpe = Bpe(ids, merges)
    if byte_ids:
        return as_bytes(bpe.split(symbols), byte_ids)
    if unknown is None:
        return bpe.split(symbols[(symbols < 0) | bpe.knows(symbols)])
    return as_unknown(bpe.split(symbols), ids[unknown], model["fuse_unk"])


def _byte_ids(model: Json, ids: dict[str, int]) -> list[int]:
    if not model["byte_fallback"] or ids.keys().isdisjoint(BYTE_PIECES):
        return []
    # An ASCII character with a token of its own needs none for its byte, like Gemma's tab.
    pieces = [piece if piece in ids or byte >= 0x80 else chr(byte) for byte, piece in enumerate(BYTE_PIECES)]
    if not ids.keys() >= set(pieces):
        raise inexpressible("byte fallback with tokens for only some bytes")
    return [ids[piece] for piece in pieces]


def _join_metaspace(symbols: Array, pieces: dict[int, str], step: Json) -> Array:
    """Decode tokens as the Metaspace decoder does: markers become spaces, except in the first token."""
    symbols = insert_before(symbols, ((symbols != ROW) & (symbols.before() == ROW)).before(), MARK)
    surfaces = {index: piece.encode() for index, piece in pieces.items()}
    symbols = utf8.decode(spell(symbols, surfaces), "ignore")
    is_marker, dropped = symbols == ord(step["replacement"]), symbols == MARK
    if step["prepend_scheme"] != "never":
        dropped = dropped | (is_marker & (symbols[(symbols < 0).last_true()] == ROW))
    return where(is_marker, SPACE, symbols)[~dropped]

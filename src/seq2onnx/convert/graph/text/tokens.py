"""Builds the nodes that put added, unknown and byte tokens in place of text, and spell tokens out again."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from seq2onnx.convert.graph.text import utf8
from seq2onnx.convert.graph.text.arrays import Array, where
from seq2onnx.convert.graph.text.characters import WHITESPACE, WORD, is_in
from seq2onnx.convert.graph.text.symbols import (
    FIRST_TOKEN,
    MARK,
    insert_before,
    is_segment_start,
    leftmost,
    rewrite,
    token,
)
from seq2onnx.convert.graph.text.tables import MISSING, Trie, look_up, of_length
from seq2onnx.tokenizer.config import AddedToken
from seq2onnx.tokenizer.vocabulary import BYTE_PIECES

_BYTES = {piece: bytes([byte]) for byte, piece in enumerate(BYTE_PIECES)}


def match_added(symbols: Array, tokens: Sequence[AddedToken], whitespace: str = WHITESPACE) -> Array:
    """Replace each added token's text by the token, preferring the leftmost and then the longest match.

    A token also swallows the whitespace that its `lstrip` and `rstrip` flags ask for.
    """
    if not tokens:
        return symbols
    lengths, matched = Trie.of({added.content: at for at, added in enumerate(tokens)}).longest(symbols)
    starts, covered = leftmost(lengths)
    positions = symbols.indices()
    owners = (starts | (positions == 0)).last_true()

    def has(flag: str, indices: Array) -> Array:
        return look_up([*(getattr(added, flag) for added in tokens), False], indices)

    if any(added.single_word for added in tokens):
        is_word = is_in(symbols, WORD)
        stands = ~(has("single_word", matched) & (is_word.before() | is_word[positions + lengths]))
        starts, covered = starts & stands, covered & stands[owners]
    dropped = covered & ~starts
    if any(added.lstrip or added.rstrip for added in tokens):
        inside, is_space = where(covered, matched[owners], MISSING), is_in(symbols, whitespace) & ~covered
        left, right = inside[(~is_space).last_true()], inside[(~is_space).next_true()]
        dropped = dropped | (is_space & (has("rstrip", left) | has("lstrip", right)))
    ids = look_up([added.id or 0 for added in tokens], matched)
    return where(starts, token(ids), symbols)[~dropped]


def match_whole_segments(symbols: Array, ids: Mapping[str, int]) -> Array:
    """Replace each text segment that exactly equals a key of `ids` by the token with that id."""
    if not ids:
        return symbols
    is_start, is_barrier = is_segment_start(symbols), symbols < 0
    lengths = where(is_start, is_barrier.next_true() - symbols.indices(), 0)
    found = of_length(Trie.of(ids).walk(symbols), lengths)
    is_found = (found >= 0)[(is_start | is_barrier).last_true()]
    return where(is_found, token(found), symbols)[is_start | ~is_found]


def as_unknown(symbols: Array, unknown_id: int, fused: bool = True) -> Array:
    """Replace the characters not yet tokenized by the unknown token: one for each run, with `fused`."""
    tokens = where(symbols < 0, symbols, token(unknown_id))
    return tokens[(symbols < 0) | is_segment_start(symbols)] if fused else tokens


def as_bytes(symbols: Array, ids: Sequence[int]) -> Array:
    """Replace the characters not yet tokenized by the tokens of their UTF-8 bytes, whose ids are `ids`."""
    encoded = utf8.encode(symbols)
    return where(encoded < 0, encoded, token(look_up(ids, encoded.at_least(0))))


def is_among(symbols: Array, ids: Collection[int]) -> Array:
    """Mark the tokens that have one of these ids, in an array of characters and tokens."""
    table = np.zeros(max(ids, default=0) + 2, bool)
    table[list(ids)] = True
    return look_up(table, where(symbols <= FIRST_TOKEN, token(symbols).at_most(len(table) - 1), MISSING))


def keep_only(symbols: Array, kept: Collection[int]) -> Array:
    """Drop each token whose id is not in `kept`, from an array of characters and tokens."""
    return symbols[(symbols > FIRST_TOKEN) | is_among(symbols, kept)]


def spell(symbols: Array, surfaces: Mapping[int, bytes]) -> Array:
    """Replace each token that has an entry in `surfaces` by that entry's bytes, and keep everything else."""
    strings = [surfaces.get(index, b"") for index in range(max(surfaces, default=0) + 1)]
    is_spelled = is_among(symbols, surfaces)
    return rewrite(symbols, strings, where(is_spelled, token(symbols), MISSING), ~is_spelled)


def spell_with_bytes(symbols: Array, pieces: Mapping[int, str], errors: utf8.Errors) -> Array:
    """Replace tokens by their pieces' characters. Each run of byte tokens, like <0x41>, is decoded alone."""
    is_byte = is_among(symbols, [index for index, piece in pieces.items() if piece in _BYTES])
    symbols = insert_before(symbols, is_byte != is_byte.before(), MARK)
    surfaces = {index: _BYTES.get(piece) or piece.encode() for index, piece in pieces.items()}
    symbols = utf8.decode(spell(symbols, surfaces), errors)
    return symbols[symbols != MARK]

"""Builds the nodes that turn tokens back into the text that they stand for."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from seq2onnx.convert.graph.text import utf8
from seq2onnx.convert.graph.text.arrays import Array, where
from seq2onnx.convert.graph.text.symbols import FIRST_TOKEN, MARK, insert_before, rewrite, token
from seq2onnx.convert.graph.text.tables import MISSING, look_up
from seq2onnx.tokenizer.vocabulary import BYTE_PIECES

_BYTES = {piece: bytes([byte]) for byte, piece in enumerate(BYTE_PIECES)}


def is_token_among(symbols: Array, ids: Collection[int]) -> Array:
    """Mark the tokens that have one of these ids, in an array of characters and tokens."""
    table = np.zeros(max(ids, default=0) + 2, bool)
    table[list(ids)] = True
    return look_up(table, where(symbols <= FIRST_TOKEN, token(symbols).at_most(len(table) - 1), MISSING))


def without_tokens(symbols: Array, kept: Collection[int]) -> Array:
    """Drop each token whose id is not in `kept`, from an array of characters and tokens."""
    return symbols[(symbols > FIRST_TOKEN) | is_token_among(symbols, kept)]


def spell(symbols: Array, surfaces: Mapping[int, bytes]) -> Array:
    """Replace each token that has an entry in `surfaces` by that entry's bytes, and keep everything else."""
    strings = [surfaces.get(index, b"") for index in range(max(surfaces, default=0) + 1)]
    is_spelled = is_token_among(symbols, surfaces)
    return rewrite(symbols, strings, where(is_spelled, token(symbols), MISSING), ~is_spelled)


def spell_with_bytes(symbols: Array, pieces: Mapping[int, str], errors: utf8.Errors) -> Array:
    """Replace tokens by their pieces' characters. Each run of byte tokens, like <0x41>, is decoded alone."""
    is_byte = is_token_among(symbols, [index for index, piece in pieces.items() if piece in _BYTES])
    symbols = insert_before(symbols, is_byte != is_byte.before(), MARK)
    surfaces = {index: _BYTES.get(piece) or piece.encode() for index, piece in pieces.items()}
    symbols = utf8.decode(spell(symbols, surfaces), errors)
    return symbols[symbols != MARK]

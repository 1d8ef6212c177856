"""Builds the nodes that handle the characters for which a tokenizer's model has no piece."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from seq2onnx.convert.graph.text import utf8
from seq2onnx.convert.graph.text.arrays import Array, where
from seq2onnx.convert.graph.text.symbols import is_segment_start, token
from seq2onnx.convert.graph.text.tables import Trie, look_up, of_length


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

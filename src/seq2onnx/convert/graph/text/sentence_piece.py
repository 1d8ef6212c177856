"""Builds a SentencePiece model as a graph, for tokenizers that run the SentencePiece library itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from seq2onnx.convert.graph.text.added_tokens import match_added_tokens
from seq2onnx.convert.graph.text.arrays import Array, where
from seq2onnx.convert.graph.text.bpe import Bpe, Merge
from seq2onnx.convert.graph.text.charsmap import read_charsmap
from seq2onnx.convert.graph.text.refusal import inexpressible
from seq2onnx.convert.graph.text.symbols import (
    GAP,
    MARKER,
    SPACE,
    insert_before,
    is_segment_start,
    trailing,
)
from seq2onnx.convert.graph.text.unigram import UNKNOWN_PENALTY, split_unigram
from seq2onnx.convert.graph.text.unknown import as_bytes, as_unknown, match_whole_segments
from seq2onnx.tokenizer.config import AddedToken
from seq2onnx.tokenizer.pieces import BPE, CONTROL, NORMAL, UNIGRAM, UNUSED, USER_DEFINED
from seq2onnx.tokenizer.vocabulary import BYTE_PIECES


def split_pieces(symbols: Array, model: Any, ids: Mapping[str, int], unknown_id: int) -> Array:
    """Add the nodes that tokenize text with a parsed SentencePiece model. `ids` gives each piece's id."""
    trainer = model.trainer_spec
    if trainer.model_type not in (UNIGRAM, BPE) or trainer.treat_whitespace_as_suffix:
        raise inexpressible("a SentencePiece model that is not unigram or BPE with spaces before words")
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == NORMAL}
    user_defined = [piece.piece for piece in model.pieces if piece.type == USER_DEFINED]
    numbered = {piece: ids.get(piece, unknown_id) for piece in (*scores, *user_defined)}
    symbols = _normalize(symbols, model.normalizer_spec, user_defined)
    if trainer.model_type == UNIGRAM:
        lowest = np.float32(min(scores.values())) - np.float32(UNKNOWN_PENALTY)
        scores |= {piece: 0.1 * (len(piece.encode()) - 1) for piece in user_defined}
        values = np.array(list(scores.values()), np.float32)
        symbols = split_unigram(symbols, list(scores), values, list(numbered.values()), float(lowest))
    elif any(piece.type == UNUSED for piece in model.pieces):
        raise inexpressible("a SentencePiece BPE model with unused pieces")
    else:
        symbols = match_added_tokens(symbols, [AddedToken(piece, numbered[piece]) for piece in user_defined])
        symbols = _merge(symbols, scores, {piece: numbered[piece] for piece in scores})
    if trainer.byte_fallback:
        return as_bytes(symbols, [ids.get(piece, unknown_id) for piece in BYTE_PIECES])
    # A run of characters that the model lacks is one piece, which the table of ids may still know.
    known = {piece for piece in numbered if len(piece) == 1}
    strangers = {piece: index for piece, index in ids.items() if piece and known.isdisjoint(piece)}
    return as_unknown(match_whole_segments(symbols, strangers), unknown_id)


def _normalize(symbols: Array, rules: Any, user_defined: list[str]) -> Array:
    charsmap = read_charsmap(rules.precompiled_charsmap) if rules.precompiled_charsmap else None
    outputs = [*(charsmap.replacements if charsmap else ()), *user_defined]
    if not rules.escape_whitespaces or any("  " in text for text in outputs):
        raise inexpressible("a SentencePiece model with its own rules for spaces")
    if rules.add_dummy_prefix and not rules.remove_extra_whitespaces:
        # Even a segment that normalizes to nothing gets the prefix, so it goes in first.
        if (charsmap and " " in charsmap.first_characters) or any(text[0] == " " for text in user_defined):
            raise inexpressible("a normalization rule that starts with a space")
        symbols = insert_before(symbols, is_segment_start(symbols), SPACE)
    if charsmap:
        symbols = charsmap.by_longest_rule(symbols, user_defined)
    if not rules.remove_extra_whitespaces:
        return where(symbols == SPACE, MARKER, symbols)
    symbols = symbols[~((symbols == SPACE) & ((symbols.before() == SPACE) | (symbols.before() < 0)))]
    symbols = where(symbols == SPACE, MARKER, symbols)
    symbols = symbols[~trailing(symbols, symbols == MARKER)]
    return insert_before(symbols, is_segment_start(symbols), MARKER) if rules.add_dummy_prefix else symbols


def _merge(symbols: Array, scores: Mapping[str, float], ids: Mapping[str, int]) -> Array:
    """Apply SentencePiece's BPE, in which any two neighbours that make a piece can join, best score first."""
    ranks = {score: rank for rank, score in enumerate(sorted(set(scores.values()), reverse=True))}
    merges = [
        Merge(piece[:cut], piece[cut:], ranks[score])
        for piece, score in scores.items()
        for cut in range(1, len(piece))
        if all(len(part) == 1 or part in scores for part in (piece[:cut], piece[cut:]))
    ]
    marker = chr(MARKER)
    if marker in scores and not any(marker in piece[1:] for piece in scores):  # words can merge side by side
        symbols = insert_before(symbols, symbols == MARKER, GAP)
    return Bpe(ids, merges).split(symbols)


def surfaces(model: Any, pieces: Mapping[int, str]) -> dict[int, str]:
    """Return the text that SentencePiece decodes each piece to, before it drops a text's leading spaces."""
    if model.denormalizer_spec.precompiled_charsmap:
        raise inexpressible("a SentencePiece model with a denormalizer")
    known = {piece.piece: piece.piece.replace(chr(MARKER), " ") for piece in model.pieces}
    known |= {piece.piece: "" for piece in model.pieces if piece.type == CONTROL}
    known[model.trainer_spec.unk_piece] = model.trainer_spec.unk_surface
    return {index: known.get(piece, piece) for index, piece in pieces.items()}

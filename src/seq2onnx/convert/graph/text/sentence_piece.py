"""Builds SentencePiece as a graph: its normalization map, which `tokenizers` has too, and its models."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from seq2onnx.convert.graph.text import inexpressible, utf8
from seq2onnx.convert.graph.text.arrays import Array, where
from seq2onnx.convert.graph.text.bpe import Bpe, Merge
from seq2onnx.convert.graph.text.characters import grapheme_starts
from seq2onnx.convert.graph.text.symbols import (
    GAP,
    MARKER,
    SPACE,
    insert_before,
    is_segment_start,
    leftmost,
    rewrite,
    trailing,
)
from seq2onnx.convert.graph.text.tables import MISSING, Trie, of_length
from seq2onnx.convert.graph.text.tokens import as_bytes, as_unknown, match_added, match_whole_segments
from seq2onnx.convert.graph.text.unigram import UNKNOWN_PENALTY, split_unigram
from seq2onnx.tokenizer.config import AddedToken
from seq2onnx.tokenizer.pieces import BPE, CONTROL, NORMAL, UNIGRAM, UNUSED, USER_DEFINED
from seq2onnx.tokenizer.vocabulary import BYTE_PIECES

# `tokenizers` looks up a grapheme cluster as a whole only if it has fewer bytes than this.
_SHORT_CLUSTER = 6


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
        symbols = match_added(symbols, [AddedToken(piece, numbered[piece]) for piece in user_defined])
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


class CharsMap:
    """Parses SentencePiece's compiled normalization rules, and adds the nodes that apply them.

    The compiled form is a double-array automaton over bytes, and then the replacements, each ended by a zero.
    """

    def __init__(self, blob: bytes) -> None:
        size = int.from_bytes(blob[:4], "little")
        self._units: list[int] = np.frombuffer(blob, "<u4", size // 4, 4).tolist()
        self._pool = blob[4 + size :]
        self._children: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for place, unit in enumerate(self._units):
            if unit >> 31 == 0 and (byte := unit & 0xFF):
                self._children[place ^ byte].append((byte, place))
        self.replacements: list[str] = []
        self.first_characters = {character for character, _ in self._characters(self._base(0))}
        self._trie = self._by_characters()

    def _base(self, place: int) -> int:
        unit = self._units[place]
        return place ^ (unit >> 10 << ((unit & 1 << 9) >> 6))

    def _characters(self, base: int, read: bytes = b"") -> Iterator[tuple[str, int]]:
        """Yield each UTF-8 character that leads on from an automaton state, with the unit it ends at."""
        for byte, place in self._children.get(base, ()):
            spelled = read + bytes([byte])
            utf8_size = 1 + sum(spelled[0] >= lead for lead in (0xC0, 0xE0, 0xF0))
            if len(spelled) >= utf8_size:
                yield spelled.decode(), place
            else:
                yield from self._characters(self._base(place), spelled)

    def _by_characters(self) -> Trie:
        """Convert SentencePiece's normalization automaton over bytes into a trie over characters.

        States that the automaton shares stay shared, which keeps 200,000 rules in some 30,000 edges.
        """
        states, values, edges = [self._base(0)], [MISSING, MISSING], []
        nodes = {states[0]: 1}
        for state in states:
            for character, place in self._characters(state):
                if (child := self._base(place)) not in nodes:
                    nodes[child] = len(values)
                    states.append(child)
                    values.append(self._add_replacement(child) if self._units[place] & 1 << 8 else MISSING)
                edges.append((nodes[state], ord(character), nodes[child]))
        return Trie(edges, values)

    def _add_replacement(self, state: int) -> int:
        start = self._units[state] & 0x7FFFFFFF
        self.replacements.append(self._pool[start : self._pool.index(0, start)].decode())
        return len(self.replacements) - 1

    def by_longest_rule(self, symbols: Array, protected: Sequence[str]) -> Array:
        """Normalize as SentencePiece does: the longest rule wins, and `protected` strings are kept."""
        lengths, rules = self._trie.longest(symbols)
        if protected:
            own = Trie.of({text: len(self.replacements) + at for at, text in enumerate(protected)})
            kept = own.longest(symbols)
            is_kept = kept.lengths > 0
            lengths, rules = where(is_kept, kept.lengths, lengths), where(is_kept, kept.values, rules)
        starts, covered = leftmost(lengths)
        strings = _code_points([*self.replacements, *protected])
        return rewrite(symbols, strings, where(starts, rules, MISSING), ~covered)

    def by_clusters(self, symbols: Array) -> Array:
        """Normalize as `tokenizers` does, one grapheme cluster at a time.

        The shortest rule that matches at the start of a short cluster replaces all of that cluster.
        """
        found, positions = self._trie.walk(symbols), symbols.indices()
        starts = grapheme_starts(symbols)
        ends = starts.after().next_true()
        sizes = utf8.encoded_sizes(symbols)
        is_short = sizes.cumsum()[ends] - sizes.cumsum(exclusive=1) < _SHORT_CLUSTER
        shortest = where(found >= 0, (found.indices() + 1).column(), _SHORT_CLUSTER).min(axis=0)
        is_whole = starts & is_short & (positions + shortest <= ends + 1)
        is_replaced = is_whole[starts.last_true()]
        rules = of_length(found, where(is_whole, shortest, where(is_replaced, 0, 1)))
        return rewrite(symbols, _code_points(self.replacements), rules, ~is_replaced & (rules < 0))


@lru_cache(2)  # an export builds its tokenizer once for each precision
def read_charsmap(blob: bytes) -> CharsMap:
    return CharsMap(blob)


def _code_points(texts: Sequence[str]) -> list[list[int]]:
    return [list(map(ord, text)) for text in texts]

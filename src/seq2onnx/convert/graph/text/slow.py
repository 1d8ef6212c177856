"""Builds Transformers' slow tokenizers, the codecs of `tokenizer/slow.py`, as graphs."""

from __future__ import annotations

from dataclasses import replace

from seq2onnx.convert.graph.text import byte_level, sentence_piece, utf8
from seq2onnx.convert.graph.text.added_tokens import match_added_tokens
from seq2onnx.convert.graph.text.arrays import Array, where
from seq2onnx.convert.graph.text.characters import PYTHON_WHITESPACE, is_in
from seq2onnx.convert.graph.text.fast import FastGraph
from seq2onnx.convert.graph.text.refusal import inexpressible
from seq2onnx.convert.graph.text.spelling import is_token_among, spell, spell_with_bytes, without_tokens
from seq2onnx.convert.graph.text.symbols import (
    FIRST_TOKEN,
    GAP,
    MARK,
    MARKER,
    ROW,
    SPACE,
    insert_after,
    insert_before,
    interleave,
    is_among,
    is_segment_start,
    leading,
    rewrite,
    starts_with,
    token,
    trailing,
)
from seq2onnx.convert.graph.text.tables import MISSING, Trie, of_length
from seq2onnx.convert.graph.text.unknown import as_bytes
from seq2onnx.tokenizer.pieces import parse_model
from seq2onnx.tokenizer.slow import AlbertCodec, ByteLevelCodec, PieceCodec, SlowCodec, SpacedCodec, T5Codec
from seq2onnx.tokenizer.vocabulary import BYTE_OFFSET


class SlowGraph:
    """Adds the nodes that encode and decode text as one of Transformers' slow tokenizers does."""

    def __init__(self, codec: SlowCodec) -> None:
        if isinstance(codec, AlbertCodec):
            raise inexpressible("ALBERT's own normalization")
        if isinstance(codec, SpacedCodec):
            raise inexpressible("only a list of tokens, to be separated by spaces")
        self._codec, self._config, self._ids = codec, codec.config, codec.ids[0]
        self._added = [replace(added, id=self._ids[added.content]) for added in self._config.added]
        self._unknown_id = self._ids[self._config.unknown_token]

    def split(self, symbols: Array) -> Array:
        """Add the nodes that turn characters into tokens, as a slow Transformers tokenizer does."""
        codec = self._codec
        symbols = self._match_added_tokens(self._prepared(symbols))
        if isinstance(codec, ByteLevelCodec):
            symbols = FastGraph(codec.plain).split(symbols)
        elif isinstance(codec, T5Codec):
            symbols = self._split_anchored(symbols, codec)
        elif isinstance(codec, PieceCodec):
            symbols = self._split_pieces(symbols, codec)
        else:
            symbols = as_bytes(symbols, range(BYTE_OFFSET, BYTE_OFFSET + 256))
        symbols = symbols[symbols != GAP]
        if codec.config.kind.ends_once:
            symbols = symbols[~((symbols == token(codec.frame()[1][0])) & (symbols.after() == ROW))]
        return symbols

    def _prepared(self, symbols: Array) -> Array:
        codec = self._codec
        if isinstance(codec, ByteLevelCodec) and codec.adds_space:
            lacks_space = is_segment_start(symbols) & ~is_in(symbols, PYTHON_WHITESPACE)
            return insert_before(symbols, lacks_space, SPACE)
        if not isinstance(codec, T5Codec):
            return symbols
        symbols = where(symbols == MARKER, SPACE, symbols)
        return insert_before(symbols, is_segment_start(symbols), MARKER) if codec.prefix else symbols

    def _match_added_tokens(self, symbols: Array) -> Array:
        """Replace the text of each added token by the token.

        Unlike in a fast tokenizer, a token that strips whitespace strips it from other tokens too.
        """
        added = self._added
        left = [each.id or 0 for each in added if each.lstrip]
        right = [each.id or 0 for each in added if each.rstrip]
        blank = [each.id or 0 for each in added if each.content.isspace() and each.id not in left + right]
        for each in added:
            if each.single_word:
                raise inexpressible(f"the added token {each.content!r}, which only counts as a whole word")
            if (left or right) and each.content != each.content.strip() and each.id not in blank:
                raise inexpressible(
                    f"the added token {each.content!r}, whose spaces its neighbours may strip"
                )
        if not (blank and (left or right)):
            return match_added_tokens(symbols, added, PYTHON_WHITESPACE)
        symbols = match_added_tokens(symbols, [replace(each, lstrip=False, rstrip=False) for each in added])
        strips_left, strips_right = is_token_among(symbols, left), is_token_among(symbols, right)
        is_space = is_in(symbols, PYTHON_WHITESPACE)
        spaces = is_space & (strips_right[(~is_space).last_true()] | strips_left[(~is_space).next_true()])
        tokens = is_token_among(symbols, blank) & (strips_right.before() | strips_left.after())
        return where(tokens, GAP, symbols)[~spaces]

    def _split_pieces(self, symbols: Array, codec: PieceCodec) -> Array:
        if self._config.kind.splits_off_tag:
            symbols = self._match_tags(symbols)
        model = parse_model(codec.models[0].serialized_model_proto())
        return sentence_piece.split_pieces(symbols, model, self._ids, self._unknown_id)

    def _match_tags(self, symbols: Array) -> Array:
        """Turn a Marian language tag that starts a segment, from >> to the first <<, into one token."""
        positions, is_barrier, closes = symbols.indices(), symbols < 0, starts_with(symbols, "<<")
        ends = (closes | is_barrier).next_true()
        is_tag = is_segment_start(symbols) & starts_with(symbols, ">>") & closes[ends]
        lengths = where(is_tag, ends + 2 - positions, 0)
        tags = Trie.of({piece: index for piece, index in self._ids.items() if piece.startswith(">>")})
        ids = of_length(tags.walk(symbols), lengths)
        covered = (positions + lengths)[(is_tag | is_barrier).last_true()] > positions
        return where(is_tag, token(where(ids < 0, self._unknown_id, ids)), symbols)[is_tag | ~covered]

    def _split_anchored(self, symbols: Array, codec: T5Codec) -> Array:
        """Split segments into tokens as T5's slow tokenizer does.

        A segment that starts with a space is encoded after an anchor text, whose pieces are then dropped.
        """
        is_anchored = (is_segment_start(symbols) & is_among(symbols, [SPACE, MARKER])).after()
        symbols = insert_after(symbols, is_anchored, [MARK, *map(ord, self._config.unknown_token)])
        special = [added.id or 0 for added in self._added if added.special]
        # A GAP tells a special token that was in the text from an unknown token that the model makes.
        symbols = self._split_pieces(insert_before(symbols, is_token_among(symbols, special), GAP), codec)
        symbols = symbols[(symbols != GAP) | is_token_among(symbols, special).after()]
        dropped = symbols == MARK
        for _ in range(codec.anchor_size):
            dropped = dropped | dropped.before()
        symbols = symbols[~dropped]
        is_marker = symbols == token(self._ids.get(chr(MARKER), self._unknown_id))
        return symbols[~(is_marker & (symbols.before() == ROW) & (symbols.after() == GAP))]

    def join(self, symbols: Array) -> Array:
        """Turn tokens back into characters, leaving out the special tokens."""
        codec, special = self._codec, {added.content for added in self._added if added.special}
        pieces = {index: piece for piece, index in codec.ids[1].items() if piece not in special}
        names = {added.content for added in self._added}
        added = {index: piece for index, piece in pieces.items() if piece in names}
        plain = {index: piece for index, piece in pieces.items() if index not in added}
        symbols = without_tokens(symbols, pieces)
        # A GAP keeps the place of a run of plain tokens after an added one, in case it decodes to nothing.
        is_added = is_token_among(symbols, added)
        symbols = insert_before(symbols, is_added.before() & ~is_added & (symbols != ROW), GAP)
        symbols = self._join_plain(symbols, plain)
        is_added = symbols <= FIRST_TOKEN
        if codec.SEPARATOR:
            is_spaced = (is_added & (symbols.before() != ROW)) | ((symbols == GAP) & ~is_added.after())
            symbols = interleave((ord(codec.SEPARATOR), is_spaced), (symbols, None))
        symbols = symbols[symbols != GAP]
        if not added:
            return symbols
        contents = [list(map(ord, added.get(index, ""))) for index in range(max(added) + 1)]
        is_added = symbols <= FIRST_TOKEN
        return rewrite(symbols, contents, where(is_added, token(symbols), MISSING), ~is_added)

    def _join_plain(self, symbols: Array, pieces: dict[int, str]) -> Array:
        codec = self._codec
        if isinstance(codec, ByteLevelCodec):
            surfaces = {index: byte_level.read_bytes(piece) for index, piece in pieces.items()}
            return utf8.decode(spell(symbols, surfaces), "replace")
        if not isinstance(codec, PieceCodec):
            return spell_with_bytes(symbols, pieces, "ignore")
        model = parse_model(codec.models[1].serialized_model_proto())
        symbols = spell_with_bytes(symbols, sentence_piece.surfaces(model, pieces), "replace each byte")
        if codec.config.kind.has_foreign_pieces:
            symbols = where(symbols == MARKER, SPACE, symbols)
        is_space = is_in(symbols, PYTHON_WHITESPACE)
        return symbols[~(leading(symbols, is_space) | trailing(symbols, is_space))]

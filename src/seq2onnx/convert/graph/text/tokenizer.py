"""Builds a whole tokenizer in a graph, which turns rows of UTF-8 into rows of token ids, and back."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from seq2onnx.convert.graph.text import utf8
from seq2onnx.convert.graph.text.arrays import Array
from seq2onnx.convert.graph.text.characters import is_in
from seq2onnx.convert.graph.text.fast import FastGraph
from seq2onnx.convert.graph.text.languages import TargetLanguage
from seq2onnx.convert.graph.text.slow import SlowGraph
from seq2onnx.convert.graph.text.symbols import (
    GAP,
    ROW,
    from_rows,
    insert_after,
    is_row_start,
    replace,
    to_rows,
    token,
)
from seq2onnx.options import GenerationOptions
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.backend import JsonCodec
from seq2onnx.tokenizer.slow import SlowCodec
from seq2onnx.tokenizer.streaming import SPACED
from seq2onnx.tokenizer.tokenizer import VISIBLE

# For each token allowed. A longer text is refused before it is tokenized.
CHARACTERS_PER_TOKEN = 32


class Encoded(NamedTuple):
    """Holds a graph's tokenized texts: their ids, their attention mask, and which of them are blank."""

    ids: Array  # [batch, tokens], padded
    mask: Array
    is_blank: Array  # [batch]


class GraphTokenizer:
    """Adds a tokenizer's nodes to a graph. `limit` is the most tokens that a source may have."""

    def __init__(self, tokenizer: Tokenizer, options: GenerationOptions, limit: int) -> None:
        codec = tokenizer.codec
        assert isinstance(codec, JsonCodec | SlowCodec)
        self._codec = FastGraph(codec) if isinstance(codec, JsonCodec) else SlowGraph(codec)
        self._tokenizer, self._options, self._limit = tokenizer, options, limit
        tokenizer.truncate([0] * (limit + 1), limit)  # refuses a limit with no room for the special tokens

    def encode(self, text: Array, language: TargetLanguage) -> Encoded:
        """Tokenize `text`, which is UTF-8 as uint8 [batch, bytes], padded with zeros."""
        symbols = utf8.decode(self._bytes(text), "fail")
        visible = is_in(symbols, VISIBLE.pattern).cumsum()[symbols == ROW]
        is_blank = visible[1:] == visible[:-1]
        symbols = insert_after(symbols, is_row_start(symbols), list(map(ord, self._options.prefix)))
        symbols = self._codec.split(language.tag(symbols, is_blank))
        before, after = self._tokenizer.languages.source_frame(self._options.src_lang)
        symbols = self._within_limit(symbols[symbols != GAP], self._limit - len(before) - len(after))
        symbols = insert_after(symbols, is_row_start(symbols), list(map(token, before)))
        is_last = (symbols.after() == ROW) & (symbols.indices() < symbols.size() - 1)
        symbols = insert_after(symbols, is_last, list(map(token, after)))
        ids, mask = to_rows(symbols, token(self._tokenizer.pad_id or 0))
        return Encoded(token(ids), mask, is_blank)

    def _bytes(self, text: Array) -> Array:
        scope, most = text.scope, self._limit * CHARACTERS_PER_TOKEN
        rows = text.size().checked(text.size() > 0, "text has no rows")
        # One more column, so that no axis is ever empty.
        padded = scope.join(text.astype(np.int64), rows.count_to().column().filled(0), axis=1)
        kept = (padded > 0).cumsum(axis=1, reverse=1) > 0
        starts = kept & ((padded < 0x80) | (padded >= 0xC0))
        if not self._options.truncation:
            fits = starts.cumsum(axis=1).max() <= most
            return from_rows(padded.checked(fits, f"a text exceeds the limit of {most} characters"), kept)
        if self._tokenizer.truncates_left:
            return from_rows(padded, kept & (starts.cumsum(axis=1, reverse=1, exclusive=1) < most))
        return from_rows(padded, kept & (starts.cumsum(axis=1) <= most))

    def _within_limit(self, symbols: Array, room: int) -> Array:
        is_row, positions = symbols == ROW, symbols.indices()
        if self._tokenizer.truncates_left:
            ranks = is_row.next_true() - positions
        else:
            ranks = positions - is_row.last_true()
        if self._options.truncation:
            return symbols[ranks <= room]
        return symbols.checked(ranks.max() <= room, f"a text exceeds the limit of {self._limit} tokens")

    def decode(self, ids: Array, kept: Array) -> Array:
        """Detokenize the kept entries of `ids` [batch, tokens] into UTF-8, as uint8 [batch, bytes]."""
        symbols = self._codec.join(from_rows(token(ids), kept))
        for pattern in SPACED if self._tokenizer.cleans_up else ():
            symbols = replace(symbols, pattern, pattern.strip())
        return to_rows(utf8.encode(symbols), 0)[0].astype(np.uint8)

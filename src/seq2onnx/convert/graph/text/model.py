"""Assembles `text_model.onnx` from its three parts: the tokenizer, the decoding loop and the detokenizer."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from seq2onnx.convert.graph.builder import Builder, Operand, Value
from seq2onnx.convert.graph.single_file.inputs import BATCH, LoopSettings, complete_inputs
from seq2onnx.convert.graph.single_file.model import generate
from seq2onnx.convert.graph.text import utf8
from seq2onnx.convert.graph.text.arrays import Array, Like, Scope
from seq2onnx.convert.graph.text.characters import is_in
from seq2onnx.convert.graph.text.fast import FastGraph
from seq2onnx.convert.graph.text.languages import TargetLanguage
from seq2onnx.convert.graph.text.slow import SlowGraph
from seq2onnx.convert.graph.text.symbols import (
    GAP,
    ROW,
    from_rows,
    insert_after,
    is_among,
    is_row_start,
    replace,
    to_rows,
    token,
)
from seq2onnx.convert.graph.weights import StoredModel
from seq2onnx.convert.spec import Spec
from seq2onnx.options import GenerationOptions
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.backend import JsonCodec
from seq2onnx.tokenizer.slow import SlowCodec
from seq2onnx.tokenizer.streaming import SPACED
from seq2onnx.tokenizer.tokenizer import VISIBLE

# For each token allowed. A longer text is refused before it is tokenized.
CHARACTERS_PER_TOKEN = 32


def build_text_model(model: StoredModel, tokenizer: Tokenizer, settings: LoopSettings) -> Builder:
    """Build the graph of `text_model.onnx`, which turns UTF-8 text into generated UTF-8 text.

    The order of the nodes matters: `without_loop` cuts out those between `input_ids` and `scores`.
    """
    b, spec, options = Builder("generate_text"), model.spec, settings.options
    scope, graph = Scope(b), GraphTokenizer(tokenizer, options, options.input_limit(spec.encoder.max_length))
    text = Array(scope, b.input("text", np.uint8, [BATCH, "text_bytes"]), np.uint8)
    new_tokens, beams = (
        b.input(name, np.int64, [f"{name}_given"]) if settings.required_inputs else b.value([])
        for name in ("max_new_tokens", "num_beams")
    )
    code = None
    if settings.required_inputs and tokenizer.languages.targets():
        code = Array(scope, b.input("tgt_lang", np.uint8, ["tgt_lang_bytes"]), np.uint8)
    language = TargetLanguage(tokenizer, options, code)
    source = _checked(graph.encode(text, language), spec)
    b.output(source.ids.value, np.int64, [BATCH, "source_length"], "input_ids")

    prompt, first = _decoder_prompt(source, language, settings)
    # The mask waits for the checks on the ids, so that nothing is encoded before them.
    encoded = source.ids.value, source.ids.filled(source.mask.astype(np.int64)).value
    inputs = complete_inputs(b, spec, settings, encoded, prompt, first, new_tokens, beams)
    sequences = Array(scope, generate(b, model, settings, inputs), np.int64)

    generated = scope("Slice", np.int64, sequences, [1], sequences.size(axis=1), [1])
    is_padding = is_among(generated, options.eos_token_id or [-1]).cumsum(axis=1, exclusive=1) > 0
    # A model makes something up for a blank text.
    output = graph.decode(generated, ~(is_padding | source.is_blank.column()))
    b.output(output.value, np.uint8, [BATCH, "output_bytes"], "output")
    b.graph.outputs.insert(0, b.graph.outputs.pop())
    return b


def check_expressible(tokenizer: Tokenizer, settings: LoopSettings, spec: Spec) -> None:
    """Raise an error if the tokenizer cannot be built as a graph, before any weight is written."""
    scope, options = Scope(Builder("trial")), settings.options
    graph = GraphTokenizer(tokenizer, options, options.input_limit(spec.encoder.max_length))
    text = Array(scope, scope.b.input("text", np.uint8, [None, None]), np.uint8)
    source = graph.encode(text, TargetLanguage(tokenizer, options, None))
    graph.decode(source.ids, source.mask)


def _checked(source: _Encoded, spec: Spec) -> _Encoded:
    ids = source.ids.checked(source.ids.size(axis=1) > 0, "text has no tokens")
    is_known = ids.max() < spec.encoder.vocabulary
    ids = ids.checked(is_known, "a text holds a token that the model has no embedding for")
    return source._replace(ids=ids)


def _decoder_prompt(
    source: _Encoded, language: TargetLanguage, settings: LoopSettings
) -> tuple[tuple[Value, Value], Operand]:
    """Return the decoder's start token for each text, with a mask, and the token forced after it."""
    forced, rows = settings.options.forced_bos_token_id, source.is_blank.column()
    start: Like = settings.start
    first: Operand = None if forced is None else [forced]
    if chosen := language.first_tokens():
        start, first = chosen[0], chosen[1].value
    return (rows.filled(start).value, rows.filled(1).value), first


class _Encoded(NamedTuple):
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

    def encode(self, text: Array, language: TargetLanguage) -> _Encoded:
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
        return _Encoded(token(ids), mask, is_blank)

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

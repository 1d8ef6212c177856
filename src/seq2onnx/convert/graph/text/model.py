"""Assembles `text_model.onnx` from its three parts: the tokenizer, the decoding loop and the detokenizer."""

from __future__ import annotations

import numpy as np

from seq2onnx.convert.graph.builder import Builder, Operand, Value
from seq2onnx.convert.graph.single_file.inputs import BATCH, complete_inputs
from seq2onnx.convert.graph.single_file.model import generate
from seq2onnx.convert.graph.single_file.settings import LoopSettings
from seq2onnx.convert.graph.text.arrays import Array, Like, Scope
from seq2onnx.convert.graph.text.languages import TargetLanguage
from seq2onnx.convert.graph.text.symbols import is_among
from seq2onnx.convert.graph.text.tokenizer import Encoded, GraphTokenizer
from seq2onnx.convert.graph.weights import StoredModel
from seq2onnx.convert.spec import Spec
from seq2onnx.tokenizer import Tokenizer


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


def _checked(source: Encoded, spec: Spec) -> Encoded:
    ids = source.ids.checked(source.ids.size(axis=1) > 0, "text has no tokens")
    is_known = ids.max() < spec.encoder.vocabulary
    ids = ids.checked(is_known, "a text holds a token that the model has no embedding for")
    return source._replace(ids=ids)


def _decoder_prompt(
    source: Encoded, language: TargetLanguage, settings: LoopSettings
) -> tuple[tuple[Value, Value], Operand]:
    """Return the decoder's start token for each text, with a mask, and the token forced after it."""
    forced, rows = settings.options.forced_bos_token_id, source.is_blank.column()
    start: Like = settings.start
    first: Operand = None if forced is None else [forced]
    if chosen := language.first_tokens():
        start, first = chosen[0], chosen[1].value
    return (rows.filled(start).value, rows.filled(1).value), first

"""Declares the inputs of `model.onnx`, applies their defaults and limits, and builds the decoder's prompt."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from seq2onnx.convert.graph.builder import Builder, Operand, Shape, Value
from seq2onnx.convert.graph.single_file.settings import LoopSettings
from seq2onnx.convert.spec import Spec

BATCH = "batch_size"
_MOST_BEAMS = 256
_LONGEST = 2**31


@dataclass(frozen=True)
class LoopInputs:
    """Holds the validated inputs of an in-graph decoding loop: source ids, prompt, beam count and lengths.

    Sizes and lengths have shape [1], and a length includes the decoder's prompt.
    """

    ids: Value
    mask: Value
    batch: Value
    beams: Value
    prompt: Value  # [batch, tokens]: the start token and the prefix
    prompt_mask: Value
    prompt_length: Value
    max_length: Value
    forced_first: Operand  # [1]: the token after a lone start token. A negative one or None forces nothing.


def declare_inputs(b: Builder, spec: Spec, settings: LoopSettings) -> LoopInputs:
    """Add the inputs of `model.onnx` to a graph, with nodes that check them."""

    def optional(name: str, shape: Shape) -> Value:
        """Declare a graph input for which an empty tensor selects the default value."""
        value = b.input(name, np.int64, shape)
        if not settings.required_inputs:
            value.const_value = ir.Tensor(np.zeros([0] * len(shape), np.int64), name=name)
            b.graph.register_initializer(value)
        return value

    ids = b.input("input_ids", np.int64, [BATCH, "source_length"])
    mask = b.input("attention_mask", np.int64, [BATCH, "source_length"])
    new_tokens = optional("max_new_tokens", ["max_new_tokens_given"])
    beams = optional("num_beams", ["num_beams_given"])
    prefix = optional("decoder_input_ids", ["prefix_rows", "prefix_length"])
    prefix_mask = optional("decoder_attention_mask", ["prefix_mask_rows", "prefix_mask_length"])

    ids = _checked_source(b, ids, mask, spec.encoder.max_length)
    mask = b("Reshape", mask, b("Shape", ids))  # so that nothing reads it before those checks
    prompt, prompt_mask = _prompt(b, prefix, prefix_mask, b.size(ids, 0), settings.start)
    forced = settings.options.forced_bos_token_id
    first = None if forced is None else [forced]
    return complete_inputs(b, spec, settings, (ids, mask), (prompt, prompt_mask), first, new_tokens, beams)


def complete_inputs(
    b: Builder,
    spec: Spec,
    settings: LoopSettings,
    source: tuple[Value, Value],
    decoder_prompt: tuple[Value, Value],
    forced_first: Operand,
    new_tokens: Value,
    beams: Value,
) -> LoopInputs:
    """Apply the defaults and limits for beams and lengths, and gather the decoding loop's inputs.

    `source` and `decoder_prompt` are each ids and a mask. An empty `new_tokens` or `beams` means the default.
    """
    (ids, mask), (prompt, prompt_mask) = source, decoder_prompt
    beams = _given_or(b, beams, [settings.options.num_beams], "num_beams")
    in_range = b("And", b("Greater", beams, 0), b("LessOrEqual", beams, _MOST_BEAMS))
    beams = b.require(beams, in_range, f"num_beams must be from 1 to {_MOST_BEAMS}")
    if limit := spec.decoder.max_length:
        fits = b("LessOrEqual", b.size(prompt, 1), limit)
        prompt = b.require(prompt, fits, f"decoder_input_ids and the start token exceed {limit} tokens")
    length = b.size(prompt, 1)
    max_length = _max_length(b, new_tokens, length, limit, settings)
    return LoopInputs(ids, mask, b.size(ids, 0), beams, prompt, prompt_mask, length, max_length, forced_first)


def _checked_source(b: Builder, ids: Value, mask: Value, limit: int | None) -> Value:
    checked = b.require(ids, b("Greater", b("Size", ids), 0), "input_ids is empty")
    checked = b.require(checked, _same_shape(b, ids, mask), "attention_mask must be shaped like input_ids")
    if limit is None:
        return checked
    fits = b("LessOrEqual", b.size(ids, 1), limit)
    return b.require(checked, fits, f"input_ids exceeds the model's limit of {limit} tokens")


def _max_length(
    b: Builder, new_tokens: Value, prompt_length: Value, positions: int | None, settings: LoopSettings
) -> Value:
    options = settings.options
    default: Operand = [options.length_limits(0)[1]]
    if options.max_new_tokens is None and options.max_length is not None:
        default = b("Sub", default, prompt_length)
    new_tokens = _given_or(b, new_tokens, default, "max_new_tokens")
    problem = "max_new_tokens must be at least 1, and set if decoder_input_ids fills the default length"
    new_tokens = b.require(new_tokens, b("Greater", new_tokens, 0), problem)
    # The last token is never fed back, so it needs no position.
    room = b("Sub", positions + 1 if positions else _LONGEST - 1, prompt_length)
    return b("Add", prompt_length, b("Where", b("Less", new_tokens, room), new_tokens, room))


def _prompt(b: Builder, prefix: Value, mask: Value, batch: Value, start: int) -> tuple[Value, Value]:
    starts, ones = (b("Expand", [token], b.join(batch, 1)) for token in (start, 1))
    has_mask = b("Greater", b("Size", mask), 0)
    matches = b("Or", b("Not", has_mask), _same_shape(b, prefix, mask))
    prefix = b.require(prefix, matches, "decoder_attention_mask must be shaped like decoder_input_ids")

    bare, given = b.subgraph("no_prefix"), b.subgraph("prefix")
    bare.output(starts, np.int64)
    bare.output(ones, np.int64)
    rows, shape = given.size(prefix, 0), given.join(batch, given.size(prefix, 1))
    fits = given("Or", given("Equal", rows, batch), given("Equal", rows, 1))
    shape = given.require(shape, fits, "decoder_input_ids must have one row, or one for each input")
    ids = given("Expand", prefix, shape)
    # An absent mask has no values, so the ones behind it take its place.
    flat = given("Concat", given("Reshape", mask, [-1]), given("Expand", [1], _count(given, prefix)), axis=0)
    visible = given("Reshape", given("Slice", flat, [0], _count(given, prefix)), given("Shape", prefix))
    visible = given("Expand", visible, shape)
    # As in Transformers, the start token is prepended only when no row begins with it.
    begun = given.cast(given("Equal", given("Slice", ids, [0], [1], [1]), start), np.float32)
    skipped = given.cast(given("Reshape", given("ReduceMax", begun), [1]), np.int64)
    for first, rest in ((starts, ids), (ones, visible)):
        given.output(given("Slice", given("Concat", first, rest, axis=1), skipped, [_LONGEST], [1]), np.int64)
    prompt, prompt_mask = b.choose(b("Greater", b("Size", prefix), 0), given, bare)
    return prompt, prompt_mask


def _count(b: Builder, x: Value) -> Value:
    return b("Reshape", b("Size", x), [1])


def _given_or(b: Builder, given: Value, default: Operand, name: str) -> Value:
    value = b("Slice", b("Concat", given, default, axis=0), [0], [1])
    return b.require(value, b("Less", b("Size", given), 2), f"{name} must hold one number")


def _same_shape(b: Builder, first: Value, second: Value) -> Value:
    return b("And", *(b("Equal", b.size(first, axis), b.size(second, axis)) for axis in (0, 1)))

"""Builds the logits processors of `model.onnx`, which ban and force tokens in Transformers' order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import inf

import numpy as np

from seq2onnx.convert.graph.builder import Builder, Operand, Value
from seq2onnx.convert.graph.single_file.inputs import LoopInputs
from seq2onnx.options import GenerationOptions

# Tokens, and whether each is banned. The tokens broadcast to the shape of the second, [rows, count].
Ban = tuple[Operand, Value]
_NO_TOKEN = -1


def process_logits(
    b: Builder, log_probs: Value, tokens: Value, inputs: LoopInputs, options: GenerationOptions
) -> Value:
    """Ban and force next tokens in `log_probs` [rows, vocabulary], given the `tokens` generated so far."""
    if bans := list(_bans(b, tokens, inputs, options)):
        ids = b("Concat", *(b("Expand", ids, b("Shape", banned)) for ids, banned in bans), axis=1)
        penalties = b("Where", b("Concat", *(banned for _, banned in bans), axis=1), -inf, 0.0)
        log_probs = b("ScatterElements", log_probs, ids, penalties, axis=1, reduction="add")
    if inputs.forced_first is not None:
        is_first = b("And", b("Equal", b.size(tokens, 1), 1), b("GreaterOrEqual", inputs.forced_first, 0))
        log_probs = _force(b, log_probs, inputs.forced_first, is_first)
    if options.forced_eos_token_id:
        is_last = b("Equal", b("Add", b.size(tokens, 1), 1), inputs.max_length)
        log_probs = _force(b, log_probs, options.forced_eos_token_id, is_last)
    return log_probs


def _bans(b: Builder, tokens: Value, inputs: LoopInputs, options: GenerationOptions) -> Iterator[Ban]:
    if options.no_repeat_ngram_size:
        yield tokens, _repeats(b, tokens, options.no_repeat_ngram_size - 1)
    # Transformers never bans an end token on its own.
    ends = options.eos_token_id
    if phrases := [words for words in options.bad_words_ids if len(words) > 1 or words[0] not in ends]:
        yield [words[-1] for words in phrases], _completes(b, tokens, phrases)
    if ends and options.length_limits(0)[0]:
        least: Operand = options.length_limits(0)[0]
        if options.min_new_tokens is not None:
            least = b("Add", inputs.prompt_length, least)
        too_short = b("Less", b.size(tokens, 1), least)
        yield ends, b("Expand", too_short, b.join(b.size(tokens, 0), len(ends)))


def _repeats(b: Builder, tokens: Value, context: int) -> Value:
    """Mark each earlier token that would repeat an n-gram if generated next, where n is `context` + 1."""
    if context == 0:
        return b("Equal", tokens, tokens)
    padded = _pad_left(b, tokens, context)
    windows = b("Add", b("Unsqueeze", b.count_to(b.size(tokens, 1)), [1]), np.arange(context))
    return _all(b, b("Equal", b("Gather", padded, windows, axis=1), _tail(b, padded, context)))


def _completes(b: Builder, tokens: Value, phrases: Sequence[Sequence[int]]) -> Value:
    """Mark, for each row of generated tokens, the banned phrases that one more token would complete."""
    context = max(map(len, phrases)) - 1
    if context == 0:
        return b("Expand", np.array(True), b.join(b.size(tokens, 0), len(phrases)))
    padded = [[_NO_TOKEN] * (context + 1 - len(words)) + [*words[:-1]] for words in phrases]
    heads = np.array(padded, np.int64)
    same = b("Equal", _tail(b, _pad_left(b, tokens, context), context), heads)
    # Transformers skips a phrase that is longer than the tokens so far.
    applies = b("GreaterOrEqual", b.size(tokens, 1), [len(words) for words in phrases])
    return b("And", _all(b, b("Or", same, heads == _NO_TOKEN)), applies)


def _force(b: Builder, log_probs: Value, tokens: Operand, now: Value) -> Value:
    shape = b.join(b.size(log_probs, 0), b("Shape", tokens))
    others = b("Add", log_probs, b("Where", now, -inf, 0.0))
    floor = b("Expand", b("Where", now, 0.0, -inf), shape)
    return b("ScatterElements", others, b("Expand", tokens, shape), floor, axis=1, reduction="max")


def _pad_left(b: Builder, tokens: Value, count: int) -> Value:
    return b("Concat", b("Expand", [_NO_TOKEN], b.join(b.size(tokens, 0), count)), tokens, axis=1)


def _tail(b: Builder, tokens: Value, count: int) -> Value:
    """Return the last `count` tokens of each row, as [rows, 1, count]."""
    return b("Gather", tokens, np.arange(-count, 0)[None], axis=1)


def _all(b: Builder, flags: Value) -> Value:
    return b.cast(b("ReduceMin", b.cast(flags, np.float32), [-1], keepdims=0), bool)

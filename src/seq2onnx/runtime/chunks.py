"""Cuts a long text into chunks that a model can summarize, for the option `chunk_tokens`."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from seq2onnx.errors import InputError
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.inputs import InputTokenizer
from seq2onnx.tokenizer.sentences import split_document

# Chunks aim a little short, so that few are too long once their ends have moved to a boundary.
_FILL = 0.9
# A round must leave at most this share of its tokens, which keeps the time linear in the text's length.
_MOST_LEFT = 0.9
_SPACES = re.compile(r"\s+")


def chunks_of(
    instruction: str,
    text: str,
    sources: InputTokenizer,
    settings: DecodingSettings,
    language: str | None,
    summarized: int,
) -> tuple[list[str], int]:
    """Cut a text into inputs that fit `chunk_tokens`, each after the instruction. Also count its tokens.

    If the text is the summaries of an earlier round, `summarized` is the count of that round's text.
    """
    frame = sources.count(instruction)
    room = min(settings.options.chunk_tokens or sources.limit, sources.limit) - frame

    def count(part: str) -> int:
        return sources.count(instruction + part) - frame

    if (tokens := count(text)) > room:
        if room < (least := max(1, min(settings.min_length, settings.max_length) - 1)):
            raise _too_small(
                f"It leaves {max(room, 0):,} tokens for the text, and a summary has at least {least:,}."
            )
        if summarized and tokens > summarized * _MOST_LEFT:
            raise _too_small(f"A text of {summarized:,} tokens gave summaries of {tokens:,}.")
    return [instruction + chunk for chunk in _cut(text, room, count, language)], tokens


def _cut(text: str, room: int, count: Callable[[str], int], language: str | None) -> list[str]:
    """Cut a text into chunks of about equal length, in each of which `count` finds at most `room` tokens."""
    if (tokens := count(text)) <= room:
        return [text]
    if len(text := text.strip()) < 2:
        raise _too_small("It leaves no room for one character.")
    boundaries, chunks = _boundaries(text, language), math.ceil(tokens / (room * _FILL))
    cuts = sorted({_nearest(boundaries, len(text) * number // chunks) for number in range(1, chunks)})
    parts = (text[start:end].strip() for start, end in pairwise([0, *cuts, len(text)]))
    return [chunk for part in parts for chunk in _cut(part, room, count, language)]


def _too_small(reason: str) -> InputError:
    return InputError.naming(
        "`chunk_tokens` is too small for the summaries to shrink. {} Raise it, or ask for shorter summaries "
        "with `max_new_tokens`.",
        reason,
    )


def _boundaries(text: str, language: str | None) -> Sequence[int]:
    """List where a text may be cut: between its sentences, or else between its words, or else anywhere."""
    document = split_document(text, language)
    lengths = (
        len(gap + sentence) for gap, sentence in zip(document.gaps, document.sentences[:-1], strict=False)
    )
    return list(accumulate(lengths)) or [gap.start() for gap in _SPACES.finditer(text)] or range(1, len(text))


def _nearest(rising: Sequence[int], target: int) -> int:
    after = bisect_left(rising, target)
    return min(rising[max(after - 1, 0) : after + 1], key=lambda each: abs(each - target))

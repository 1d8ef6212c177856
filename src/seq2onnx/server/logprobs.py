"""Reports log-probabilities by each token's text, as OpenAI does, where `generate` gives ids."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from seq2onnx.results import Hypothesis
from seq2onnx.runtime.decoding.beams import common_prefix_length

if TYPE_CHECKING:
    from seq2onnx.tokenizer import Tokenizer

_LONGEST_CONTEXT = 16  # ids; a longer run of tokens without text is no unfinished character


class TokenLogprob(NamedTuple):
    """One output token with its log-probability, and the likeliest tokens at its position."""

    text: str
    logprob: float
    top: list[tuple[str, float]]  # best first
    offset: int  # in the output's text


def token_logprobs(
    tokenizer: Tokenizer, output: Hypothesis, end: int | None, skip_special_tokens: bool = True
) -> list[TokenLogprob]:
    """List the text and log-probability of each of an output's tokens that starts before the offset `end`.

    A token's text is what it adds to the tokens before it, so that the texts join to the output's. That of a
    skipped special token is its name.
    """
    found: list[TokenLogprob] = []
    context: list[int] = []  # from the last token that had text
    shown, before, offset = 0, "", 0

    def added(token: int) -> str:
        after = tokenizer.decode([*context, token], skip_special_tokens).rstrip("\ufffd")
        return after[common_prefix_length(before, after) :]

    def special_name(token: int) -> str:
        return tokenizer.decode([token], skip_special_tokens=False).strip("\ufffd")

    tops = output.top_logprobs or [[]] * len(output.token_ids)
    for token, logprob, top in zip(output.token_ids, output.token_logprobs or [], tops, strict=True):
        if end is not None and offset >= end:
            break
        text = added(token)
        # A later token may have cleaned this one's space away, as a full stop does.
        written = text if output.text.startswith(text, offset) else text.lstrip(" ")
        name = written if text else special_name(token)
        others = [
            (name if each == token else added(each) or special_name(each), value) for each, value in top
        ]
        found.append(TokenLogprob(name, logprob, others, offset))
        offset += len(written)
        context.append(token)
        if text:
            context, shown = context[shown:], len(context) - shown
        elif len(context) > _LONGEST_CONTEXT + shown:
            del context[shown]
        before = tokenizer.decode(context, skip_special_tokens).rstrip("\ufffd")
    return found

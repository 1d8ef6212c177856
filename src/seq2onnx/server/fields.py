"""Turns the fields of a completion request, which are OpenAI's and our own, into generation options."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, Field

from seq2onnx.options.generation import OPTIONS
from seq2onnx.runtime.notices import Notice
from seq2onnx.server.config import ApiError, Config
from seq2onnx.server.validation import Body, Flag, Inputs, must_be

# OpenAI's fields that we lack, with the values that ask for nothing, and what to do instead.
Unsupported = Mapping[str, tuple[list[object], str]]

_ALIASES = {"max_tokens": "max_new_tokens", "n": "num_return_sequences", "logit_bias": "sequence_bias"}
_UNSUPPORTED: Unsupported = {
    "echo": ([False], "The output does not continue its prompt. To score a given output, use /v1/score."),
    "suffix": ([""], "Leave it out."),
    "frequency_penalty": ([0], "Use repetition_penalty or no_repeat_ngram_size."),
    "presence_penalty": ([0], "Use repetition_penalty or no_repeat_ngram_size."),
}

# The numbers below are OpenAI's own limits.
Length = Annotated[int | None, Field(ge=0), must_be("an integer of at least 0")]
TopCount = Annotated[int | None, Field(ge=0, le=20), must_be("an integer from 0 to 20")]
_Stop = Annotated[str, Field(min_length=1)]
_Stops = Annotated[
    _Stop | Annotated[list[_Stop], Field(max_length=4)] | None,
    must_be("a string or a list of up to 4, none of them empty"),
]
_LogitBias = Annotated[
    dict[Annotated[str, Field(pattern=r"^\d{1,18}$")], Annotated[float, Field(ge=-100, le=100)]] | None,
    must_be('token ids that each have a number from -100 to 100, as in {"5": 2}'),
]
# The option takes regular expressions, and a client's could run for ever.
_PlainText = Annotated[str, AfterValidator(re.escape)]
_Protected = Annotated[bool | _PlainText | list[bool | _PlainText], must_be("true, or a list of strings")]


@dataclass(frozen=True)
class Completion:
    """A checked request for generated text, from either the completions route or the chat route."""

    prompts: list[object]  # for a chat, the text of its last user message
    options: dict[str, Any]
    names: Mapping[str, str]  # by option: the field that the client sent, or else OpenAI's
    stops: list[str]
    stream: bool
    stream_usage: bool
    generates: bool  # not with max_tokens 0
    notices: Sequence[Notice] = ()  # about what was sent and is not used
    chat: Sequence[Mapping[str, str]] = ()  # a chat's messages, each with a role and content


class StreamOptions(BaseModel, strict=True, extra="forbid"):
    """Says what a stream sends besides its text."""

    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class GenerationBody(Body):
    """Holds the fields that completions and chats share."""

    option_of: ClassVar[Mapping[str, str]] = {name: name for name in OPTIONS} | _ALIASES

    max_tokens: Length = None
    max_new_tokens: Length = None
    best_of: Any = None
    logit_bias: _LogitBias = None
    protect: _Protected = False
    seed: Annotated[int | None, must_be("an integer")] = None
    stop: _Stops = None
    stream: Flag = False
    stream_options: Annotated[StreamOptions | None, must_be("an object with only include_usage")] = None

    def completion(self, prompts: list[object], given: dict[str, Any]) -> Completion:
        """Turn this request body and its prompts into a validated request for generated text.

        `given` holds the generation options, under the client's names.
        """
        if self.best_of not in (None, given.get("n", 1)):
            message = "best_of other than n is not supported. To search among candidates, use num_beams."
            raise ApiError(message, "best_of", code="unsupported_parameter")
        if self.stream_options and self.stream_options.model_fields_set and not self.stream:
            message = "stream_options needs stream. Set stream to true, or leave it out."
            raise ApiError(message, "stream_options")
        if self.seed is not None:
            given["seed"] %= 1 << 63  # OpenAI's may be negative
        if biases := given.pop("logit_bias", None):
            given["logit_bias"] = [[[int(token)], bias] for token, bias in biases.items()]

        names = {option: name for name, option in self.option_of.items()}
        names |= {self.option_of.get(name, name): name for name in given}
        length = names["max_new_tokens"]
        if "max_length" in given and length not in given:
            names["max_new_tokens"] = "max_length"
        if not (generates := given.get(length) != 0):
            if given.get("min_new_tokens"):
                message = f"min_new_tokens is above {length}, which is 0. Lower one or raise the other."
                raise ApiError(message, length)
            given[length] = 1  # the least that the other options can be checked against

        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        with_usage = bool(self.stream_options and self.stream_options.include_usage)
        return Completion(prompts, self.convert(given), names, stops, self.stream, with_usage, generates)


class CompletionBody(GenerationBody):
    """Asks for the model's output for each prompt."""

    prompt: Inputs
    logprobs: TopCount = None


def parse_completion(fields: dict[str, Any], config: Config) -> Completion:
    """Validate the fields of a request to `/v1/completions`."""
    refuse_unsupported(fields, _UNSUPPORTED)
    request, given = CompletionBody.check(fields, config)
    return request.completion(request.prompt, given)


def refuse_unsupported(fields: dict[str, Any], unsupported: Unsupported) -> None:
    """Refuse a request that turns on a feature this server lacks, and drop the fields that leave one off."""
    for name, (harmless, remedy) in unsupported.items():
        if name in fields and fields.pop(name) not in harmless:
            raise ApiError(f"{name} is not supported. {remedy}", name, code="unsupported_parameter")

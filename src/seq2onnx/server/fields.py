"""A request's fields, turned into generation options. Each is honoured or refused by name."""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from seq2onnx.errors import OptionError, options_in, respell
from seq2onnx.options.generation import OPTIONS, convert
from seq2onnx.runtime.notices import Notice
from seq2onnx.server.config import ApiError, Config

# OpenAI's fields that we lack, with the values that ask for nothing, and what to do instead.
Unsupported = Mapping[str, tuple[list[object], str]]

_ALIASES = {"max_tokens": "max_new_tokens", "n": "num_return_sequences", "logit_bias": "sequence_bias"}
# What `completion_of` reads besides the generation options.
COMMON_FIELDS = (*_ALIASES, "best_of", "stop", "stream", "stream_options", "user")
_UNSUPPORTED: Unsupported = {
    "echo": ([False], "The output does not continue its prompt. To score a given output, use /v1/score."),
    "suffix": ([""], "Leave it out."),
    "frequency_penalty": ([0], "Use repetition_penalty or no_repeat_ngram_size."),
    "presence_penalty": ([0], "Use repetition_penalty or no_repeat_ngram_size."),
}
_MAX_STOPS, _MAX_BIAS, _MAX_LOGPROBS = 4, 100, 20  # OpenAI's own limits
_MAX_OPTION_SIZE = 4096  # characters or token ids in any field but the input
_MAX_FIELDS = 256
# Python's Unicode normalization is quadratic in a run of combining marks, and holds the GIL throughout.
_MAX_MARKS = 255
_MARK = r"[\p{Mark}\p{Grapheme_Extend}]"
_TOO_MANY_MARKS = regex.compile(rf"(?<!{_MARK}){_MARK}{{{_MAX_MARKS + 1}}}")


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, str]]  # each with a role and content


@dataclass(frozen=True)
class Completion:
    prompts: list[object] | Chat
    options: dict[str, Any]
    names: Mapping[str, str]  # by option: the field that the client sent, or else OpenAI's
    stops: list[str]
    stream: bool
    stream_usage: bool
    generates: bool  # not with max_tokens 0
    notices: Sequence[Notice] = ()  # about what was sent and is not used

    def refusal(self, message: str, param: str | None = None) -> ApiError:
        names = {name: name for name in OPTIONS} | dict(self.names)
        return refusal(message, names, param)


def refusal(message: str, names: Mapping[str, str], param: str | None = None) -> ApiError:
    """An error in the client's own words."""
    at_fault = param or next((name for name in options_in(message) if name in names), None)
    return ApiError(respell(message, names), at_fault and names.get(at_fault, at_fault))


def parse_completion(body: bytes, config: Config) -> Completion:
    fields = parse_fields(body, config)
    return completion_of(inputs_of(fields, "prompt", config), fields, {}, {})


def completion_of(
    prompts: list[object] | Chat, fields: dict[str, Any], unsupported: Unsupported, aliases: dict[str, str]
) -> Completion:
    """`unsupported` and `aliases` are the route's own."""
    _refuse_unsupported(fields, {**_UNSUPPORTED, **unsupported})
    refuse_large(fields)
    typed(fields, "user", str, "a string")  # it names the caller, and never affects the output
    stream = bool(typed(fields, "stream", bool, "true or false"))
    stream_usage = _wants_usage(typed(fields, "stream_options", dict, "an object"), stream)
    stops = _stops(fields.pop("stop", []))
    aliases = aliases | _ALIASES
    names = {ours: theirs for theirs, ours in aliases.items()}
    names |= {aliases.get(name, name): name for name in fields}
    if "max_length" in fields and names["max_new_tokens"] not in fields:
        names["max_new_tokens"] = "max_length"
    generates = _take_openai_values(fields, names)
    return Completion(
        prompts, convert_options(fields, aliases), names, stops, stream, stream_usage, generates
    )


def parse_fields(body: bytes, config: Config) -> dict[str, Any]:
    """The fields that are not null, other than the model's name, which is checked."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not valid JSON in UTF-8 ({error}).") from None
    if not isinstance(fields, dict):
        raise ApiError("The body must be a JSON object that holds the request's fields.")
    if len(fields) > _MAX_FIELDS:
        raise ApiError(
            f"The body has {len(fields):,} fields, and this server takes {_MAX_FIELDS}. Send fewer."
        )
    fields = {name: value for name, value in fields.items() if value is not None}
    check_model(fields.pop("model", config.name), config)
    return fields


def check_model(name: object, config: Config) -> None:
    if not isinstance(name, str):
        raise ApiError("model must be a string.", "model")
    if config.checks_name and name != config.name:
        message = f"There is no model {reprlib.repr(name)}. This server has {config.name!r}."
        raise ApiError(message, "model", 404, "model_not_found")


def inputs_of(fields: dict[str, Any], name: str, config: Config) -> list[object]:
    value = fields.pop(name, None)
    if isinstance(value, str):
        value = [value]
    if not isinstance(value, list) or not value:
        raise ApiError(f"{name} must be a string, a list of token ids, or a list of either.", name)
    if isinstance(value[0], int):
        return [value]
    if len(value) > config.max_inputs:
        message = f"{name} has {len(value):,} inputs, and this server takes {config.max_inputs:,} at once."
        raise ApiError(f"{message} Send them in several requests.", name)
    refuse_many_marks(value, name)
    return value


def refuse_many_marks(inputs: Iterable[object], name: str) -> None:
    """Refuse a text with a run of combining marks, such as accents, far longer than any script needs."""
    for text in inputs:
        if isinstance(text, str) and _TOO_MANY_MARKS.search(text, concurrent=True):
            raise ApiError(f"{name} has over {_MAX_MARKS} combining marks in a row. Remove them.", name)


def typed(fields: dict[str, Any], name: str, kind: type, expected: str) -> Any:
    value = fields.pop(name, None)
    if value is not None and not isinstance(value, kind):
        raise ApiError(f"{name} must be {expected}, not {reprlib.repr(value)}.", name)
    return value


def refuse_large(fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        if _size(value) > _MAX_OPTION_SIZE:
            message = f"{name[:100]} has over {_MAX_OPTION_SIZE:,} characters or ids. Shorten it."
            raise ApiError(message, name[:100])


def convert_options(fields: Mapping[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, value in fields.items():
        ours = aliases.get(name, name)
        if ours in options:
            first, second = sorted((each for each in fields if aliases.get(each, each) == ours), key=len)[:2]
            raise ApiError(f"{first} and {second} mean the same. Send only one.", first)
        try:
            options[ours] = convert(ours, value)
        except OptionError as error:
            raise ApiError(respell(error, {ours: name}), name[:100]) from None
    return options


def _size(value: object) -> int:
    """Characters and numbers at any depth. Each item of a list counts one more."""
    size, unseen = 0, [value]
    while unseen and size <= _MAX_OPTION_SIZE:
        item = unseen.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, list | dict):
            size += len(item)
            unseen += [*item, *item.values()] if isinstance(item, dict) else item
    return size


def _refuse_unsupported(fields: dict[str, Any], unsupported: Unsupported) -> None:
    for name, (harmless, remedy) in unsupported.items():
        if name in fields and fields.pop(name) not in harmless:
            raise ApiError(f"{name} is not supported. {remedy}", name, code="unsupported_parameter")
    if fields.pop("best_of", None) not in (None, fields.get("n", 1)):
        message = "best_of other than n is not supported. To search among candidates, use num_beams."
        raise ApiError(message, "best_of", code="unsupported_parameter")


def _wants_usage(stream_options: dict[str, Any] | None, stream: bool) -> bool:
    if not stream_options:
        return False
    if not stream:
        raise ApiError("stream_options needs stream. Set stream to true, or leave it out.", "stream_options")
    wanted = typed(stream_options, "include_usage", bool, "true or false")
    for name, value in stream_options.items():
        if name != "include_obfuscation" or value:
            raise ApiError(f"stream_options.{name[:100]} is not supported. Leave it out.", "stream_options")
    return bool(wanted)


def _stops(stop: object) -> list[str]:
    stops = [stop] if isinstance(stop, str) else stop
    if (
        not isinstance(stops, list)
        or len(stops) > _MAX_STOPS
        or not all(isinstance(s, str) and s for s in stops)
    ):
        raise ApiError(f"stop must be a string or a list of up to {_MAX_STOPS}, none of them empty.", "stop")
    return stops


def _take_openai_values(fields: dict[str, Any], names: Mapping[str, str]) -> bool:
    """Rewrites the values that OpenAI spells otherwise. Returns whether any token is to be generated."""
    if type(fields.get("seed")) is int:
        fields["seed"] %= 1 << 63  # OpenAI's may be negative
    if "protect" in fields:
        fields["protect"] = _literally(fields["protect"])
    if (biases := fields.pop("logit_bias", {})) != {}:
        fields["logit_bias"] = _sequence_bias(biases)
    name = names.get("logprobs", "logprobs")
    if name in fields and not (type(fields[name]) is int and 0 <= fields[name] <= _MAX_LOGPROBS):
        expected = f"an integer from 0 to {_MAX_LOGPROBS}"
        raise ApiError(f"{name} must be {expected}, not {reprlib.repr(fields[name])}.", name)
    name = names["max_new_tokens"]
    if name == "max_length" or type(fields.get(name)) is not int or fields[name] > 0:
        return True
    if fields[name] < 0:
        raise ApiError(f"{name} must be an integer of at least 0, not {reprlib.repr(fields[name])}.", name)
    if fields.get("min_new_tokens"):
        raise ApiError(f"min_new_tokens is above {name}, which is 0. Lower one or raise the other.", name)
    fields[name] = 1  # the least that the other options can be checked against
    return False


def _literally(patterns: Any) -> Any:
    """The options take strings for regular expressions, and a client's could run for ever."""
    if isinstance(patterns, list):
        return [re.escape(each) if isinstance(each, str) else each for each in patterns]
    return re.escape(patterns) if isinstance(patterns, str) else patterns


def _sequence_bias(biases: object) -> list[object]:
    if not isinstance(biases, dict) or not all(
        token.isdecimal() and len(token) < 19 and type(bias) in (int, float) and abs(bias) <= _MAX_BIAS
        for token, bias in biases.items()
    ):
        message = (
            f'logit_bias must give token ids a number from -{_MAX_BIAS} to {_MAX_BIAS}, as in {{"5": 2}}.'
        )
        raise ApiError(message, "logit_bias")
    return [[[int(token)], float(bias)] for token, bias in biases.items()]

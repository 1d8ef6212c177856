"""A completion request's fields, turned into generation options. Each is honoured or refused by name."""

from __future__ import annotations

import json
import re
import reprlib
from dataclasses import dataclass
from typing import Any

from seq2onnx.errors import OptionError
from seq2onnx.options.generation import OPTIONS, convert
from seq2onnx.options.naming import mentioned_options, rename_options
from seq2onnx.server.config import ApiError, Config

_OUR_NAMES = {"max_tokens": "max_new_tokens", "n": "num_return_sequences"}
# OpenAI's fields that we lack, with the value that turns each off and what to do instead.
_UNSUPPORTED: dict[str, tuple[object, str]] = {
    "echo": (False, "The output of an encoder-decoder model does not continue its prompt."),
    "suffix": ("", "Leave it out."),
    "logprobs": (None, "Set output_scores to get each choice's summed log-probability."),
    "logit_bias": ({}, "To ban tokens, use suppress_tokens or bad_words_ids."),
    "frequency_penalty": (0, "Use repetition_penalty or no_repeat_ngram_size."),
    "presence_penalty": (0, "Use repetition_penalty or no_repeat_ngram_size."),
}
_MAX_STOPS = 4
_MAX_OPTION_SIZE = 4096  # characters or token ids in any field but the prompt


@dataclass(frozen=True)
class Completion:
    prompts: list[object]
    options: dict[str, Any]
    stops: list[str]
    stream: bool
    stream_usage: bool
    sent: frozenset[str]  # the names of the option fields, as the client spelled them

    def refusal(self, message: str, param: str | None = None) -> ApiError:
        """An error in the client's own words: the field that it sent, or else OpenAI's."""
        names = {name: name for name in OPTIONS}
        names |= {ours: theirs for theirs, ours in _OUR_NAMES.items() if ours not in self.sent}
        if "max_length" in self.sent and "max_new_tokens" not in self.options:
            names["max_new_tokens"] = "max_length"
        at_fault = param or next((name for name in mentioned_options(message) if name in names), None)
        return ApiError(rename_options(message, names), at_fault and names.get(at_fault, at_fault))


def parse_completion(body: bytes, config: Config) -> Completion:
    fields = {name: value for name, value in _parse_object(body).items() if value is not None}
    check_model(fields.pop("model", config.name), config)
    prompts = _prompts(fields.pop("prompt", None), config)
    for name, value in fields.items():
        if _size(value) > _MAX_OPTION_SIZE:
            raise ApiError(
                f"{name[:100]} has over {_MAX_OPTION_SIZE:,} characters or ids. Shorten it.", name[:100]
            )
    _refuse_unsupported(fields)
    _typed(fields, "user", str, "a string")  # it names the caller, and never affects the output
    stream = bool(_typed(fields, "stream", bool, "true or false"))
    stream_usage = _wants_usage(_typed(fields, "stream_options", dict, "an object"), stream)
    stops = _stops(fields.pop("stop", []))
    return Completion(prompts, _options(fields), stops, stream, stream_usage, frozenset(fields))


def check_model(name: object, config: Config) -> None:
    if not isinstance(name, str):
        raise ApiError("model must be a string.", "model")
    if config.checks_name and name != config.name:
        message = f"There is no model {reprlib.repr(name)}. This server has {config.name!r}."
        raise ApiError(message, "model", 404, "model_not_found")


def _parse_object(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not valid JSON in UTF-8 ({error}).") from None
    if not isinstance(fields, dict):
        raise ApiError('The body must be a JSON object, such as {"prompt": "..."}.')
    return fields


def _size(value: object) -> int:
    if isinstance(value, list):
        return sum(len(item) + 1 if isinstance(item, str | list) else 1 for item in value)
    return len(value) if isinstance(value, str) else 1


def _typed(fields: dict[str, Any], name: str, kind: type, expected: str) -> Any:
    value = fields.pop(name, None)
    if value is not None and not isinstance(value, kind):
        raise ApiError(f"{name} must be {expected}, not {reprlib.repr(value)}.", name)
    return value


def _prompts(prompt: object, config: Config) -> list[object]:
    if isinstance(prompt, str):
        return [prompt]
    if not isinstance(prompt, list) or not prompt:
        raise ApiError("Give a prompt: a string, a list of token ids, or a list of either.", "prompt")
    if isinstance(prompt[0], int):
        return [prompt]
    if len(prompt) > config.max_inputs:
        message = f"There are {len(prompt):,} prompts, and this server takes {config.max_inputs:,} at once."
        raise ApiError(f"{message} Send them in several requests.", "prompt")
    return prompt


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    for name, (off, remedy) in _UNSUPPORTED.items():
        if fields.pop(name, off) != off:
            raise ApiError(f"{name} is not supported. {remedy}", name, code="unsupported_parameter")
    if fields.pop("best_of", None) not in (None, fields.get("n", 1)):
        message = "best_of other than n is not supported. To search among candidates, use num_beams."
        raise ApiError(message, "best_of", code="unsupported_parameter")


def _wants_usage(stream_options: dict[str, Any] | None, stream: bool) -> bool:
    if not stream_options:
        return False
    if not stream:
        raise ApiError("stream_options needs stream. Set stream to true, or leave it out.", "stream_options")
    wanted = _typed(stream_options, "include_usage", bool, "true or false")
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


def _literally(patterns: Any) -> Any:
    """The options take strings for regular expressions, and a client's could run for ever."""
    if isinstance(patterns, list):
        return [re.escape(each) if isinstance(each, str) else each for each in patterns]
    return re.escape(patterns) if isinstance(patterns, str) else patterns


def _options(fields: dict[str, Any]) -> dict[str, Any]:
    if type(fields.get("seed")) is int:
        fields["seed"] %= 1 << 63  # OpenAI's may be negative
    if "protect" in fields:
        fields["protect"] = _literally(fields["protect"])
    options: dict[str, Any] = {}
    for name, value in fields.items():
        ours = _OUR_NAMES.get(name, name)
        if ours != name and ours in fields:
            raise ApiError(f"{name} and {ours} mean the same. Send only one.", name)
        try:
            options[ours] = convert(ours, value)
        except OptionError as error:
            message = str(error) if ours == name else str(error).replace(ours, name, 1)
            raise ApiError(message, name[:100]) from None
    return options

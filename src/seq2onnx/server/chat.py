"""A chat request's own fields. The rest are those of a completion."""

from __future__ import annotations

import reprlib
from typing import Any

from seq2onnx.server.config import ApiError, Config
from seq2onnx.server.fields import Chat, Completion, Unsupported, completion_of, parse_fields, typed

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_NO_TOOLS, _ONLY_TEXT = "This model calls no tools. Leave it out.", "This model writes only plain text."
_UNSUPPORTED: Unsupported = {
    "tools": ([[]], _NO_TOOLS),
    "tool_choice": (["none", "auto"], _NO_TOOLS),
    "parallel_tool_calls": ([False, True], _NO_TOOLS),
    "functions": ([[]], _NO_TOOLS),
    "function_call": (["none", "auto"], _NO_TOOLS),
    "web_search_options": ([], _NO_TOOLS),
    "response_format": ([{"type": "text"}], f"{_ONLY_TEXT} To limit it to given answers, use choices."),
    "modalities": ([["text"]], _ONLY_TEXT),
    "audio": ([], _ONLY_TEXT),
    "prediction": ([], "To draft tokens from the input, use prompt_lookup_num_tokens."),
    "reasoning_effort": (["none"], "Leave it out."),
    "store": ([False], "This server keeps nothing. Leave it out."),
    "prompt": ([], "Send messages, or post it to /v1/completions."),
}
# They describe the caller or the billing, and never affect the output.
_LABELS = ("metadata", "prompt_cache_key", "safety_identifier", "service_tier")


def parse_chat(body: bytes, config: Config) -> Completion:
    fields = parse_fields(body, config)
    chat = _chat(fields.pop("messages", None))
    for name in _LABELS:
        fields.pop(name, None)
    if typed(fields, "logprobs", bool, "true or false"):
        fields.setdefault("top_logprobs", 0)
    elif "top_logprobs" in fields:
        raise ApiError("top_logprobs needs logprobs. Set that to true, or leave this out.", "top_logprobs")
    aliases = {"max_completion_tokens": "max_new_tokens", "top_logprobs": "logprobs"}
    return completion_of(chat, fields, _UNSUPPORTED, aliases)


def _chat(messages: object) -> Chat:
    if not isinstance(messages, list) or not messages:
        raise ApiError('Give messages, such as [{"role": "user", "content": "..."}].', "messages")
    checked = [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    if not any(message["role"] == "user" for message in checked):
        raise ApiError("None of the messages has the role user. Send the input in one.", "messages")
    return Chat(checked)


def _message(message: Any, param: str) -> dict[str, str]:
    if not isinstance(message, dict):
        raise ApiError(f"{param} must be an object with a role and content.", param)
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        known = ", ".join(_ROLES)
        raise ApiError(f"{param}.role is {reprlib.repr(role)}. This server takes {known}.", f"{param}.role")
    for name in ("tool_calls", "function_call", "audio"):
        if message.get(name):
            raise _only_text(f"{param}.{name}")
    return {"role": _ROLES[role], "content": _text(message.get("content"), f"{param}.content")}


def _text(content: Any, param: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ApiError(f"{param} must be a string or a list of text parts.", param)
    for index, part in enumerate(content):
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(kind, str) and kind != "text":
            raise _only_text(f"{param}[{index}].{kind[:100]}")
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ApiError(
                f'{param}[{index}] must be {{"type": "text", "text": "..."}}.', f"{param}[{index}]"
            )
    return "\n".join(part["text"] for part in content)


def _only_text(param: str) -> ApiError:
    message = f"{param} is not supported. This model reads only text. Leave it out."
    return ApiError(message, param, code="unsupported_parameter")

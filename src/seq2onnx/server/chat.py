"""Reads a chat request's own fields. The rest are those of a completion.

Chat programs send tools, hints and other servers' settings with every request, and their users cannot turn
that off. So what the reply can do without is answered with a warning, where a completion would be refused.
"""

from __future__ import annotations

import difflib
import reprlib
from dataclasses import replace
from typing import Any

from seq2onnx.options.generation import OPTIONS
from seq2onnx.runtime.notices import Notice
from seq2onnx.server.config import ApiError, Config
from seq2onnx.server.fields import (
    COMMON_FIELDS,
    Chat,
    Completion,
    Unsupported,
    completion_of,
    parse_fields,
    refuse_many_marks,
    typed,
)

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_TOOL_ROLES = ("tool", "function")
_ALIASES = {"max_completion_tokens": "max_new_tokens", "top_logprobs": "logprobs"}
_NO_TOOLS, _ONLY_TEXT = "This model calls no tools. Send auto or none.", "This model writes only plain text."
_USE_CHOICES = f"{_ONLY_TEXT} To limit it to given answers, use choices."
# The client relies on these to shape the reply, so it would be misled by an answer that ignored them.
_UNSUPPORTED: Unsupported = {
    "tool_choice": (["none", "auto"], _NO_TOOLS),
    "function_call": (["none", "auto"], _NO_TOOLS),
    "response_format": ([{"type": "text"}], _USE_CHOICES),
    "modalities": ([["text"]], _ONLY_TEXT),
    "audio": ([], _ONLY_TEXT),
    "moderation": ([], "This server moderates nothing. Leave it out."),
    "prompt": ([], "Send messages, or post it to /v1/completions."),
    # These are vLLM's and llama.cpp's ways to ask for a response_format.
    **dict.fromkeys(("structured_outputs", "grammar", "json_schema"), ([{}, ""], _USE_CHOICES)),
    **dict.fromkeys(("guided_choice", "guided_grammar", "guided_json", "guided_regex"), ([], _USE_CHOICES)),
}
_KNOWN = {*OPTIONS, *COMMON_FIELDS, *_ALIASES, *_UNSUPPORTED}
# They describe the caller, the billing or the tools, and never affect the output.
_LABELS = ("metadata", "prompt_cache_key", "safety_identifier", "service_tier", "parallel_tool_calls")
_TURNED_OFF: tuple[object, ...] = (False, "none", "", [])  # False also equals 0
_MISSPELLING_SIMILARITY = 0.9
_LEFT_OUT = Notice(
    "The model reads only text, so it did not see earlier tool calls, tool results or attachments."
)


def parse_chat(body: bytes, config: Config) -> Completion:
    """Turn the body of a chat request into a completion, with a notice of what it does not use."""
    fields = parse_fields(body, config)
    chat, notices = _chat(fields.pop("messages", None))
    if unused := _take_unused(fields):
        notices.append(Notice(f"This server does not use these fields: {', '.join(unused)}."))
    match fields.get("tool_choice"):
        case {"allowed_tools": {"mode": "auto"}}:
            del fields["tool_choice"]
    if "max_tokens" in fields and fields["max_tokens"] == fields.get("max_completion_tokens"):
        del fields["max_tokens"]
    if typed(fields, "logprobs", bool, "true or false"):
        fields.setdefault("top_logprobs", 0)
    elif fields.pop("top_logprobs", 0):
        raise ApiError("top_logprobs needs logprobs. Set that to true, or leave this out.", "top_logprobs")
    return replace(completion_of(chat, fields, _UNSUPPORTED, _ALIASES), notices=notices)


def _take_unused(fields: dict[str, Any]) -> list[str]:
    """Remove the fields that this server does not use, and return the names of those that ask for something.

    A field that looks like a misspelling stays, so that it is refused.
    """
    taken = {
        name: fields.pop(name)
        for name in list(fields)
        if name not in _KNOWN
        and not difflib.get_close_matches(name[:100], _KNOWN, 1, _MISSPELLING_SIMILARITY)
    }
    if isinstance(stream_options := fields.get("stream_options"), dict):
        for name in list(stream_options):
            if name != "include_usage" or not fields.get("stream"):
                taken[f"stream_options.{name}"] = stream_options.pop(name)
    return [name[:100] for name, value in taken.items() if name not in _LABELS and value not in _TURNED_OFF]


def _chat(messages: object) -> tuple[Chat, list[Notice]]:
    """Check the messages. Tools and attachments are left out of earlier turns, and refused in the last."""
    if not isinstance(messages, list) or not messages:
        raise ApiError('Give messages, such as [{"role": "user", "content": "..."}].', "messages")
    roles = [message.get("role") if isinstance(message, dict) else None for message in messages]
    last_turn = max((index for index, role in enumerate(roles) if role == "user"), default=0)
    readable = dict(enumerate(messages))
    for index, message in enumerate(messages[:last_turn]):
        if _is_about_tools(message):
            del readable[index]
        else:
            readable[index] = _without_attachments(message)
    checked = [_message(message, f"messages[{index}]") for index, message in readable.items()]
    if "user" not in roles:
        raise ApiError("None of the messages has the role user. Send the input in one.", "messages")
    refuse_many_marks((message["content"] for message in checked), "messages")
    return Chat(checked), [] if list(readable.values()) == messages else [_LEFT_OUT]


def _is_about_tools(message: object) -> bool:
    """Whether the message calls a tool or gives a tool's result."""
    return isinstance(message, dict) and bool(
        message.get("role") in _TOOL_ROLES or message.get("tool_calls") or message.get("function_call")
    )


def _without_attachments(message: object) -> object:
    if isinstance(message, dict) and isinstance(parts := message.get("content"), list):
        return message | {"content": [part for part in parts if not _attachment_type(part)]}
    return message


def _attachment_type(part: object) -> str | None:
    """Give the type of a message's part, such as image_url, unless the part is text or is malformed."""
    kind = part.get("type") if isinstance(part, dict) else None
    return kind if isinstance(kind, str) and kind != "text" else None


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
        if kind := _attachment_type(part):
            raise _only_text(f"{param}[{index}].{kind[:100]}")
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ApiError(
                f'{param}[{index}] must be {{"type": "text", "text": "..."}}.', f"{param}[{index}]"
            )
    return "\n".join(part["text"] for part in content)


def _only_text(param: str) -> ApiError:
    message = f"{param} is not supported. This model reads only text. Leave it out."
    return ApiError(message, param, code="unsupported_parameter")

"""Parses the fields that a chat request has and a completion request lacks, such as its messages.

Chat programs send tools, hints and other servers' settings with every request, and their users cannot turn
that off. So what the reply can do without is answered with a warning, where a completion would be refused.
"""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from seq2onnx.runtime.notices import Notice
from seq2onnx.server.config import ApiError, Config
from seq2onnx.server.fields import (
    Completion,
    GenerationBody,
    Length,
    TopCount,
    Unsupported,
    refuse_unsupported,
)
from seq2onnx.server.validation import Flag, must_be, refuse_many_marks
from seq2onnx.tokenizer.tokenizer import last_user_index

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
# They describe the caller, the billing or the tools, and never affect the output.
_LABELS = ("metadata", "prompt_cache_key", "safety_identifier", "service_tier", "parallel_tool_calls")
_TURNED_OFF: tuple[object, ...] = (False, "none", "", [])  # False also equals 0
_MISSPELLING_SIMILARITY = 0.9
_LEFT_OUT = Notice(
    "The model reads only text, so it did not see earlier tool calls, tool results or attachments."
)


class ChatBody(GenerationBody):
    """Asks for the model's reply to a conversation."""

    # Here logprobs is a switch, and top_logprobs stands for the option.
    option_of: ClassVar[Mapping[str, str]] = _ALIASES | {
        name: option for name, option in GenerationBody.option_of.items() if name != "logprobs"
    }

    # What a message may hold depends on its place in the chat, so `_chat` checks each.
    messages: Annotated[list[Any], Field(min_length=1), must_be("a list of objects with a role and content")]
    max_completion_tokens: Length = None
    logprobs: Flag = False
    top_logprobs: TopCount = None


_KNOWN = {*ChatBody.option_of, *ChatBody.model_fields, *_UNSUPPORTED} - {"model", "messages"}


def parse_chat(fields: dict[str, Any], config: Config) -> Completion:
    """Validate the fields of a chat request, and note a warning for those that go unused."""
    unused = _take_unused(fields)
    match fields.get("tool_choice"):
        case {"allowed_tools": {"mode": "auto"}}:
            del fields["tool_choice"]
    if "max_tokens" in fields and fields["max_tokens"] == fields.get("max_completion_tokens"):
        del fields["max_tokens"]
    refuse_unsupported(fields, _UNSUPPORTED)
    if not fields.get("logprobs") and fields.pop("top_logprobs", 0):
        raise ApiError("top_logprobs needs logprobs. Set that to true, or leave this out.", "top_logprobs")
    request, given = ChatBody.check(fields, config)
    if request.logprobs:
        given.setdefault("top_logprobs", 0)
    chat, notices = _chat(request.messages)
    if unused:
        notices.append(Notice(f"This server does not use these fields: {', '.join(unused)}."))
    text = chat[last_user_index(chat)]["content"]
    return replace(request.completion([text], given), notices=notices, chat=chat)


def _take_unused(fields: dict[str, Any]) -> list[str]:
    """Remove a chat request's unused fields, and return the names of those that merit a warning.

    A field that looks like a misspelling stays, so that it is refused.
    """
    taken = {}
    for name in [name for name in fields if name not in _KNOWN and name != "messages"]:
        if not difflib.get_close_matches(name[:100], _KNOWN, 1, _MISSPELLING_SIMILARITY):
            taken[name] = fields.pop(name)
    if isinstance(stream_options := fields.get("stream_options"), dict):
        for name in list(stream_options):
            if name != "include_usage" or not fields.get("stream"):
                taken[f"stream_options.{name}"] = stream_options.pop(name)
    return [name[:100] for name, value in taken.items() if name not in _LABELS and value not in _TURNED_OFF]


def _chat(messages: list[Any]) -> tuple[list[dict[str, str]], list[Notice]]:
    """Validate a chat request's messages, and return them with any warnings.

    Tools and attachments are left out of earlier turns, and refused in the last.
    """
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
    is_whole = list(readable.values()) == messages
    return checked, [] if is_whole else [_LEFT_OUT]


def _is_about_tools(message: object) -> bool:
    """Tell whether a message calls a tool or gives a tool's result."""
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
    """Check one message, and return its role and text. `param` names it in errors."""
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
    """Return the text of a message's content, which is a string or a list of parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ApiError(f"{param} must be a string or a list of text parts.", param)
    for index, part in enumerate(content):
        place = f"{param}[{index}]"
        if kind := _attachment_type(part):
            raise _only_text(f"{place}.{kind[:100]}")
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ApiError(f'{place} must be {{"type": "text", "text": "..."}}.', place)
    return "\n".join(part["text"] for part in content)


def _only_text(param: str) -> ApiError:
    message = f"{param} is not supported. This model reads only text. Leave it out."
    return ApiError(message, param, code="unsupported_parameter")

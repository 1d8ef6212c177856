"""Renders a checkpoint's chat template. It is code from a stranger, so it runs in Jinja's sandbox."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from seq2onnx.errors import InputError, TokenizerError

Message = Mapping[str, Any]


class ChatTemplate:
    """A compiled chat template, with the settings and the helpers that Transformers gives one."""

    def __init__(self, saved: object, special_tokens: Mapping[str, str]) -> None:
        if isinstance(saved, list):  # several, by name
            named = (each for each in saved if isinstance(each, dict) and each.get("name") == "default")
            saved = next((each.get("template") for each in named), None)
        if not isinstance(saved, str):
            raise _unusable("it is neither a text nor a list with one named default")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(saved, {**helpers, **special_tokens})
        except jinja2.TemplateSyntaxError as error:
            raise _unusable(error) from error

    def render(self, messages: Sequence[Message]) -> str:
        """Return a conversation as prompt text, followed by the start of the model's turn."""
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError("A chat must be a list of at least one message.")
        plain = [_as_text(message) for message in messages]
        try:
            return self._template.render(messages=plain, add_generation_prompt=True)
        except InputError:
            raise
        except SecurityError as error:
            raise _unusable(f"it reaches outside Jinja's sandbox: {error}") from error
        except Exception as error:  # a template can raise anything
            raise _unusable(error) from error


class _GenerationTag(Extension):
    """Lets Jinja parse `{% generation %}`, which only marks the model's turns for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _as_text(message: object) -> Message:
    """Validate a message, and join its content into one string if it is OpenAI's list of parts."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(
            'Each message must have a role and content, as in {"role": "user", "content": "Hi"}.'
        )
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(map(_text_of, content))
    if not isinstance(content, str):
        raise InputError("A message's content must be a string, or a list of text parts.")
    return {**message, "content": content}


def _text_of(part: object) -> str:
    kind, text = (part.get("type"), part.get("text")) if isinstance(part, Mapping) else (None, None)
    if kind != "text" or not isinstance(text, str):
        what = "an image" if "image" in str(kind) else f"a part of type {kind!r} without text"
        raise InputError(f"A message holds {what}, and an export reads only text. Remove that part.")
    return text


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Write a value as JSON for a template. Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages: {reason}")


def _unusable(cause: object) -> TokenizerError:
    return TokenizerError.naming(
        "The model's chat template cannot be used ({}). Correct chat_template in "
        "tokenizer_config.json, or write the prompt yourself and turn off `chat_template`.",
        str(cause),
    )

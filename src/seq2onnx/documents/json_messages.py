"""Reads a JSON file of messages. Each string that is no key is a message, in ICU's syntax or plain."""

import json
from collections.abc import Iterator

import regex

from seq2onnx.documents import icu
from seq2onnx.documents.inline import Item, settled, split_tags
from seq2onnx.documents.segments import (
    Document,
    Kind,
    Mark,
    Quoted,
    Slot,
    Template,
    Text,
    check_depth,
    failed,
)
from seq2onnx.errors import InputError

_TOKEN = regex.compile(r'(?P<string>"(?:[^"\\]++|\\.)*+"?)(?P<key>\s*+:)?|[\[\]{}]')
_ARGUMENT = r"[$%#]?(?:\{\{[^{}]*+\}\}|\{[^{}]*+\})|[{}]"
# A line break, or an argument with any apostrophes around it, which in ICU make it text.
_KEPT = regex.compile(rf"(\n|'(?:{_ARGUMENT})'|{_ARGUMENT})")
_SYNTAX = regex.compile(r"[{}]|<(?=[/\p{L}]|\d++/?>)|'(?=['<]|\Z)")
_LOOKALIKES = {"{": "(", "}": ")", "<": "‹", "'": "’"}


def read(text: str, language: str | None) -> Document[str]:
    """Read the messages. Given the target `language`, each plural gains the cases that it needs."""
    strings, at, line, depth = [], 0, 1, 0
    for token in _TOKEN.finditer(text):
        line, at = line + text.count("\n", at, token.start()), token.start()
        depth += (token[0] in "[{") - (token[0] in "]}")
        check_depth(depth, line)
        if token["string"] and not token["key"]:
            strings.append((token, line))
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        raise InputError(f"Line {error.lineno}: the JSON is not valid: {error.msg}. Correct it.") from None
    parts: list[str | Document[str]] = []
    end = 0
    for token, line in strings:
        message = read_message(json.loads(token[0]), language, line)
        parts += [text[end : token.start()], Quoted(message, token[0], _quoted)]
        end = token.end()
    return Template([*parts, text[end:]])


def read_message(text: str, language: str | None, line: int) -> Document[str]:
    """Read a message. Only one with a plural or a select is sure to be ICU, and may use its quoting."""
    try:
        if icu.has_cases(text):
            return icu.read(text, language, line)
        return Slot(settled(list(split_tags(text, _items)), line), _escape, line)
    except InputError as error:
        return failed(text, error)


def _items(text: str) -> Iterator[Item]:
    for index, part in enumerate(_KEPT.split(text)):
        if part == "\n":
            yield Mark(Kind.POINT, part, part)
        elif index % 2:
            yield Mark(Kind.WORD, part, is_ordered=part == "{}")
        else:
            yield Text(part.replace("''", "'"), part)


def _escape(text: str) -> str:
    """Replace what ICU would take for syntax with similar characters, which every library takes for text."""
    return str(_SYNTAX.sub(lambda found: _LOOKALIKES[found[0]], text))


def _quoted(text: str) -> str:
    # JSON can spell a lone surrogate, and no encoding can.
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()

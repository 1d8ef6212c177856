"""Reads a JSON file of messages. Each string that is no key is a message, in ICU's syntax or plain."""

import json

import regex

from seq2onnx.documents import icu
from seq2onnx.documents.segments import Document, Quoted, Segment, Slot, Template, Text, check_depth
from seq2onnx.errors import InputError

_TOKEN = regex.compile(r'(?P<string>"(?:[^"\\]++|\\.)*+"?)(?P<key>\s*+:)?|[\[\]{}]')
_CHOICE = regex.compile(r",\s*+(?:plural|select|selectordinal)\s*+,")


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
        message = _message(json.loads(token[0]), language, line)
        parts += [text[end : token.start()], Quoted(message, token[0], _quoted)]
        end = token.end()
    return Template([*parts, text[end:]])


def _message(text: str, language: str | None, line: int) -> Document[str]:
    try:
        return icu.read(text, language, line)
    except InputError as error:
        slot = Slot([Text(text, text)], str, line)
        if _CHOICE.search(text):  # a stray brace is a fault only in a message that is meant as ICU
            slot.segments = [Segment([text], line, error)]
        return slot


def _quoted(text: str) -> str:
    # JSON can spell a lone surrogate, and no encoding can.
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()

"""Text as people save it: with or without a byte order mark, in any usual encoding and line ending."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from seq2onnx.errors import InputError, OptionError, notify

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_lines(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Name a text file.") from error
    return split_lines(decode_text(data, str(path)))


def split_lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, this leaves form feeds and Unicode separators inside their line."""
    lines = re.split(r"\r\n|\n|\r", text)
    return lines if lines[-1] else lines[:-1]


def decode_text(data: bytes, name: str, encoding: str | None = None) -> str:
    """`name` says in messages where the bytes came from."""
    encoding = encoding or guess_encoding(data, name)
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise OptionError(f"There is no encoding named {encoding!r}. Try utf-8 or cp1252.") from error
    except UnicodeError as error:
        raise InputError(f"{name} is not {encoding} text ({error}). Save it as UTF-8.") from error
    if "\0" in text:
        line = len(split_lines(text[: text.index("\0") + 1]))
        raise InputError(f"{name} holds binary data, not text: line {line} has a NUL. Save it as UTF-8 text.")
    return text.removeprefix("\ufeff")


def marked_encoding(data: bytes) -> str | None:
    """The encoding that the first bytes give away, if they do."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # A few zeros in otherwise ordinary text are padding. Other scripts in UTF-16 look like control codes.
    is_dense = 4 * data.count(0) > len(data) or re.search(
        "[\x01-\x08\ufffd]", data[:4096].decode(errors="replace")
    )
    if b"\0" in data and len(data) % 2 == 0 and is_dense:
        # UTF-16 with no mark: spaces, line ends and Latin letters put zeros on one side.
        return "utf-16-le" if data[1::2].count(0) >= data[::2].count(0) else "utf-16-be"
    return None


def guess_encoding(data: bytes, name: str) -> str:
    if encoding := marked_encoding(data):
        return encoding
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        message = f"{name} is not UTF-8, so it is read as Windows-1252. If that is wrong, save it as UTF-8."
        notify(message)
        return "cp1252"
    return "utf-8"

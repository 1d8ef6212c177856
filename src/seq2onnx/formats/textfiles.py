"""Reads text files that fit in memory, in any usual encoding and with any line ending."""

from __future__ import annotations

import io
import re
from pathlib import Path

from seq2onnx.errors import InputError, notify
from seq2onnx.formats.encodings import guess_encoding, is_certain

_DOS_END_OF_FILE = "\x1a"
_LINE_BREAK = re.compile(r"\r\n|\n|\r")


def read_lines(path: Path) -> list[str]:
    """Read a user's text file as lines, guessing its encoding."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Name a text file.") from error
    encoding = guess_encoding(io.BytesIO(data))
    text = decode(data, encoding, path)
    tell_of_guess(encoding, path)
    # Joining files leaves byte order marks at the start of later lines too.
    return [
        line.lstrip("\ufeff") for line in split_lines(text.lstrip("\ufeff").removesuffix(_DOS_END_OF_FILE))
    ]


def decode(data: bytes, encoding: str, path: object) -> str:
    """Decode a file's bytes, or raise an error with the first line that is not text."""
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        line = _next_line(data[: getattr(error, "start", 0)].decode(encoding, "replace"))
        raise InputError(
            f"{path} is not {encoding} text: line {line} has other bytes. Mend it, or save it as UTF-8."
        ) from error
    if "\0" in text:
        line = _next_line(text[: text.index("\0")])
        raise InputError(f"{path} holds binary data, not text: line {line} has a NUL. Save it as UTF-8 text.")
    return text


def tell_of_guess(encoding: str, path: object) -> None:
    """Warn that a file's encoding was guessed, unless the guess is certain."""
    if not is_certain(encoding):
        notify(f"{path} is not UTF-8, so it is read as {encoding}. If that is wrong, save it as UTF-8.")


def read_texts(path: Path, purpose: str) -> list[str]:
    """Read a file's lines that are not blank. It must have some, and `purpose` tells the user what for."""
    texts = [line for line in read_lines(path.expanduser()) if line.strip()]
    if not texts:
        raise InputError(f"{path} has no text {purpose}. Give it typical inputs, one per line.")
    return texts


def split_lines(text: str) -> list[str]:
    """Split a text at its line endings. Form feeds and Unicode separators stay inside their line."""
    lines = _LINE_BREAK.split(text)
    return lines if lines[-1] else lines[:-1]


def _next_line(before: str) -> int:
    """Return the line number, from 1, of the character that follows the text `before`."""
    return len(split_lines(before + " "))

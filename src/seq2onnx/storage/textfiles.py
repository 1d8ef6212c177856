"""Text that fits in memory, as people save it: in any usual encoding, with any line ending."""

from __future__ import annotations

import io
import re
from pathlib import Path

from seq2onnx.errors import InputError, notify
from seq2onnx.storage.encodings import canonical_encoding, guess_encoding, is_certain

_DOS_END_OF_FILE = "\x1a"


def read_lines(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Name a text file.") from error
    return decode_lines(data, str(path))


def decode_lines(
    data: bytes, name: str, encoding: str | None = None, remedy: str = "save it as UTF-8"
) -> list[str]:
    """For messages, `name` says where the bytes came from, and `remedy` how to mend a wrong encoding."""
    chosen = canonical_encoding(encoding) if encoding else guess_encoding(io.BytesIO(data))
    try:
        text = data.decode(chosen)
    except UnicodeError as error:
        before = data[: getattr(error, "start", 0)].decode(chosen, "replace")
        raise InputError(
            f"{name} is not {chosen} text: line {_next_line(before)} has other bytes. Mend that line, "
            f"or {remedy}."
        ) from error
    if "\0" in text:
        line = _next_line(text[: text.index("\0")])
        raise InputError(f"{name} holds binary data, not text: line {line} has a NUL. Save it as UTF-8 text.")
    if not encoding and not is_certain(chosen):
        notify(f"{name} is not UTF-8, so it is read as {chosen}. If that is wrong, {remedy}.")
    # Joining files leaves byte order marks at the start of later lines too.
    return [
        line.lstrip("\ufeff") for line in split_lines(text.lstrip("\ufeff").removesuffix(_DOS_END_OF_FILE))
    ]


def split_lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, this leaves form feeds and Unicode separators inside their line."""
    lines = re.split(r"\r\n|\n|\r", text)
    return lines if lines[-1] else lines[:-1]


def _next_line(before: str) -> int:
    """The number of the line that the character after `before` is on."""
    return len(split_lines(before + " "))

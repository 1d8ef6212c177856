"""Guesses the encoding of a user's text, with chardet."""

from __future__ import annotations

import codecs
import re
from typing import BinaryIO

from seq2onnx.errors import OptionError

_SAMPLE_BYTES = 1 << 20
# NUL is part of UTF-16, and ESC $ starts ISO-2022-JP.
_BEYOND_ASCII = re.compile(rb"[\0\x80-\xff]|\x1b\$")
_ALIGNMENT = 64  # a multiple of UTF-32's four bytes
# What spreadsheets and editors save. Among all that chardet knows, a few words often match a rare one.
_CANDIDATES = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *(f"cp{page}" for page in (850, 866, 874, 932, 949, *range(1250, 1259))),
    *("big5hkscs", "gb18030", "euc_jis_2004", "iso2022_jp_2"),
    *("iso8859-2", "iso8859-5", "koi8-r", "koi8-u", "mac-roman"),
)


def guess_encoding(file: BinaryIO) -> str:
    """Return Python's name for a file's encoding. ASCII, and bytes that chardet cannot name, give UTF-8."""
    import chardet

    sample = _sample(file)
    found = chardet.detect(
        sample, max_bytes=_SAMPLE_BYTES, include_encodings=_CANDIDATES, compat_names=False
    )["encoding"]
    return "utf-8" if found in (None, "ascii", "utf-8-sig") else canonical_encoding(str(found))


def is_plain_ascii(data: bytes) -> bool:
    """Tell whether these bytes read the same in every encoding that they could be in."""
    return not _BEYOND_ASCII.search(data)


def is_certain(encoding: str) -> bool:
    """Tell whether a guessed encoding is certain, as UTF-8, UTF-16 and UTF-32 are, and not statistical."""
    return encoding in ("utf-8", "utf-16", "utf-32")


def canonical_encoding(name: str) -> str:
    """Return Python's standard name for a text encoding, and refuse a name that is none."""
    try:
        "a".encode(name)  # unlike a lookup, this refuses codecs such as base64
    except (LookupError, ValueError):
        raise OptionError(f"There is no encoding named {name!r}. Try utf-8 or cp1252.") from None
    return codecs.lookup(name).name


def _sample(file: BinaryIO) -> bytes:
    """Read a sample of a file for guessing its encoding, from where its text stops being ASCII.

    A file may be larger than memory. And given all of it, chardet takes Russian after a hundred lines of
    English for cp1252.
    """
    while block := file.read(_SAMPLE_BYTES):
        if found := _BEYOND_ASCII.search(block):
            start = found.start() - found.start() % _ALIGNMENT
            return block[start:] + file.read(start)
    return b""

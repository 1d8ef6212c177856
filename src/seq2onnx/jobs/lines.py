"""An input file of any size and any usual encoding, read a line at a time."""

from __future__ import annotations

import codecs
import hashlib
import re
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from seq2onnx.errors import InputError, OptionError, notify
from seq2onnx.storage.textfiles import marked_encoding

MAX_ROW_CHARACTERS = 1 << 24

_BLOCK = 1 << 16
# No decoder gives a surrogate, so one marks undecodable bytes and spoils only its own line.
_MARK, _MARKING = "\udcff", "seq2onnx-mark"
codecs.register_error(_MARKING, lambda error: (_MARK, error.end))
_DAMAGE = re.compile(f"[{_MARK}\0]")
_DOS_END_OF_FILE = "\x1a"


class Line(NamedTuple):
    number: int
    text: str  # with its line ending
    problem: str | None


@dataclass(frozen=True)
class InputFile:
    path: Path
    encoding: str
    sha256: str
    line_count: int  # for progress only: in UTF-16 it may be too high
    has_crlf: bool
    is_plain_utf8: bool

    def lines(self) -> Generator[Line]:
        with self.path.open(encoding=self.encoding, errors=_MARKING, newline="") as file:
            number = 0
            while (text := file.readline(MAX_ROW_CHARACTERS)) not in ("", _DOS_END_OF_FILE):
                number += 1
                if len(text) == MAX_ROW_CHARACTERS:
                    while text and not text.endswith(("\n", "\r")):
                        text = file.readline(MAX_ROW_CHARACTERS)
                    yield Line(number, "\n", f"It has over {MAX_ROW_CHARACTERS:,} characters. Split it.")
                elif _DAMAGE.search(text):
                    problem = f"It holds bytes that are not {self.encoding} text. Save the file as UTF-8."
                    problem = problem if _MARK in text else "It holds a NUL character. Remove it."
                    yield Line(number, _DAMAGE.sub("\ufffd", text).lstrip("\ufeff"), problem)
                else:
                    # Joining files leaves byte order marks at the start of later lines too.
                    yield Line(number, text.lstrip("\ufeff"), None)


def open_input(path: Path, encoding: str | None) -> InputFile:
    """Reads the file once, because the first byte that is not UTF-8 may be its last."""
    if not path.is_file():
        state = "is not a regular file" if path.exists() else "does not exist"
        raise InputError(f"{path} {state}. Name a file, or pipe lines to the command without --input.")
    digest, decoder = hashlib.sha256(), codecs.getincrementaldecoder("utf-8")("surrogateescape")
    feeds = returns = invalid = multibyte = 0
    with path.open("rb") as file:
        head = block = file.read(_BLOCK)
        while block:
            digest.update(block)
            feeds, returns = feeds + block.count(b"\n"), returns + block.count(b"\r")
            following = file.read(_BLOCK)
            text = decoder.decode(block, final=not following)
            if not text.isascii():
                valid = text.encode(errors="ignore").decode()
                invalid += len(text) - len(valid)
                multibyte += len(valid) - len(valid.encode("ascii", "ignore"))
            block = following
    chosen = _known(encoding) if encoding else marked_encoding(head)
    start = head.decode(chosen or "utf-8", "replace")
    if start.count("\0") > 2 + len(start) // 1000 or head.startswith((b"PK\3\4", b"\x1f\x8b", b"%PDF-")):
        raise InputError(f"{path} is not {chosen or 'plain'} text. Save it as CSV or text, in UTF-8.")
    chosen = chosen or _unmarked_encoding(path, invalid, multibyte)
    is_plain_utf8 = chosen == "utf-8" and not head.startswith(codecs.BOM_UTF8)
    has_crlf = "\r\n" in start[: start.find("\n") + 1]
    return InputFile(path, chosen, digest.hexdigest(), max(feeds, returns) + 1, has_crlf, is_plain_utf8)


def _unmarked_encoding(path: Path, invalid: int, multibyte: int) -> str:
    # Other encodings seldom form valid UTF-8 by chance, so a file that mostly does is UTF-8 with damage.
    if invalid <= multibyte:
        return "utf-8"
    message = f"{path} is not UTF-8, so it is read as Windows-1252. If that is wrong, pass --encoding."
    notify(message)
    return "cp1252"


def _known(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except LookupError:
        raise OptionError(f"There is no encoding named {encoding!r}. Try utf-8 or cp1252.") from None
    return codecs.lookup(encoding).name

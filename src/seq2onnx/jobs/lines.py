"""An input file of any size and any usual encoding, read a line at a time."""

from __future__ import annotations

import codecs
import hashlib
import re
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from seq2onnx.errors import InputError, notify
from seq2onnx.storage.encodings import canonical_encoding, guess_encoding, is_certain

MAX_ROW_CHARACTERS = 1 << 24
BYTE_ORDER_MARK = "\ufeff"

_BLOCK = 1 << 16
_OTHER_FORMATS = (b"PK\3\4", b"\x1f\x8b", b"%PDF-")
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
                    continue
                if number == 1:
                    text = text.lstrip(BYTE_ORDER_MARK)
                if _DAMAGE.search(text):
                    yield Line(number, _DAMAGE.sub("\ufffd", text), self._explain_damage(text))
                else:
                    yield Line(number, text, None)

    def _explain_damage(self, text: str) -> str:
        if _MARK not in text:
            return "It holds a NUL character. Remove it."
        return f"It holds bytes that are not {self.encoding} text. Mend them, or pass the right --encoding."


def open_input(path: Path, encoding: str | None) -> InputFile:
    digest, feeds, returns = hashlib.sha256(), 0, 0
    try:
        if not path.is_file():
            state = "is not a regular file" if path.exists() else "does not exist"
            raise InputError(f"{path} {state}. Name a file, or pipe lines to the command without --input.")
        with path.open("rb") as file:
            chosen = canonical_encoding(encoding) if encoding else guess_encoding(file)
            file.seek(0)
            head = block = file.read(_BLOCK)
            while block:
                digest.update(block)
                feeds, returns = feeds + block.count(b"\n"), returns + block.count(b"\r")
                block = file.read(_BLOCK)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check that you may read it.") from error
    start = _decode_start(head, chosen, path)
    if not encoding and not is_certain(chosen):
        notify(
            f"{path} is not UTF-8, so it is read as {chosen}. If that is wrong, pass --encoding. "
            "For UTF-8 with damaged bytes, --encoding utf-8 fails only the rows that hold them."
        )
    is_plain_utf8 = chosen == "utf-8" and not start.startswith(BYTE_ORDER_MARK)
    has_crlf = "\r\n" in start[: start.find("\n") + 1]
    return InputFile(path, chosen, digest.hexdigest(), max(feeds, returns) + 1, has_crlf, is_plain_utf8)


def _decode_start(head: bytes, encoding: str, path: Path) -> str:
    refusal = InputError(
        f"{path} is not {encoding} text. Save it as CSV or text in UTF-8, or pass the right --encoding."
    )
    try:
        start = codecs.getincrementaldecoder(encoding)("replace").decode(head)
    except UnicodeError as error:  # "utf-16" and "utf-32" need a byte order mark
        raise refusal from error
    if start.count("\0") > 2 + len(start) // 1000 or head.startswith(_OTHER_FORMATS):
        raise refusal
    return start

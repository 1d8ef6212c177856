"""Reads an input file of any size and any usual encoding, a line at a time."""

from __future__ import annotations

import codecs
import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

from seq2onnx.errors import InputError, notify
from seq2onnx.formats.encodings import canonical_encoding, guess_encoding, is_certain

MAX_ROW_CHARACTERS = 1 << 24
BYTE_ORDER_MARK = "\ufeff"

_BLOCK = 1 << 16
_OTHER_FORMATS = (b"PK\3\4", b"\x1f\x8b", b"%PDF-")
# No decoder gives a surrogate, so one marks undecodable bytes and spoils only its own line.
_MARK, MARK_DAMAGE = "\udcff", "seq2onnx-mark"
codecs.register_error(MARK_DAMAGE, lambda error: (_MARK, error.end))
_DAMAGE = re.compile(f"[{_MARK}\0]")
_DOS_END_OF_FILE = "\x1a"


class Line(NamedTuple):
    """One line of input, with what is wrong with it, if anything."""

    number: int
    text: str  # with its line ending
    problem: str | None

    @property
    def content(self) -> str:
        """The text without its line ending, or the byte order mark that joining files leaves at its start."""
        return self.text.rstrip("\r\n").lstrip(BYTE_ORDER_MARK)


@dataclass(frozen=True)
class InputFile:
    """A job's input file, with its encoding, hash, line count and kind of line ending."""

    path: Path
    encoding: str
    sha256: str
    line_count: int  # for progress only: in UTF-16 it may be too high
    has_crlf: bool
    is_plain_utf8: bool

    def lines(self) -> Iterator[Line]:
        """Read the file's lines from the start."""
        with self.path.open(encoding=self.encoding, errors=MARK_DAMAGE, newline="") as file:
            yield from numbered_lines(file, lambda: self.encoding)


def numbered_lines(file: TextIO, encoding: Callable[[], str]) -> Iterator[Line]:
    """Yield a text file's lines, and mark those that are damaged or too long with their problem.

    `encoding` gives the name for messages. It is a function because a pipe's is not known at the start.
    """
    for number, text in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), 1):
        if text == _DOS_END_OF_FILE:
            return
        if len(text) == MAX_ROW_CHARACTERS:
            while text and not text.endswith(("\n", "\r")):
                text = file.readline(MAX_ROW_CHARACTERS)
            yield Line(number, "\n", f"It has over {MAX_ROW_CHARACTERS:,} characters. Split it.")
            continue
        if number == 1:
            text = text.lstrip(BYTE_ORDER_MARK)
        if _DAMAGE.search(text):
            yield Line(number, _DAMAGE.sub("\ufffd", text), _explain_damage(text, encoding()))
        else:
            yield Line(number, text, None)


def _explain_damage(text: str, encoding: str) -> str:
    if _MARK not in text:
        return "It holds a NUL character. Remove it."
    return f"It holds bytes that are not {encoding} text. Mend them, or pass the right --encoding."


def tell_guess(name: object, encoding: str) -> None:
    """Warn that an input's encoding was guessed, unless the guess is certain."""
    if not is_certain(encoding):
        notify(
            f"{name} is not UTF-8, so it is read as {encoding}. If that is wrong, pass --encoding. "
            "For UTF-8 with damaged bytes, --encoding utf-8 fails only the rows that hold them."
        )


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    """Open a job's input file, and explain a failure to find or read it."""
    try:
        if path.is_dir():
            raise InputError(_explain_folder(path))
        if not path.is_file():
            state = "is not a regular file" if path.exists() else "does not exist"
            raise InputError(f"{path} {state}. Name a file, or pipe lines to the command without --input.")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check that you may read it.") from error


def open_input(path: Path, encoding: str | None, is_text: bool = True) -> InputFile:
    """Check and hash a job's input file, and guess its encoding unless one is given."""
    digest, feeds, returns = hashlib.sha256(), 0, 0
    with reading(path) as file:
        chosen = canonical_encoding(encoding) if encoding else guess_encoding(file) if is_text else "utf-8"
        file.seek(0)
        head = block = file.read(_BLOCK)
        while block:
            digest.update(block)
            feeds, returns = feeds + block.count(b"\n"), returns + block.count(b"\r")
            block = file.read(_BLOCK)
    if not is_text:  # a workbook counts as not plain, because its owner will open a CSV in Excel too
        return InputFile(path, chosen, digest.hexdigest(), 0, False, not head.startswith(_OTHER_FORMATS))
    start = _decode_start(head, chosen, path)
    if not encoding:
        tell_guess(path, chosen)
    is_plain_utf8 = chosen == "utf-8" and not start.startswith(BYTE_ORDER_MARK)
    has_crlf = "\r\n" in start[: start.find("\n") + 1]
    return InputFile(path, chosen, digest.hexdigest(), max(feeds, returns) + 1, has_crlf, is_plain_utf8)


def _explain_folder(path: Path) -> str:
    if part := next((part for part in path.rglob("*.parquet") if part.is_file()), None):
        return (
            f"{path} is a partitioned Parquet folder, and a job reads one file. Run a job for each part, "
            f"such as {part}, or join them first: "
            f"pandas.read_parquet({str(path)!r}).to_parquet('whole.parquet')"
        )
    return f"{path} is a folder, and a job reads one file. Name a file inside it."


def _decode_start(head: bytes, encoding: str, path: Path) -> str:
    """Decode a file's first bytes, and refuse a file that is not text in this encoding."""
    if not head.startswith(_OTHER_FORMATS):
        with suppress(UnicodeError):  # "utf-16" and "utf-32" need a byte order mark
            return codecs.getincrementaldecoder(encoding)("replace").decode(head)
    raise InputError(
        f"{path} is not {encoding} text. Save it as CSV or text in UTF-8, or pass the right --encoding."
    )

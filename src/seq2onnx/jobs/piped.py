"""Reads the lines of standard input, each as soon as it has arrived."""

from __future__ import annotations

import codecs
import io
import os
import stat
import time
from collections.abc import Iterator
from typing import Any, BinaryIO

from seq2onnx.errors import InputError
from seq2onnx.formats.encodings import canonical_encoding, guess_encoding, is_plain_ascii
from seq2onnx.jobs.lines import MARK_DAMAGE, Line, numbered_lines, tell_guess

_BLOCK = 1 << 16
_POLL_SECONDS = 0.01


def piped_lines(stream: BinaryIO, encoding: str | None) -> Iterator[Line]:
    """Yield a stream's lines without their endings. The encoding is guessed unless it is given.

    The stream must be unbuffered, so that a read returns whatever has arrived.
    """
    recoded = _Recoded(stream, canonical_encoding(encoding) if encoding else _guess_if_file(stream))
    text = io.TextIOWrapper(io.BufferedReader(recoded), "utf-8", "surrogatepass", newline="")
    lines = numbered_lines(text, lambda: recoded.encoding or "utf-8")
    return (line._replace(text=line.content) for line in lines)


def _guess_if_file(stream: BinaryIO) -> str | None:
    """Guess the encoding of a redirected file as for --input, or return None for a real pipe.

    It asks for the kind of file, because on Windows a pipe too claims to be seekable.
    """
    try:
        is_file = stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    except io.UnsupportedOperation:
        return None
    return _guess(stream) if is_file else None


def _guess(file: BinaryIO) -> str:
    start, encoding = file.tell(), guess_encoding(file)
    file.seek(start)
    tell_guess("Standard input", encoding)
    return encoding


class _Recoded(io.RawIOBase):
    """A stream that gives another stream's text in UTF-8.

    ASCII says nothing about an encoding, so it passes through and the guess waits for other bytes. chardet's
    incremental detector cannot do this, because it gives no answer until its buffer is full or closed.
    """

    def __init__(self, stream: BinaryIO, encoding: str | None) -> None:
        self._stream, self.encoding = stream, encoding
        self._blocks, self._ready = self._recode(), b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._ready = self._ready or next(filter(None, self._blocks), b"")
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count

    def _recode(self) -> Iterator[bytes]:
        block, has_line = self._read(), False
        while block and not self.encoding:
            # After a whole line of ASCII, a NUL is damage and no sign of UTF-16.
            if is_plain_ascii(block.replace(b"\0", b"") if has_line else block):
                yield block
                has_line, block = has_line or b"\n" in block, self._read()
            else:
                block = self._to_end_of_line(block)
                self.encoding = _guess(io.BytesIO(block))
        decoder = codecs.getincrementaldecoder(self.encoding or "utf-8")(MARK_DAMAGE)
        try:
            while block:
                yield decoder.decode(block).encode(errors="surrogatepass")
                block = self._read()
            yield decoder.decode(b"", True).encode(errors="surrogatepass")
        except UnicodeError as error:  # "utf-16" and "utf-32" need a byte order mark
            message = f"Standard input is not {self.encoding} text. Pass the right --encoding."
            raise InputError(message) from error

    def _to_end_of_line(self, block: bytes) -> bytes:
        """Read on to the end of the first line that is not ASCII, since a guess needs at least that much."""
        while len(block) < _BLOCK and is_plain_ascii(block.rpartition(b"\n")[0]) and (more := self._read()):
            block += more
        return block

    def _read(self) -> bytes:
        while True:
            block: bytes | None = self._stream.read(_BLOCK)
            if block is not None:
                return block
            time.sleep(_POLL_SECONDS)  # the parent left the pipe non-blocking

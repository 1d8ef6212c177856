"""Reads and writes protobuf's wire format. It steps over weights that a library would copy into memory."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from seq2onnx.errors import FolderError

Buffer = mmap.mmap | bytes

VARINT, SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class CutShortError(ValueError):
    """Raised when a protobuf message ends inside a field. `needed` is the length that the field asks for."""

    def __init__(self, needed: int) -> None:
        super().__init__(f"a field ends at byte {needed}")
        self.needed = needed


class Field(NamedTuple):
    """The number, wire type and position of one field in a protobuf message."""

    number: int
    kind: int
    value: int  # of a varint
    start: int  # `start:end` is the payload, and `tag:end` the whole field
    end: int
    tag: int


@contextmanager
def mapped(path: Path) -> Iterator[Buffer]:
    """Map a protobuf file into memory, read-only."""
    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else None
    except OSError as error:
        raise FolderError(f"Cannot read {path}: {error.strerror}. Check the path and its access.") from error
    if data is None:
        raise FolderError(f"{path} is empty. Copy or download it again.")
    with data:
        yield data


def fields(data: Buffer, message: Field | None = None) -> Iterator[Field]:
    """Yield the fields of a nested protobuf message, or of the outermost one."""
    position, end = (message.start, message.end) if message else (0, len(data))
    if message and message.kind != SIZED:
        raise ValueError(f"field {message.number} is not a message")
    while position < end:
        tag = position
        key, start = _varint(data, position, end)
        number, kind, value = key >> 3, key & 7, 0
        if kind == VARINT:
            value, position = _varint(data, start, end)
        elif kind == SIZED:
            size, start = _varint(data, start, end)
            position = start + size
        elif kind in _FIXED_SIZES:
            position = start + _FIXED_SIZES[kind]
        if number == 0 or position == tag:
            raise ValueError(f"byte {tag} starts no field")
        if position > end:
            raise CutShortError(position)
        yield Field(number, kind, value, start, position, tag)


def by_number(data: Buffer, message: Field | None) -> dict[int, Field]:
    """Index a protobuf message's fields by number, keeping the last of any repeats.

    An absent message has no fields.
    """
    return {field.number: field for field in fields(data, message)} if message else {}


def text(data: Buffer, field: Field | None) -> str:
    """Decode a protobuf string field. An absent field is empty."""
    return data[field.start : field.end].decode(errors="replace") if field else ""


def integers(data: Buffer, field: Field) -> list[int]:
    """Decode a repeated protobuf integer field, whether it is packed or not."""
    if field.kind == VARINT:
        return [field.value]
    values, position = [], field.start
    while position < field.end:
        value, position = _varint(data, position, field.end)
        values.append(value)
    return values


def encode(number: int, value: int | str | bytes) -> bytes:
    """Encode one protobuf field that holds an integer, a string or bytes."""
    if isinstance(value, int):
        return _encode_varint(number << 3) + _encode_varint(value)
    payload = value.encode() if isinstance(value, str) else value
    return encode_header(number, len(payload)) + payload


def encode_header(number: int, size: int) -> bytes:
    """Encode the tag and the length that go before a protobuf field's payload of this size."""
    return _encode_varint(number << 3 | SIZED) + _encode_varint(size)


def _varint(data: Buffer, position: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while position < end:
        byte = data[position]
        position += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, position
        shift += 7
        if shift > 63:
            raise ValueError(f"the number at byte {position} is too long")
    raise CutShortError(position + 1)


def _encode_varint(value: int) -> bytes:
    parts = bytearray()
    while value > 127:
        parts.append(value & 127 | 128)
        value >>= 7
    return bytes([*parts, value])

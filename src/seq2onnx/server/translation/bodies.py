"""Reads the requests of LibreTranslate's API, which come as JSON, as a form or in the query string."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import parse_qsl

from pydantic import AfterValidator, BaseModel, Field, WithJsonSchema
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from seq2onnx.server.config import ApiError
from seq2onnx.server.validation import MAX_FIELDS, must_be, read_fields

_PARSED_AT_ONCE = 1 << 16  # bytes

_Text = Annotated[str | None, must_be("a string")]
_Texts = Annotated[
    Annotated[str, Field(min_length=1)] | Annotated[list[str], Field(min_length=1)],
    must_be("a text or a list of texts, non-empty and in valid Unicode"),
]


class Keyed(BaseModel):
    """Holds the field that every request of LibreTranslate's API may have."""

    media_types: ClassVar[tuple[str, ...]] = (
        "application/json",
        "application/x-www-form-urlencoded",
        "multipart/form-data",
    )

    api_key: _Text = None


class DetectBody(Keyed):
    """Asks which of the served languages a text is in."""

    q: _Texts


class Directed(Keyed):
    """Holds the fields that choose the languages of a translation, its model, or both."""

    source: Annotated[Annotated[str, AfterValidator(str.lower)] | None, must_be("a string")] = None
    target: _Text = None
    model: _Text = None


class TranslateBody(Directed):
    """Asks for the translation of a text, or of each of a list."""

    q: _Texts
    format: Annotated[Literal["text", "html"], must_be("text or html")] = "text"
    alternatives: Annotated[int, must_be("an integer")] = 0


class FileBody(Directed):
    """Asks for the translation of an uploaded document, and for a link to it."""

    media_types: ClassVar[tuple[str, ...]] = ("multipart/form-data",)

    file: Annotated[  # its name and its content
        tuple[str, bytes], must_be("an uploaded file"), WithJsonSchema({"type": "string", "format": "binary"})
    ]


async def read_request(body: bytes, request: Request) -> dict[str, Any]:
    """Parse a request's fields, and leave out the empty ones. A field that a form repeats becomes a list."""
    kind = request.headers.get("content-type", "").lower()
    fields = _gathered(_parse_form(request.scope["query_string"]))
    if kind.startswith("multipart/form-data"):
        fields |= _gathered(await _parse_multipart(body, request))
    elif "json" in kind or body.startswith(b"{"):  # curl -d calls any body a form
        fields |= read_fields(body)
    else:
        fields |= _gathered(_parse_form(body))
    return {name: value for name, value in fields.items() if value != ""}


def _gathered(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    for name, value in items:
        values.setdefault(name, []).append(value)
    return {name: each if len(each) > 1 else each[0] for name, each in values.items()}


def _parse_form(form: bytes) -> list[tuple[str, str]]:
    try:
        return parse_qsl(form.decode(), keep_blank_values=True, errors="strict", max_num_fields=MAX_FIELDS)
    except ValueError:
        raise ApiError(f"A form must be in UTF-8, and have at most {MAX_FIELDS} fields.") from None


async def _parse_multipart(body: bytes, request: Request) -> list[tuple[str, Any]]:
    async def blocks() -> AsyncGenerator[bytes, None]:
        for start in range(0, len(body), _PARSED_AT_ONCE):
            yield body[start : start + _PARSED_AT_ONCE]
            await asyncio.sleep(0)  # other requests go on meanwhile

    parser = MultiPartParser(request.headers, blocks(), max_files=1, max_fields=MAX_FIELDS)
    parser.max_part_size = parser.spool_max_size = len(body)  # it is all in memory already
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise ApiError(f"The body is not a valid multipart form. {error}") from None
    try:
        return [
            (name, value if isinstance(value, str) else (value.filename or "", await value.read()))
            for name, value in form.multi_items()
        ]
    finally:
        await form.close()

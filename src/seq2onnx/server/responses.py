"""Turns JSON into HTTP responses and server-sent events, without holding the event loop for long.

The JSON may hold iterators in place of long lists. Their items are made and encoded one at a time.
"""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Receive

from seq2onnx.server.config import ApiError

END_OF_STREAM = b"data: [DONE]\n\n"
_BLOCK_BYTES = 1 << 16
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Connection": "close"},
}

_log = logging.getLogger("seq2onnx.server")


def json_response(body: object, status: int = 200) -> Response:
    """Build the response for a short JSON body."""
    # ASCII escapes keep a lone surrogate, quoted from a bad request, from failing the reply.
    return Response(json.dumps(body), status, _ERROR_HEADERS.get(status), "application/json")


def as_refusal(error: BaseException) -> ApiError:
    """Turn any failure into the error that the client is sent, and log one that was not expected.

    uvicorn cancels a request only when the server stops.
    """
    if isinstance(error, ApiError):
        return error
    if isinstance(error, asyncio.CancelledError):
        return ApiError("The server is stopping. Send the request again.", status=503, code="stopping")
    _log.error("A request failed.", exc_info=error)
    message = f"The request failed with {type(error).__name__}. The server's log has the cause."
    return ApiError(message, status=500)


def error_response(error: ApiError) -> Response:
    """Build the response that tells the client of an error, in OpenAI's shape."""
    return json_response(error.body(), error.status)


def plain_error_response(error: ApiError) -> Response:
    """Build the response for an error in LibreTranslate's shape, which has only a message."""
    return json_response({"error": str(error)}, error.status)


async def wait_for_disconnect(receive: Receive) -> None:
    """Return once the client has left. The request's body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def long_json_response(body: Mapping[str, Any]) -> Response:
    """Encode a body of any size, while the event loop goes on serving other requests."""
    encoded = [block async for block in _in_blocks(_json_pieces(body))]
    return Response(b"".join(encoded), media_type="application/json")


async def encoded_events(bodies: Iterable[Mapping[str, Any]]) -> AsyncIterator[bytes]:
    """Encode each body as a server-sent event. Only whole events are yielded, so an error can follow any."""
    unsent = bytearray()
    async for block in _in_blocks(_event_pieces(bodies)):
        ended, ending, rest = block.rpartition(b"\n\n")
        if ending:
            yield bytes(unsent) + ended + ending
            unsent.clear()
        unsent += rest


def error_event(error: ApiError) -> bytes:
    """Encode an error as a server-sent event, for a stream whose status has already been sent."""
    return "".join(_event_pieces([error.body()])).encode()


async def _in_blocks(pieces: Iterable[str]) -> AsyncIterator[bytes]:
    """Join pieces of text into blocks, and give the event loop a turn after each block."""
    block = bytearray()
    for piece in pieces:
        block += piece.encode()
        if len(block) >= _BLOCK_BYTES:
            yield bytes(block)
            block.clear()
            await asyncio.sleep(0)
    yield bytes(block)
    await asyncio.sleep(0)


def _event_pieces(bodies: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    for body in bodies:
        yield "data: "
        yield from _json_pieces(body)
        yield "\n\n"


def _json_pieces(value: object) -> Iterator[str]:
    """Yield the text that `json.dumps` would give if every iterator in the value were a list."""
    if isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from _json_pieces(item)
        yield "]"
    elif isinstance(value, dict) and _holds_iterator(value):
        yield "{"
        for index, (name, item) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(name)}: "
            yield from _json_pieces(item)
        yield "}"
    else:
        yield json.dumps(value)


def _holds_iterator(fields: dict[str, Any]) -> bool:
    return any(
        _holds_iterator(value) if isinstance(value, dict) else isinstance(value, Iterator)
        for value in fields.values()
    )

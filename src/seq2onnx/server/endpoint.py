"""Does what the POST routes share: it reads the body, sends errors and counts requests.

The routes speak ASGI themselves, to see a disconnect at any point of a request. Each checks and tokenizes its
fields on a thread, however small the body is, since a short prefix on many prompts can take seconds.
"""

from __future__ import annotations

import asyncio
import time

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from seq2onnx.server.config import ApiError, Config, queue_full
from seq2onnx.server.models import Models
from seq2onnx.server.responses import as_refusal, error_response
from seq2onnx.server.validation import read_fields

_DISCONNECTED = 499


class Endpoint:
    """The ASGI application behind the POST routes. It passes a request to the model that its body names."""

    def __init__(self, models: Models, config: Config) -> None:
        self._models, self._config = models, config
        self._arriving = 0  # bodies that are still being read

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, request = time.perf_counter(), Request(scope, receive)
        request.state.model = None  # until `Models.use` gives it one
        try:
            status = await self._serve(request, send)
        except ClientDisconnect:
            status = _DISCONNECTED
        except (Exception, asyncio.CancelledError) as error:
            response = self._error_response(as_refusal(error))
            status = response.status_code
            await response(scope, receive, send)
        model = request.state.model
        self._models.registry.count_request(model.name if model else "", status)
        if model and status == 200:
            model.metrics.seconds.observe(time.perf_counter() - started)

    async def _serve(self, request: Request, send: Send) -> int:
        """Answer a request, and return the status that was sent."""
        fields = read_fields(await self._body(request, self._config.max_body_bytes))
        async with self._models.use(self._models.find(fields.pop("model", None)), request) as model:
            return await model.handlers[request.scope["path"]](fields, request, send)

    def _error_response(self, error: ApiError) -> Response:
        return error_response(error)

    async def _body(self, request: Request, most: int) -> bytes:
        """Read a body of at most this many bytes, within the client's time limit."""
        if self._arriving >= self._config.max_queue:
            raise queue_full(self._config)
        self._arriving += 1
        try:
            return await asyncio.wait_for(_read_body(request, most), self._config.client_timeout)
        except asyncio.TimeoutError:
            raise ApiError("The body took too long to arrive. Send it again.", status=408) from None
        finally:
            self._arriving -= 1


async def _read_body(request: Request, most: int) -> bytes:
    body = bytearray()
    if int(request.headers.get("content-length", 0)) <= most:
        async for part in request.stream():
            body += part
            if len(body) > most:
                break
        else:
            return bytes(body)
    message = f"The body is over this server's limit of {most:,} bytes. Send less at once."
    raise ApiError(message, status=413, code="request_too_large")

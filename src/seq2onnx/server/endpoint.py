"""Does what the POST routes share: it limits the queue, reads the body, sends errors and counts requests.

The routes speak ASGI themselves, to see a disconnect at any point of a request. Each parses and tokenizes its
body on a thread, however small the body is, since a short prefix on many prompts can take seconds.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from seq2onnx.server.config import ApiError, Config
from seq2onnx.server.metrics import Metrics
from seq2onnx.server.responses import error_response

Handler = Callable[[bytes, Request, Send], Awaitable[int]]  # it answers a body, and returns the status

_DISCONNECTED = 499

_log = logging.getLogger("seq2onnx.server")


class Endpoint:
    """The ASGI application behind the POST routes. It queues or refuses a request, and calls its handler."""

    def __init__(self, handlers: Mapping[str, Handler], config: Config, metrics: Metrics) -> None:
        self._handlers, self._config, self._metrics = handlers, config, metrics
        self._queued = 0  # requests that are running or waiting, on any route
        metrics.in_progress.set_function(lambda: self._queued)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        self._queued += 1
        try:
            status = await self._serve(Request(scope, receive), send)
        except ClientDisconnect:
            status = _DISCONNECTED
        except (Exception, asyncio.CancelledError) as error:
            refusal = as_refusal(error)
            status = refusal.status
            await error_response(refusal)(scope, receive, send)
        finally:
            self._queued -= 1
        self._metrics.requests.labels(status).inc()
        if status == 200:
            self._metrics.seconds.observe(time.perf_counter() - started)

    async def _serve(self, request: Request, send: Send) -> int:
        if self._queued > self._config.max_queue:
            message = f"The queue is full: it holds {self._config.max_queue:,}. Try again in a moment."
            raise ApiError(message, status=429, code="queue_full")
        try:
            body = await asyncio.wait_for(self._read_body(request), self._config.client_timeout)
        except asyncio.TimeoutError:
            raise ApiError("The body took too long to arrive. Send it again.", status=408) from None
        return await self._handlers[request.scope["path"]](body, request, send)

    async def _read_body(self, request: Request) -> bytes:
        most, body = self._config.max_body_bytes, bytearray()
        if int(request.headers.get("content-length", 0)) <= most:
            async for part in request.stream():
                body += part
                if len(body) > most:
                    break
            else:
                return bytes(body)
        message = f"The body is over this server's limit of {most:,} bytes. Send less at once."
        raise ApiError(message, status=413, code="request_too_large")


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

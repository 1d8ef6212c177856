"""`POST /v1/completions`. It speaks ASGI itself, to see a disconnect at any point of a request."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from seq2onnx.runtime.notices import Notices
from seq2onnx.runtime.runner import RequestGroup, Runner
from seq2onnx.server.batcher import Batcher
from seq2onnx.server.config import ApiError, Config
from seq2onnx.server.fields import Completion, parse_completion
from seq2onnx.server.metrics import Metrics
from seq2onnx.server.planning import Planner
from seq2onnx.server.replies import END_OF_STREAM, Reply, error_response, event, json_response
from seq2onnx.server.tasks import Task, Update

# Reading a smaller request takes less time than handing it to a thread.
_READ_IN_PLACE_BYTES = 4096
_DISCONNECTED = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

_log = logging.getLogger("seq2onnx.server")


class Completions:
    def __init__(self, runner: Runner, config: Config, batcher: Batcher, metrics: Metrics) -> None:
        self._runner, self._config, self._batcher, self._metrics = runner, config, batcher, metrics
        self._planner = Planner(runner, config)
        self.in_progress = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        self.in_progress += 1
        try:
            status = await self._serve(Request(scope, receive), send)
        except ClientDisconnect:
            status = _DISCONNECTED
        except Exception as error:
            refusal = error if isinstance(error, ApiError) else _internal(error)
            if refusal is not error:
                _log.exception("A request failed.")
            status = refusal.status
            await error_response(refusal)(scope, receive, send)
        finally:
            self.in_progress -= 1
        self._metrics.requests.labels(status).inc()
        if status == 200:
            self._metrics.seconds.observe(time.perf_counter() - started)

    async def _serve(self, request: Request, send: Send) -> int:
        if self.in_progress > self._config.max_queue:
            message = f"The queue is full: it holds {self._config.max_queue:,}. Try again in a moment."
            raise ApiError(message, status=429, code="queue_full")
        try:
            body = await asyncio.wait_for(self._read_body(request), self._config.client_timeout)
        except asyncio.TimeoutError:
            raise ApiError("The body took too long to arrive. Send it again.", status=408) from None
        is_small = len(body) <= _READ_IN_PLACE_BYTES
        completion, groups = self._plan(body) if is_small else await run_in_threadpool(self._plan, body)
        return await self._generate(completion, groups, request, send)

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

    def _plan(self, body: bytes) -> tuple[Completion, list[RequestGroup]]:
        completion = parse_completion(body, self._config)
        return completion, self._planner.groups(completion)

    async def _generate(
        self, completion: Completion, groups: list[RequestGroup], request: Request, send: Send
    ) -> int:
        inbox = _Inbox(len(groups), request.receive)
        tasks = [
            Task(self._runner, group, index, completion.stops, completion.stream, inbox.post)
            for index, group in enumerate(groups)
        ]
        reply = Reply(self._config.name, sum(group.input_tokens for group in groups))
        try:
            self._batcher.submit(tasks)
            if completion.stream:
                if failure := await self._stream(inbox, reply, completion.stream_usage, send):
                    return failure.status
            else:
                updates = [update async for ready in inbox.read(reply) for update in ready]
                body = reply.body(sorted(updates, key=lambda update: update.prompt), with_usage=True)
                await json_response(body)(request.scope, request.receive, send)
        finally:
            inbox.close()
            self._batcher.cancel(tasks)
        self._metrics.input_tokens.inc(reply.input_tokens)
        self._metrics.output_tokens.inc(reply.output_tokens)
        return 200

    async def _stream(self, inbox: _Inbox, reply: Reply, with_usage: bool, send: Send) -> ApiError | None:
        """Once the status has gone out, a failure can only be told as an event."""

        async def write(data: bytes, more: bool = True) -> None:
            sending = send({"type": "http.response.body", "body": data, "more_body": more})
            try:
                await asyncio.wait_for(sending, self._config.client_timeout)
            except asyncio.TimeoutError:  # a client that has stopped reading must not keep its place
                raise ClientDisconnect from None

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for ready in inbox.read(reply):
                await write(b"".join(event(reply.body([update], with_usage=False)) for update in ready))
        except ApiError as error:
            await write(event(error.body()), more=False)
            return error
        await write(
            (event(reply.body([], with_usage=True)) if with_usage else b"") + END_OF_STREAM, more=False
        )
        return None


class _Inbox:
    """Carries one request's updates from the workers to the event loop, and watches for its disconnect."""

    def __init__(self, prompts: int, receive: Receive) -> None:
        self._left = prompts
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[Update | None] = asyncio.Queue()
        self._watcher = asyncio.create_task(self._watch(receive))

    def post(self, update: Update) -> None:
        with suppress(RuntimeError):  # a forced exit has closed the loop
            self._loop.call_soon_threadsafe(self._queue.put_nowait, update)

    async def read(self, reply: Reply) -> AsyncIterator[list[Update]]:
        """Whatever has arrived, until every prompt has ended. Tokens and warnings go into `reply`."""
        notices = Notices()
        while self._left:
            ready = [self._checked(await self._queue.get())]
            ready += [self._checked(self._queue.get_nowait()) for _ in range(self._queue.qsize())]
            self._left -= sum(update.is_last for update in ready)
            reply.output_tokens += sum(choice.tokens for update in ready for choice in update.choices)
            notices.add(update.notices for update in ready if update.is_last)
            reply.warnings = [] if self._left else notices.messages()
            yield ready

    def close(self) -> None:
        self._watcher.cancel()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._queue.put_nowait(None)

    @staticmethod
    def _checked(update: Update | None) -> Update:
        if update is None:
            raise ClientDisconnect
        if update.error:
            raise _internal(update.error)
        return update


def _internal(error: Exception) -> ApiError:
    return ApiError(
        f"Generation failed with {type(error).__name__}. The server's log has the cause.", status=500
    )

"""`POST /v1/completions` and `POST /v1/chat/completions`, which differ only in their fields and replies."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Send

from seq2onnx.runtime.notices import Notices
from seq2onnx.runtime.runner import RequestGroup
from seq2onnx.server.batcher import Batcher
from seq2onnx.server.config import Config
from seq2onnx.server.endpoint import as_refusal, disconnect, parsed
from seq2onnx.server.fields import Completion
from seq2onnx.server.metrics import Metrics
from seq2onnx.server.planning import Planner
from seq2onnx.server.replies import END_OF_STREAM, Reply, event, json_response
from seq2onnx.server.tasks import Task, Update

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Completions:
    def __init__(self, planner: Planner, config: Config, batcher: Batcher, metrics: Metrics) -> None:
        self._planner, self._config, self._batcher, self._metrics = planner, config, batcher, metrics

    async def answer(
        self,
        parse: Callable[[bytes, Config], Completion],
        reply_type: type[Reply],
        body: bytes,
        request: Request,
        send: Send,
    ) -> int:
        def plan(body: bytes) -> tuple[Completion, list[RequestGroup]]:
            completion = parse(body, self._config)
            return completion, self._planner.groups(completion)

        completion, groups = await parsed(body, plan)
        inbox = _Inbox(len(groups), request.receive)
        tasks = [
            Task(self._planner.runner, group, at, completion, inbox.post) for at, group in enumerate(groups)
        ]
        reply = reply_type(self._config.name, sum(group.input_tokens for group in groups))
        cancel = None
        try:
            cancel = self._batcher.submit(tasks)
            if completion.stream:
                if (status := await _stream(inbox, reply, completion.stream_usage, send)) != 200:
                    return status
            else:
                updates = [update async for ready in inbox.read(reply) for update in ready]
                await json_response(reply.whole(updates))(request.scope, request.receive, send)
        finally:
            inbox.close()
            if cancel:
                cancel()
        self._metrics.input_tokens.inc(reply.input_tokens)
        self._metrics.output_tokens.inc(reply.output_tokens)
        return 200


async def _stream(inbox: _Inbox, reply: Reply, with_usage: bool, send: Send) -> int:
    """Once the status has gone out, a failure can only be told as an event."""

    async def write(data: bytes, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": data, "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async for ready in inbox.read(reply):
            await write(b"".join(event(reply.chunk(choice)) for each in ready for choice in each.choices))
    except ClientDisconnect:
        raise
    except (Exception, asyncio.CancelledError) as error:
        refusal = as_refusal(error)
        await write(event(refusal.body()), more=False)
        return refusal.status
    await write((event(reply.usage_chunk()) if with_usage else b"") + END_OF_STREAM, more=False)
    return 200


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
        await disconnect(receive)
        self._queue.put_nowait(None)

    @staticmethod
    def _checked(update: Update | None) -> Update:
        if update is None:
            raise ClientDisconnect
        if update.error:
            raise update.error
        return update

"""Answers the completions route and the chat route, which differ only in their fields and replies."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import ExitStack, suppress

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Send

from seq2onnx.runtime.batcher import Batcher
from seq2onnx.runtime.groups import RequestGroup
from seq2onnx.runtime.notices import Notices
from seq2onnx.server.config import Config
from seq2onnx.server.fields import Completion
from seq2onnx.server.metrics import Metrics
from seq2onnx.server.planning import Planner
from seq2onnx.server.replies import Json, Reply
from seq2onnx.server.responses import (
    END_OF_STREAM,
    as_refusal,
    encoded_events,
    error_event,
    long_json_response,
    wait_for_disconnect,
)
from seq2onnx.server.tasks import Task, Update
from seq2onnx.server.threads import run_in_threadpool

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_MOST_UPDATES_AT_ONCE = 256  # a client that reads slowly can leave a backlog of any size


class Completions:
    """Generates the text for a completion or a chat, and sends it whole or as a stream."""

    def __init__(
        self, name: str, planner: Planner, config: Config, batcher: Batcher, metrics: Metrics
    ) -> None:
        self._name, self._planner, self._config = name, planner, config
        self._batcher, self._metrics = batcher, metrics

    async def answer(
        self,
        parse: Callable[[Json, Config], Completion],
        reply_type: type[Reply],
        fields: Json,
        request: Request,
        send: Send,
    ) -> int:
        """Answer one completion or chat request, and return its HTTP status for the metrics."""

        def plan() -> tuple[Completion, list[RequestGroup]]:
            completion = parse(fields, self._config)
            return completion, self._planner.groups(completion)

        completion, groups = await run_in_threadpool(plan)
        reply = reply_type(self._name, sum(group.input_tokens for group in groups))
        runner, inbox = self._planner.runner, _Inbox(len(groups), request.receive)
        with ExitStack() as cleanup:
            cleanup.callback(inbox.close)
            tasks = [Task(runner, group, index, completion, inbox.post) for index, group in enumerate(groups)]
            cleanup.callback(self._batcher.submit(tasks))
            if completion.stream:
                choices = sum(group.options.num_return_sequences for group in groups)
                if (status := await _stream(inbox, reply, choices, completion.stream_usage, send)) != 200:
                    return status
            else:
                updates = [update async for ready in inbox.read(reply) for update in ready]
                response = await long_json_response(reply.whole(updates))
                await response(request.scope, request.receive, send)
        self._metrics.input_tokens.inc(reply.input_tokens)
        self._metrics.output_tokens.inc(reply.output_tokens)
        return 200


async def _stream(inbox: _Inbox, reply: Reply, choices: int, with_usage: bool, send: Send) -> int:
    """Send a reply as server-sent events, and return its HTTP status for the metrics.

    Once the status has gone out, a failure can only be told as an event.
    """

    async def write(chunks: Iterable[Json]) -> None:
        async for events in encoded_events(chunks):
            await send({"type": "http.response.body", "body": events, "more_body": True})

    async def finish(data: bytes) -> None:
        await send({"type": "http.response.body", "body": data, "more_body": False})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        await write(reply.opening_chunks(choices))
        async for ready in inbox.read(reply):
            await write(reply.chunk(choice) for update in ready for choice in update.choices)
        await write([reply.usage_chunk()] if with_usage else [])
    except ClientDisconnect:
        raise
    except (Exception, asyncio.CancelledError) as error:
        refusal = as_refusal(error)
        await finish(error_event(refusal))
        return refusal.status
    await finish(END_OF_STREAM)
    return 200


class _Inbox:
    """Carries one request's updates from the workers to the event loop, and watches for its disconnect."""

    def __init__(self, prompts: int, receive: Receive) -> None:
        self._left = prompts
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[Update] = asyncio.Queue()
        self._watcher = asyncio.create_task(self._watch(receive))

    def post(self, update: Update) -> None:
        """Pass a decoding thread's progress update to the event loop. Any thread may call this."""
        with suppress(RuntimeError):  # a forced exit has closed the loop
            self._loop.call_soon_threadsafe(self._queue.put_nowait, update)

    async def read(self, reply: Reply) -> AsyncIterator[list[Update]]:
        """Yield one HTTP request's decoding updates as they arrive, until all its prompts have ended.

        It also counts their tokens in `reply`, and gives it their warnings at the end.
        """
        notices = Notices()
        while self._left:
            ready = [await self._queue.get()]
            while not self._queue.empty() and len(ready) < _MOST_UPDATES_AT_ONCE:
                ready.append(self._queue.get_nowait())
            for update in ready:
                if update.error:
                    raise update.error
            self._left -= sum(update.is_last for update in ready)
            reply.output_tokens += sum(choice.tokens for update in ready for choice in update.choices)
            notices.add(update.notices for update in ready if update.is_last)
            reply.warnings = [] if self._left else notices.messages()
            yield ready

    def close(self) -> None:
        """Stop watching for a disconnect."""
        self._watcher.cancel()

    async def _watch(self, receive: Receive) -> None:
        await wait_for_disconnect(receive)
        self._queue.put_nowait(Update(error=ClientDisconnect()))

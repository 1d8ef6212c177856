"""Batches the inputs of concurrent callers together, on pools of decoding threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from seq2onnx.runtime.decoding.pool import Pool
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.scheduler import Scheduler
from seq2onnx.runtime.groups import RequestGroup
from seq2onnx.runtime.protocol import Engine

_MOST_LIGHT_SOURCES, _MOST_LIGHT_TOKENS = 8, 512


def is_bulk(lengths: Sequence[int]) -> bool:
    """Tell whether a caller's inputs are so many or so long that they would delay other callers."""
    return len(lengths) > _MOST_LIGHT_SOURCES or sum(lengths) > _MOST_LIGHT_TOKENS


class Task:
    """Follows one input through a `Batcher`, and calls back from the threads that decode it.

    `on_end` is called once, when the input has its outputs or an `error`. `on_step` is called after each of
    its steps if it is a single request, since several may be on several threads.
    """

    def __init__(
        self, group: RequestGroup, on_end: Callable[[Task], None], on_step: Callable[[], None] | None = None
    ) -> None:
        self.group, self._on_end, self._on_step = group, on_end, on_step
        self.is_over = False
        self.error: BaseException | None = None
        self._lock, self._unfinished = threading.Lock(), 0
        self._batcher: Batcher | None = None
        self._pool: Pool | None = None

    def enter(self, batcher: Batcher, pool: Pool) -> None:
        """Start to follow the input's requests, which are about to be queued in this pool."""
        self._batcher, self._pool, self._unfinished = batcher, pool, len(self.group.requests)
        for request in self.group.requests:
            request.follower = self

    def advance(self) -> None:
        if self._on_step and len(self.group.requests) == 1:
            try:
                self._on_step()
            except Exception as error:  # which must not fail the rest of the batch
                self.end(error)

    def finish_one(self) -> None:
        with self._lock:
            self._unfinished -= 1
            if self._unfinished:
                return
        try:
            if self._batcher and self.group.start_next_round():
                self._batcher.submit([self])
            else:
                self.end()
        except Exception as error:
            self.end(error)

    def end(self, error: BaseException | None = None) -> None:
        if self.cancel(error):
            self._on_end(self)

    def cancel(self, error: BaseException | None = None) -> bool:
        """Stop the input's work at its next step, without calling back. Return False if it was over."""
        with self._lock:
            was_running = not self.is_over
            self.error, self.is_over = error if was_running else self.error, True
        for request in self.group.requests:
            request.follower = None
        if self._pool and self._unfinished:
            self._pool.cancel(self.group.requests)
        return was_running


class Batcher:
    """Decodes the inputs of all of a model's concurrent callers in shared batches. Thread-safe.

    Each beam size has one pool for bulk submissions and one for the others. An idle pool has no threads.
    """

    def __init__(self, engine: Engine, observe_batch_size: Callable[[int], None] | None = None) -> None:
        self._engine, self._report = engine, partial(_report, observe_batch_size)
        self._pools: dict[tuple[int, bool, bool], Pool] = {}
        self._callers: set[object] = set()

    def load(self) -> tuple[int, int]:
        """Count the requests that are running, and those that are waiting."""
        loads = [pool.load() for pool in list(self._pools.values())]
        return sum(running for running, _ in loads), sum(waiting for _, waiting in loads)

    @contextmanager
    def has_company(self) -> Iterator[bool]:
        """Count a blocking call as present, and tell whether the model has other work for it to join."""
        caller = object()
        try:
            self._callers.add(caller)
            yield len(self._callers) > 1 or any(self.load())
        finally:
            self._callers.discard(caller)

    def submit(self, tasks: Sequence[Task]) -> Callable[[], None]:
        """Queue one caller's inputs, which have the same options. Return a function that cancels them."""
        if requests := [request for task in tasks for request in task.group.requests]:
            pool = self._pool_for(requests)
            for task in tasks:
                task.enter(self, pool)
            pool.submit(requests)
        for task in tasks:
            if task.is_over or not task.group.requests:  # another thread may have cancelled it meanwhile
                task.end()
        return partial(cancel, tasks)

    def close(self) -> None:
        """Cancel all remaining work without calling back, and wait for the workers to end."""
        for pool in list(self._pools.values()):
            pool.close()

    def _pool_for(self, requests: list[Request]) -> Pool:
        settings, lengths = requests[0].settings, [len(request.source) for request in requests]
        pool = partial(Pool, self._engine, settings.beam_size, self._report, _fail)
        if settings.runs_callers_code:
            return pool(is_shared=False)
        # A batch uses a shortlist only if all its requests may, so one that may not would change the others.
        key = settings.beam_size, is_bulk(lengths), settings.need.shortlist
        return self._pools.get(key) or self._pools.setdefault(key, pool(is_shared=True))


def cancel(tasks: Sequence[Task]) -> None:
    """Cancel those of these tasks that are unfinished."""
    for task in tasks:
        task.cancel()


def _report(observe_batch_size: Callable[[int], None] | None, batch: Scheduler, left: list[Request]) -> None:
    if observe_batch_size:
        observe_batch_size(len(batch) + len(left))
    for request in batch.requests():
        if follower := request.follower:
            follower.advance()
    for request in left:
        if not request.cancelled and (follower := request.follower):
            follower.finish_one()


def _fail(request: Request, error: BaseException) -> None:
    if follower := request.follower:
        follower.end(error)

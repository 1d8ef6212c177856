"""Batches the inputs of all HTTP requests together, on pools of decoding threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from seq2onnx.runtime.decoding.pool import Pool
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.scheduler import Scheduler
from seq2onnx.runtime.protocol import Engine
from seq2onnx.server.tasks import Task

_MOST_LIGHT_SOURCES, _MOST_LIGHT_TOKENS = 8, 512


def is_bulk(lengths: Sequence[int]) -> bool:
    """Tell whether a request's inputs are so many or so long that they would delay other clients."""
    return len(lengths) > _MOST_LIGHT_SOURCES or sum(lengths) > _MOST_LIGHT_TOKENS


class Batcher:
    """Batches the prompts of all HTTP requests on shared decoding threads, and reports their progress.

    Each beam size has one pool for bulk requests and one for the others. Call the batcher from one thread.
    The tasks and `observe_batch_size` are called from the workers' threads.
    """

    def __init__(self, engine: Engine, observe_batch_size: Callable[[int], None]) -> None:
        self._engine, self._observe_batch_size = engine, observe_batch_size
        self._pools: dict[tuple[int, bool, bool], Pool] = {}
        self._task_of: dict[Request, Task] = {}  # a request leaves it once its HTTP request has ended

    def load(self) -> tuple[int, int]:
        """Count the inputs that are running, and those that are waiting."""
        loads = [pool.load() for pool in self._pools.values()]
        return sum(running for running, _ in loads), sum(waiting for _, waiting in loads)

    def submit(self, tasks: Sequence[Task]) -> Callable[[], None]:
        """Queue one HTTP request's prompts for decoding. Return a function to call when the request ends.

        The function cancels the tasks that are still unfinished.
        """
        for task in tasks:
            if not task.requests:
                task.finish_one()
        task_of = {request: task for task in tasks for request in task.requests}
        if not (requests := list(task_of)):
            return lambda: None
        settings, lengths = requests[0].settings, [len(request.source) for request in requests]
        # A batch uses a shortlist only if all its requests may, so one that may not would change the others.
        key = settings.beam_size, is_bulk(lengths), settings.need.shortlist
        if key not in self._pools:
            self._pools[key] = Pool(self._engine, key[0], self._report, self._fail)
        self._task_of.update(task_of)
        self._pools[key].submit(requests)

        def end() -> None:
            if unfinished := [request for request in requests if not task_of[request].is_over]:
                self._pools[key].cancel(unfinished)
            for request in requests:
                del self._task_of[request]

        return end

    def close(self) -> None:
        """Cancel all remaining work, and wait for the workers to end."""
        for pool in self._pools.values():
            pool.close()

    def _report(self, batch: Scheduler, left: list[Request]) -> None:
        self._observe_batch_size(len(batch) + len(left))
        for request in batch.requests():
            if task := self._task_of.get(request):
                task.advance()
        for request in left:
            if not request.cancelled and (task := self._task_of.get(request)):
                task.finish_one()

    def _fail(self, request: Request, error: Exception) -> None:
        if task := self._task_of.get(request):
            task.fail(error)

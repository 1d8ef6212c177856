"""Continuous batching across HTTP requests: pools of decoding threads, which report to the tasks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from seq2onnx.runtime.decoding.pool import Pool
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.scheduler import Scheduler
from seq2onnx.runtime.protocol import Engine
from seq2onnx.server.tasks import Task

_MOST_LIGHT_SOURCES, _MOST_LIGHT_TOKENS = 8, 512


def is_bulk(lengths: Sequence[int]) -> bool:
    """Whether a request's sources would hold up others, with a long prefill or by filling a batch."""
    return len(lengths) > _MOST_LIGHT_SOURCES or sum(lengths) > _MOST_LIGHT_TOKENS


class Batcher:
    """Each beam size has a pool for bulk requests, and one beside it for the others.

    Call it from one thread. Tasks report from the workers' threads, as does each step's batch size.
    """

    def __init__(self, engine: Engine, observe_batch_size: Callable[[int], None]) -> None:
        self._engine, self._observe_batch_size = engine, observe_batch_size
        self._pools: dict[tuple[int, bool], Pool] = {}

    def load(self) -> tuple[int, int]:
        """How many sources are running, and how many are waiting."""
        loads = [pool.load() for pool in self._pools.values()]
        return sum(running for running, _ in loads), sum(waiting for _, waiting in loads)

    def submit(self, tasks: Sequence[Task]) -> Callable[[], None] | None:
        """The tasks are one request's. Returns what cancels the unfinished, if any had work to do."""
        for task in tasks:
            if not task.requests:
                task.finish_one()
            for request in task.requests:
                request.owner = task
        if not (requests := [request for task in tasks for request in task.requests]):
            return None
        key = requests[0].settings.beam_size, is_bulk([len(request.source) for request in requests])
        if key not in self._pools:
            self._pools[key] = Pool(self._engine, key[0], self._report, _fail)
        pool = self._pools[key]
        pool.submit(requests)

        def cancel() -> None:
            if unfinished := [request for task in tasks if not task.is_over for request in task.requests]:
                pool.cancel(unfinished)

        return cancel

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _report(self, batch: Scheduler, left: list[Request]) -> None:
        self._observe_batch_size(len(batch) + len(left))
        for request in batch.requests():
            request.owner.advance()
        for request in left:
            if not request.cancelled:
                request.owner.finish_one()


def _fail(request: Request, error: Exception) -> None:
    request.owner.fail(error)

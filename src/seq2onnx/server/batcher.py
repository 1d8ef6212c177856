"""Continuous batching across HTTP requests: a pool for each beam size, which reports to the tasks."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from seq2onnx.runtime.decoding.pool import Pool
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.scheduler import Scheduler
from seq2onnx.runtime.protocol import Engine
from seq2onnx.server.tasks import Task

_log = logging.getLogger("seq2onnx.server")


class Batcher:
    """Call it from one thread. Tasks report from the workers' threads, as does each step's batch size."""

    def __init__(self, engine: Engine, observe_batch_size: Callable[[int], None]) -> None:
        self._engine, self._observe_batch_size = engine, observe_batch_size
        self._pools: dict[int, Pool] = {}

    def load(self) -> tuple[int, int]:
        """How many sources are running, and how many are waiting."""
        loads = [pool.load() for pool in self._pools.values()]
        return sum(running for running, _ in loads), sum(waiting for _, waiting in loads)

    def submit(self, tasks: Sequence[Task]) -> None:
        """The tasks share one beam size."""
        for task in tasks:
            if not task.group.requests:  # a blank text
                task.finish_one()
            for request in task.group.requests:
                request.owner = task
        if requests := [request for task in tasks for request in task.group.requests]:
            size = requests[0].settings.beam_size
            if size not in self._pools:
                self._pools[size] = Pool(self._engine, size, self._report, _fail)
            self._pools[size].submit(requests)

    def cancel(self, tasks: Sequence[Task]) -> None:
        if unfinished := [request for task in tasks if not task.is_over for request in task.group.requests]:
            self._pools[unfinished[0].settings.beam_size].cancel(unfinished)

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
    _log.error("An input failed.", exc_info=error)
    request.owner.fail(error)

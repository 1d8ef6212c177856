"""Continuous batching across requests: a queue for each width, and worker threads that come and go."""

from __future__ import annotations

import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.scheduler import Scheduler
from seq2onnx.runtime.protocol import Engine
from seq2onnx.server.tasks import Task

_IDLE_SECONDS = 2.0
# Encoding stalls a batch, and costs less per source for several. So a busy batch admits every few steps.
_BUSY_SOURCES, _STEPS_BETWEEN_ADMISSIONS = 8, 3

_log = logging.getLogger("seq2onnx.server")

OnStep = Callable[[int], None]  # gets the number of sources in the batch


class Batcher:
    """Call it from one thread. Tasks report from the workers' threads."""

    def __init__(self, engine: Engine, on_step: OnStep) -> None:
        self._engine, self._on_step = engine, on_step
        self._lanes: dict[int, _Lane] = {}

    def load(self) -> tuple[int, int]:
        """How many sources are running, and how many are waiting."""
        loads = [lane.load() for lane in self._lanes.values()]
        return sum(running for running, _ in loads), sum(waiting for _, waiting in loads)

    def submit(self, tasks: Sequence[Task]) -> None:
        """The tasks share one width."""
        for task in tasks:
            if not task.job.requests:  # a blank document
                task.finish_one()
            for request in task.job.requests:
                request.owner = task
        if requests := [request for task in tasks for request in task.job.requests]:
            width = requests[0].settings.width
            if width not in self._lanes:
                self._lanes[width] = _Lane(self._engine, width, self._on_step)
            self._lanes[width].add(sorted(requests, key=lambda request: -len(request.source)))

    def cancel(self, tasks: Sequence[Task]) -> None:
        """Waiting sources go now, and running ones after their current step."""
        if unfinished := [task for task in tasks if not task.is_over]:
            for task in unfinished:
                task.is_over = True
            for lane in self._lanes.values():
                lane.drop_cancelled()

    def close(self) -> None:
        """Cancel what is left, and wait for the workers."""
        for lane in self._lanes.values():
            lane.close()


class _Lane:
    """The requests of one width, and the team of workers that takes from them."""

    def __init__(self, engine: Engine, width: int, on_step: OnStep) -> None:
        self.engine, self.width, self.on_step = engine, width, on_step
        self._changed = threading.Condition()  # guards the fields below
        self._waiting: deque[Request] = deque()
        self._lengths: dict[Request, int] = {}  # of the waiting and the running
        self._team: list[_Worker] = []  # any other worker only drains its batch
        self._started: list[_Worker] = []

    def load(self) -> tuple[int, int]:
        with self._changed:
            return len(self._lengths) - len(self._waiting), len(self._waiting)

    def add(self, requests: list[Request]) -> None:
        with self._changed:
            self._waiting.extend(requests)
            self._lengths.update((request, len(request.source)) for request in requests)
            self._staff()
            self._changed.notify_all()

    def drop_cancelled(self) -> None:
        with self._changed:
            self.release([request for request in self._waiting if request.owner.is_over])
            self._waiting = deque(request for request in self._waiting if request in self._lengths)

    def release(self, requests: Iterable[Request]) -> None:
        with self._changed:
            for request in requests:
                del self._lengths[request]
                request.owner = None  # breaks a cycle, so that memory is freed at once

    def wait_for_work(self, worker: _Worker) -> bool:
        """False tells the worker to leave, which frees its batch's buffers."""
        with self._changed:
            while worker in self._team and not self._waiting:
                if not self._changed.wait(_IDLE_SECONDS) and not self._lengths:
                    self._team = []
            return worker in self._team

    def take(self, worker: _Worker, scheduler: Scheduler | None) -> list[Request]:
        """The worker's even share, as far as its batch has room. With no batch, the first request."""
        with self._changed:
            if not self._waiting or worker not in self._team:
                return []
            if scheduler is None:
                return [self._waiting.popleft()]
            share = math.ceil(len(self._lengths) / len(self._team)) - len(scheduler)
            return scheduler.take(self._waiting, share) if share > 0 else []

    def close(self) -> None:
        with self._changed:
            for request in self._lengths:
                request.owner.is_over = True
            self._team = []
            self._changed.notify_all()
        for worker in self._started:
            worker.join()

    def _staff(self) -> None:
        """One worker with all the cores answers soonest, and several with a share each get most done."""
        lengths = list(self._lengths.values())
        # Some clients are always between requests, so the load is rounded up. A team is kept down to a
        # lower load than it is formed at, because changing over runs two sets of batches for a while.
        expected = lengths * 2 if len(self._team) > 1 else lengths + lengths[: len(lengths) // 3]
        size = max(1, self.engine.workers(expected, self.width))
        if size != len(self._team):
            self._team = [_Worker(self, size) for _ in range(size)]
            self._started = [worker for worker in self._started if worker.is_alive()] + self._team
            for worker in self._team:
                worker.start()


class _Worker(threading.Thread):
    def __init__(self, lane: _Lane, team_size: int) -> None:
        super().__init__(name="seq2onnx-server", daemon=True)
        self._lane, self._team_size = lane, team_size
        self._scheduler: Scheduler | None = None
        self._held: list[Request] = []

    def run(self) -> None:
        while self._lane.wait_for_work(self):
            try:
                self._run_batch()
            except Exception:
                _log.exception("A batch failed, so its inputs are run again one at a time.")
                # With nothing held, the batch could not even be opened. The queue must still move.
                for request in self._held or self._lane.take(self, None):
                    self._run_alone(request)
        self._scheduler = None

    def _open(self) -> Scheduler:
        if self._scheduler is None:
            self._scheduler = Scheduler(self._lane.engine, self._lane.width, self._team_size)
        return self._scheduler

    def _run_batch(self) -> None:
        scheduler, steps = self._open(), 0
        while True:
            if len(self._held) < _BUSY_SOURCES or steps >= _STEPS_BETWEEN_ADMISSIONS:
                taken = self._lane.take(self, scheduler)
                self._held += taken
                scheduler.admit(taken)
                steps = 0 if taken else steps
            if not self._held:
                return
            self._step(scheduler)
            steps += 1

    def _run_alone(self, request: Request) -> None:
        self._held, self._scheduler, request.outputs = [request], None, None
        try:
            scheduler = self._open()
            scheduler.add(request)
            while self._held:
                self._step(scheduler)
        except Exception as error:
            _log.exception("An input failed.")
            request.owner.fail(error)
            self._lane.release([request])
            self._held, self._scheduler = [], None

    def _step(self, scheduler: Scheduler) -> None:
        self._lane.on_step(len(self._held))
        scheduler.step()
        for request in list(self._held):
            task: Task = request.owner
            if not task.is_over:
                report = task.advance if request.outputs is None else task.finish_one
                report()
            if task.is_over or request.outputs is not None:
                if request.outputs is None:
                    scheduler.cancel(request)
                self._held.remove(request)
                self._lane.release([request])

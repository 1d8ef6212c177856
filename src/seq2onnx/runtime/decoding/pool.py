"""Queues requests for a team of worker threads, each of which drives a scheduler."""

from __future__ import annotations

import atexit
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count, islice

from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.scheduler import Scheduler
from seq2onnx.runtime.protocol import Engine

OnStep = Callable[[Scheduler, list[Request]], None]  # a worker's batch, and the requests that just left it
OnFailure = Callable[[Request, BaseException], None]

_IDLE_SECONDS = 2.0
# A prefill stalls a batch, and costs less per source for several. So a busy batch admits every few steps.
_BUSY_SOURCES, _STEPS_BETWEEN_PREFILLS = 8, 3
_ENOUGH_FOR_ANY_TEAM = 1024  # requests


class Pool:
    """A pool of threads that decodes queued requests of one beam size, and calls back from those threads.

    Submissions take turns: each has one request admitted before any has its next.

    A pool that `is_shared` waits for more submissions. The requests of a batch that fails there are run again
    one at a time, and only those that fail alone go to `on_failure`. In any other pool the first failure
    stops every worker.
    """

    def __init__(
        self,
        engine: Engine,
        beam_size: int,
        on_step: OnStep,
        on_failure: OnFailure = lambda request, error: None,
        is_shared: bool = False,
    ) -> None:
        self._engine, self._beam_size, self._is_shared = engine, beam_size, is_shared
        self._on_step, self._on_failure = on_step, on_failure
        self.reset()

    def reset(self) -> None:
        """Forget all work and all threads, as the child of a fork must."""
        self._changed = threading.Condition()  # guards the fields below
        self._waiting: deque[Request] = deque()
        self._unfinished: dict[Request, int] = {}  # the waiting and the running, each with its turn
        self._turn = 0  # that of the last request admitted
        self._team: list[_Worker] = []  # any other worker only finishes its batch
        self._threads: list[threading.Thread] = []
        self._is_tidy = True  # whether the waiting are in turn, and none of them is cancelled
        self._error: BaseException | None = None

    def run(self, requests: Sequence[Request]) -> Iterator[None]:
        """Decode these requests and close. The calling thread is a worker too, and yields after its steps."""
        try:
            with self._changed:
                own, *others = self._enqueue(requests)
                self._start(others)
            yield from self._work(own)
            self._join()
        finally:
            self.close()
        if self._error:
            raise self._error

    def submit(self, requests: Sequence[Request]) -> None:
        """Decode these requests in the background."""
        _IN_BACKGROUND.add(self)
        with self._changed:
            self._start(self._enqueue(requests))
            self._changed.notify_all()

    def cancel(self, requests: Iterable[Request]) -> None:
        """Cancel requests. Waiting ones never start, and running ones leave after their next step."""
        with self._changed:
            for request in filter(self._unfinished.__contains__, requests):
                request.cancelled, self._is_tidy = True, False

    def close(self) -> None:
        """Cancel what is left, and wait for the workers."""
        with self._changed:
            self.cancel(self._unfinished)
            self._tidy()
            self._team = []
            self._changed.notify_all()
        self._join()

    def load(self) -> tuple[int, int]:
        """Count the requests that are running, and those that are waiting."""
        with self._changed:
            self._tidy()
            return len(self._unfinished) - len(self._waiting), len(self._waiting)

    def _tidy(self) -> None:
        """Drop cancelled requests from the queue and sort it, once for however many calls came or left."""
        if not self._is_tidy:
            self._release([request for request in self._waiting if request.cancelled])
            kept = (request for request in self._waiting if not request.cancelled)
            self._waiting, self._is_tidy = deque(sorted(kept, key=self._unfinished.__getitem__)), True

    def _enqueue(self, requests: Sequence[Request]) -> list[_Worker]:
        """Queue requests, and return a new team of workers if the load now needs one of another size."""
        load = islice(chain(self._unfinished, requests), _ENOUGH_FOR_ANY_TEAM)
        lengths = [len(request.source) for request in load]
        if self._is_shared:
            # Some clients are always between requests, so the load is rounded up. A team is kept down to a
            # lower load than it is formed at, because changing over runs two sets of batches for a while.
            lengths += lengths if len(self._team) > 1 else lengths[: len(lengths) // 3]
        size = max(1, min(self._engine.workers(lengths, self._beam_size), len(lengths)))
        # Longest first, so that neighbours pad little and no batch ends on one long straggler. There is
        # one such run for each worker, so that even a single batchful is split evenly.
        ordered = sorted(requests, key=lambda request: -len(request.source))
        self._queue([request for first in range(size) for request in ordered[first::size]])
        if size == len(self._team):
            return []
        self._team = [_Worker() for _ in range(size)]
        return self._team

    def _queue(self, requests: list[Request]) -> None:
        turns, first = self._unfinished, self._turn + 1
        turns.update(zip(requests, count(first)))
        if self._waiting and turns[self._waiting[-1]] > first:
            self._is_tidy = False
        self._waiting += requests

    def _start(self, workers: list[_Worker]) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for worker in workers:
            thread = threading.Thread(None, self._work_in_thread, "seq2onnx-worker", [worker], daemon=True)
            thread.start()
            self._threads.append(thread)

    def _join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _work_in_thread(self, worker: _Worker) -> None:
        try:
            deque(self._work(worker), maxlen=0)
        except BaseException as error:
            with self._changed:
                failed = list(self._unfinished)
                self.cancel(failed)
                self._release(list(worker.held))
                self._error, self._team = self._error or error, []
            for request in failed:
                self._on_failure(request, error)

    def _work(self, worker: _Worker) -> Iterator[None]:
        while True:
            try:
                yield from self._drain(worker)
            except Exception:
                if not self._is_shared:
                    raise
                self._isolate(worker)
            if not self._wait_for_work(worker):
                return

    def _drain(self, worker: _Worker, alone: Request | None = None) -> Iterator[None]:
        if worker.scheduler is None:
            worker.scheduler = Scheduler(self._engine, self._beam_size)
        scheduler, steps = worker.scheduler, 0
        left: list[Request] = []
        scheduler.prefill([alone] if alone else [])
        while True:
            if self._is_shared:
                is_due = len(scheduler) < _BUSY_SOURCES or steps >= _STEPS_BETWEEN_PREFILLS
            else:  # only a request that leaves makes room
                is_due = bool(left) or not len(scheduler)
            if is_due and not alone and (taken := self._take(worker, scheduler)):
                worker.held.update(taken)
                scheduler.prefill(taken)
                steps = 0
            if not len(scheduler):
                return
            left = scheduler.step()
            self._on_step(scheduler, left)
            if left:
                worker.held.difference_update(left)
                self._release(left)
            steps += 1
            yield

    def _take(self, worker: _Worker, scheduler: Scheduler) -> list[Request]:
        """Take a worker's even share of the waiting requests, as far as its batch has room."""
        with self._changed:
            self._tidy()
            if not self._waiting or worker not in self._team:
                return []
            share = math.ceil(len(self._unfinished) / len(self._team)) - len(scheduler)
            taken = scheduler.take(self._waiting, share) if share > 0 else []
            if taken:
                self._turn = self._unfinished[taken[-1]]
            return taken

    def _isolate(self, worker: _Worker) -> None:
        with self._changed:
            # With nothing held, the batch could not even be opened. The queue must still move.
            suspects = list(worker.held) or ([self._waiting.popleft()] if self._waiting else [])
        for request in suspects:
            worker.scheduler, request.outputs = None, None
            try:
                deque(self._drain(worker, request), maxlen=0)
            except Exception as error:
                self._on_failure(request, error)
                self._release([request])
        worker.scheduler, worker.held = None, set()

    def _wait_for_work(self, worker: _Worker) -> bool:
        """Wait for a request. Return False if the worker should leave, which frees its buffers."""
        with self._changed:
            while self._is_shared and worker in self._team and not self._waiting:
                if not self._changed.wait(_IDLE_SECONDS) and not self._unfinished:
                    self._team = []
            return worker in self._team and bool(self._waiting)

    def _release(self, requests: list[Request]) -> None:
        with self._changed:
            for request in requests:
                self._unfinished.pop(request, None)


class _Worker:
    """One thread's scheduler, and the requests that it has taken from the queue."""

    def __init__(self) -> None:
        self.scheduler: Scheduler | None = None
        self.held: set[Request] = set()


_IN_BACKGROUND: weakref.WeakSet[Pool] = weakref.WeakSet()


def _for_each_pool(method: Callable[[Pool], None]) -> None:
    for pool in list(_IN_BACKGROUND):
        method(pool)


# A worker that is still inside an engine when the interpreter ends can crash the process.
atexit.register(_for_each_pool, Pool.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _for_each_pool(Pool.reset))

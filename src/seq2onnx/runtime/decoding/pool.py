"""Runs a known list of requests to the end, on as many threads as the engine asks for."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence

from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.scheduler import Scheduler
from seq2onnx.runtime.protocol import Engine


def run_requests(engine: Engine, requests: Sequence[Request], on_finish: Callable[[Request], None]) -> None:
    """Decode requests of one width. `on_finish` is called from any worker, but never from two at once."""
    if not requests:
        return
    # Longest first: neighbours pad little, and the batch does not end on one long straggler.
    ordered = sorted(requests, key=lambda request: -len(request.source))
    width = ordered[0].settings.width
    wanted = engine.workers([len(request.source) for request in ordered], width)
    _Pool(engine, ordered, max(1, min(wanted, len(ordered))), on_finish).run()


class _Pool:
    """The queue is dealt into a lane per worker, so that even one batchful is split evenly by length.

    A worker whose lane is empty takes from the longest one.
    """

    def __init__(
        self, engine: Engine, requests: list[Request], workers: int, on_finish: Callable[[Request], None]
    ) -> None:
        self._engine = engine
        self._width = requests[0].settings.width
        self._lanes = [deque(requests[worker::workers]) for worker in range(workers)]
        self._on_finish = on_finish
        self._queue_lock = threading.Lock()
        self._finish_lock = threading.Lock()
        self._errors: list[BaseException] = []  # any entry stops every worker at its next step

    def run(self) -> None:
        threads = []
        try:
            for lane in self._lanes[1:]:
                thread = threading.Thread(target=self._work_in_thread, args=(lane,), name="seq2onnx-worker")
                thread.start()
                threads.append(thread)
            self._work(self._lanes[0])
            for thread in threads:
                thread.join()
        except BaseException as error:
            self._errors.append(error)
            for thread in threads:
                thread.join()
            raise
        if self._errors:
            raise self._errors[0]

    def _work_in_thread(self, lane: deque[Request]) -> None:
        try:
            self._work(lane)
        except BaseException as error:
            self._errors.append(error)

    def _work(self, lane: deque[Request]) -> None:
        scheduler = Scheduler(self._engine, self._width, len(self._lanes))
        while not self._errors:
            if any(self._lanes):
                scheduler.admit(self._take(scheduler, lane))
            if not len(scheduler):
                return
            for request in scheduler.step():
                with self._finish_lock:
                    self._on_finish(request)

    def _take(self, scheduler: Scheduler, lane: deque[Request]) -> list[Request]:
        with self._queue_lock:
            if lane:
                return scheduler.take(lane)
            longest = max(self._lanes, key=len)
            return scheduler.take(longest, (len(longest) + 1) // 2) if longest else []

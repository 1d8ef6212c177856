"""Continuous batching: requests join a batch when it has room and leave it when they finish."""

from __future__ import annotations

from collections import deque
from itertools import islice

import numpy as np

from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.search import Search, start_search
from seq2onnx.runtime.decoding.step import Step
from seq2onnx.runtime.protocol import Batch, Engine

WINDOW = 256  # how many waiting sources an engine is shown at once


class Scheduler:
    """Runs requests of one beam size, with any mix of options, on one thread.

    After `step` raises, the batch is in an unknown state: fail `requests()` and open a new scheduler.
    """

    def __init__(self, engine: Engine, beam_size: int) -> None:
        self._beam_size = beam_size
        self._batch = engine.open(beam_size)
        self._searches: list[Search] = []  # in the order of the batch's sources

    def __len__(self) -> int:
        return len(self._searches)

    def requests(self) -> list[Request]:
        return [search.request for search in self._searches]

    def take(self, queue: deque[Request], most: int = WINDOW) -> list[Request]:
        """Pop as many requests as the batch has room for. They must go to `prefill` next."""
        count = self._batch.room([len(request.source) for request in islice(queue, min(most, WINDOW))])
        return [queue.popleft() for _ in range(count)]

    def prefill(self, requests: list[Request]) -> None:
        for request in requests:
            search = start_search(request)
            request.peek = search.settled
            self._searches.append(search)
        if requests:
            self._batch.add([request.source for request in requests])

    def step(self) -> list[Request]:
        """Move every request on, and return those that left: the finished and the cancelled."""
        searches, step = self._searches, Step(self._beam_size, len(self._searches))
        for index, search in enumerate(searches):
            search.plan(step, index * self._beam_size)
        step.process(self._batch.step(step.input_ids(), step.need()))
        for index, search in enumerate(searches):
            search.advance(step, index * self._beam_size)
        if step.forks:
            self._batch.fork(*np.array(step.forks, np.int64).T.copy())
        if step.rejected:
            self._batch.rewind(step.rejected)

        left = [index for index, search in enumerate(searches) if search.outputs or search.request.cancelled]
        for index in left:
            searches[index].request.outputs = searches[index].outputs or None
            searches[index].request.peek = None
        if left:
            self._searches = [searches[index] for index in drop_sources(self._batch, len(searches), left)]
        return [searches[index].request for index in left]


def drop_sources(batch: Batch, size: int, dropped: list[int]) -> list[int]:
    """Drop sources, given in rising order, by moving the last ones into the gaps. Returns the new order."""
    order = list(range(size))
    for index in reversed(dropped):
        order[index] = order[-1]
        order.pop()
    batch.keep(np.array(order, np.int64))
    return order

"""Continuous batching: requests join a batch when it has room and leave it when they finish."""

from __future__ import annotations

from collections import deque
from itertools import islice

import numpy as np

from seq2onnx.runtime.decoding.beams import Beams, Fork
from seq2onnx.runtime.decoding.candidates import best_candidates
from seq2onnx.runtime.decoding.greedy import Path, Samples
from seq2onnx.runtime.decoding.lookup import LookupPath
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.step import Step
from seq2onnx.runtime.protocol import Batch, Engine

Search = Path | Samples | Beams

WINDOW = 256  # how many waiting sources an engine is shown at once


class Scheduler:
    """Runs requests of one width, with any mix of options, on one thread.

    After `step` raises, the batch is in an unknown state: fail `requests()` and open a new scheduler.
    """

    def __init__(self, engine: Engine, width: int, workers: int = 1) -> None:
        self.width = width
        self._vocabulary = engine.limits.target_vocabulary
        self._batch = engine.open(width, workers)
        self._waiting: deque[Request] = deque()
        self._searches: list[Search] = []  # in the order of the batch's sources

    def __len__(self) -> int:
        """How many requests are running or waiting."""
        return len(self._searches) + len(self._waiting)

    def requests(self) -> list[Request]:
        return [search.request for search in self._searches] + list(self._waiting)

    def add(self, request: Request) -> None:
        if request.settings.width != self.width:
            raise ValueError(f"A request of width {request.settings.width} in a batch of width {self.width}.")
        self._waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Drop a running or waiting request. Any other is ignored."""
        running = [index for index, search in enumerate(self._searches) if search.request is request]
        if running:
            self._remove(running)
        elif request in self._waiting:
            self._waiting.remove(request)

    def step(self) -> list[Request]:
        """Admit what fits, move every running request on, and return those that finished."""
        if self._waiting:
            self.admit(self.take(self._waiting))
        searches = self._searches
        if not searches:
            return []
        if len(searches) == 1 and isinstance(searches[0], LookupPath):
            searches[0].step_alone(self._batch, self._vocabulary)
        else:
            self._step_together()
        done = [index for index, search in enumerate(searches) if search.outputs]
        if not done:
            return []
        for index in done:
            searches[index].request.outputs = searches[index].outputs
        self._remove(done)
        return [searches[index].request for index in done]

    def take(self, queue: deque[Request], most: int = WINDOW) -> list[Request]:
        """Pop as many requests as the batch has room for. They must go to `admit` next."""
        count = self._batch.room([len(request.source) for request in islice(queue, min(most, WINDOW))])
        return [queue.popleft() for _ in range(count)]

    def admit(self, requests: list[Request]) -> None:
        if not requests:
            return
        for request in requests:
            search = _start_search(request)
            request.peek = search.settled
            self._searches.append(search)
        self._batch.add([request.source for request in requests])

    def _step_together(self) -> None:
        step, width = Step(), self.width
        for index, search in enumerate(self._searches):
            search.plan(step, index * width)
        step.run(self._batch)
        if width == 1:
            self._advance_single_rows(step)
        else:
            self._advance_groups(step)

    def _advance_single_rows(self, step: Step) -> None:
        best = step.logits.argmax(axis=1).tolist()
        for row, search in enumerate(self._searches):
            if isinstance(search, Path):
                search.advance(step, row, best[row])
            elif isinstance(search, Samples):
                search.advance(step, row)

    def _advance_groups(self, step: Step) -> None:
        searches, width = self._searches, self.width
        count = max((s.candidate_count for s in searches if isinstance(s, Beams)), default=0)
        if count:
            scores = [s.scores if isinstance(s, Beams) else [0.0] * width for s in searches]
            best = best_candidates(step.logits, step.log_norm, np.array(scores, np.float32), count)
        forks: list[Fork] = []
        for index, search in enumerate(searches):
            if isinstance(search, Beams):
                forks += search.advance(step, index * width, best[index])
            elif isinstance(search, Samples):
                search.advance(step, index * width)
        if forks:
            rows, parents, shared = np.array(forks, np.int64).T.copy()
            self._batch.fork(rows, parents, shared)

    def _remove(self, indices: list[int]) -> None:
        for index in indices:
            self._searches[index].request.peek = None
        order = drop_sources(self._batch, len(self._searches), indices)
        self._searches = [self._searches[index] for index in order]


def drop_sources(batch: Batch, size: int, dropped: list[int]) -> list[int]:
    """Drop sources, given in rising order, by moving the last ones into the gaps. Returns the new order."""
    order = list(range(size))
    for index in reversed(dropped):
        order[index] = order[-1]
        order.pop()
    batch.keep(np.array(order, np.int64))
    return order


def _start_search(request: Request) -> Search:
    options = request.settings.options
    if options.num_beams > 1:
        return Beams(request)
    if options.do_sample:
        return Samples(request)
    return LookupPath(request) if options.prompt_lookup_num_tokens else Path(request)

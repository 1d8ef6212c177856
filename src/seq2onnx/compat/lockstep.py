"""Calls a logits processor once a step with the whole batch, as Transformers does and many rely on.

The scheduler calls one for a single input, and lets inputs come and go. So here each input is decoded alone
in a thread, which pauses at every step. Only one thread runs at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np

from seq2onnx.compat.tensors import Array

Rows = tuple[Array, Array]  # input ids [rows, length] and scores [rows, vocabulary]
Processor = Callable[[Array, Array], Array]


class Lockstep:
    """Decodes several inputs step by step together, so that one processor sees all their rows at once."""

    def __init__(self, processor: Processor, inputs: int, pad_id: int) -> None:
        self._processor, self._pad_id = processor, pad_id
        self._paused: SimpleQueue[Rows | None] = SimpleQueue()  # None: the running input has ended
        self._answers: list[SimpleQueue[Array | None]] = [SimpleQueue() for _ in range(inputs)]

    def process(self, index: int, input_ids: Array, scores: Array) -> Array:
        """Serve as one input's logits processor: pause until the whole batch has been processed."""
        self._paused.put((input_ids, scores))
        if (processed := self._answers[index].get()) is None:
            raise CancelledError
        return processed

    def run(self, decodes: Sequence[Callable[[], None]]) -> None:
        """Run each input's decoding function in a thread, step by step together, until all have ended."""
        with ThreadPoolExecutor(len(decodes), "seq2onnx-lockstep") as threads:
            futures: list[Future[None]] = []
            running: dict[int, Rows] = {}

            def wait_for(index: int) -> None:
                if rows := self._paused.get():
                    running[index] = rows
                else:
                    running.pop(index, None)
                    futures[index].result()

            try:
                for index, decode in enumerate(decodes):
                    futures.append(threads.submit(decode))
                    futures[index].add_done_callback(lambda _: self._paused.put(None))
                    wait_for(index)
                input_ids = None
                while running:
                    input_ids, scores = self._whole_batch(running, input_ids)
                    processed = self._processor(*(np.concatenate(each) for each in (input_ids, scores)))
                    for index in list(running):
                        self._answers[index].put(processed.reshape(scores.shape)[index])
                        wait_for(index)
            finally:
                for answers in self._answers:
                    answers.put(None)

    def _whole_batch(self, running: dict[int, Rows], earlier_ids: Array | None) -> Rows:
        """Stack the ids and the scores of all inputs, each as [inputs, rows, ...].

        An input that has ended is padded, and its scores are zeros.
        """
        any_ids, any_scores = next(iter(running.values()))
        input_ids = np.full((len(self._answers), *any_ids.shape), self._pad_id, np.int64)
        scores = np.zeros((len(self._answers), *any_scores.shape), np.float32)
        if earlier_ids is not None:
            input_ids[..., :-1] = earlier_ids
        for index, rows in running.items():
            input_ids[index], scores[index] = rows
        return input_ids, scores

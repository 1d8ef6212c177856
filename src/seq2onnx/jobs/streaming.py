"""Generates for an endless run of lines: in order, each as soon as possible, and in bounded memory."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from seq2onnx.errors import InputError, Seq2OnnxError
from seq2onnx.jobs.lines import Line
from seq2onnx.results import Result
from seq2onnx.runtime.batcher import Task
from seq2onnx.runtime.calls import Window, decode_in_order
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.notices import Notice
from seq2onnx.runtime.runner import Runner

GenerateBatch = Callable[[list[str]], list[Result]]


@dataclass(frozen=True)
class Answer:
    """The result for one input line, or the reason that it has none."""

    line: int
    result: Result | None
    problem: str | None = None  # why there is no result
    notices: Sequence[Notice] = ()


class LineStream:
    """Reads input lines on a background thread, and yields the model's output for each in input order.

    It starts to read at once, so that lines gather while the model loads.
    """

    def __init__(self, lines: Iterator[Line]) -> None:
        self._changed = threading.Event()  # a line has arrived or has its output, or the input has ended
        self._taken = threading.Condition()  # guards the fields below
        self._arrived = Window[Line]()
        self._has_ended = False
        self._read_error: Exception | None = None
        # A daemon, because nothing can interrupt a read.
        threading.Thread(None, self._read, "seq2onnx-reader", [lines], daemon=True).start()

    def answers(self, runner: Runner, settings: DecodingSettings) -> Generator[list[Answer], None, None]:
        """Generate for the input lines with continuous batching, and yield lists of results when ready."""
        unanswered: deque[Line] = deque()

        def texts() -> Iterator[list[str]]:
            for lines in self._batches():
                unanswered.extend(lines)
                yield _texts(lines)

        batches = runner.batches(texts(), settings)
        with closing(decode_in_order(runner.batcher, batches, self._changed)) as ended:
            for tasks in ended:
                yield [_answer(unanswered.popleft(), task, runner) for task in tasks]

    def batch_answers(self, generate: GenerateBatch) -> Generator[list[Answer], None, None]:
        """Generate for the input lines batch by batch, for a model whose whole search is one ONNX graph."""
        return (_answer_batch(lines, generate) for lines in self.arrivals())

    def arrivals(self) -> Iterator[list[Line]]:
        """Yield the lines that have arrived, as soon as there are any."""
        for lines in self._batches():
            if lines:
                yield lines
            else:
                self._changed.wait()
                self._changed.clear()

    def _batches(self) -> Iterator[list[Line]]:
        """Yield the lines that have arrived, which may be none, until the input ends or fails."""
        while True:
            with self._taken:
                lines, self._arrived = list(self._arrived.items), Window()
                self._taken.notify()
                if self._has_ended and not lines:
                    break
            yield lines
        if self._read_error:
            raise self._read_error

    def _read(self, lines: Iterator[Line]) -> None:
        try:
            for line in lines:
                with self._taken:
                    self._arrived.push(line, len(line.text))
                    self._changed.set()
                    self._taken.wait_for(lambda: not self._arrived.is_full)
        except Exception as error:
            self._read_error = error
        with self._taken:
            self._has_ended = True
            self._changed.set()


def _texts(lines: list[Line]) -> list[str]:
    return ["" if line.problem else line.text for line in lines]


def _answer(line: Line, task: Task, runner: Runner) -> Answer:
    group, error = task.group, task.error or task.group.error
    if isinstance(error, MemoryError):
        return Answer(line.number, None, "It needs more memory than there is. Split it.")
    if error and not isinstance(error, Seq2OnnxError):
        raise error
    if line.problem or error:
        return Answer(line.number, None, line.problem or str(error))
    return Answer(line.number, runner.result(group), notices=group.notices + runner.output_notices(group))


def _answer_batch(lines: list[Line], generate: GenerateBatch) -> list[Answer]:
    """Generate for a batch of lines. One bad line fails a batch, so it is halved until that line is alone."""
    try:
        results = generate(_texts(lines))
    except InputError as error:
        if half := len(lines) // 2:
            return _answer_batch(lines[:half], generate) + _answer_batch(lines[half:], generate)
        return [Answer(lines[0].number, None, str(error))]
    return [
        Answer(line.number, None if line.problem else result, line.problem)
        for line, result in zip(lines, results, strict=True)
    ]

"""Generates for an endless run of lines: in order, each as soon as possible, and in bounded memory."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field

from seq2onnx.errors import InputError, Seq2OnnxError
from seq2onnx.jobs.lines import Line
from seq2onnx.results import Result
from seq2onnx.runtime.decoding.pool import Pool
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.scheduler import Scheduler
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.groups import RequestGroup
from seq2onnx.runtime.notices import Notice
from seq2onnx.runtime.runner import Runner

# The most that is read ahead, and the most that is unanswered when more is taken on. It is several batches,
# so that a fast producer's lines can be sorted by length.
WINDOW_LINES, _WINDOW_CHARACTERS = 512, 100_000

GenerateBatch = Callable[[list[str]], list[Result]]


@dataclass(frozen=True)
class Answer:
    """The result for one input line, or the reason that it has none."""

    line: int
    result: Result | None
    problem: str | None = None  # why there is no result
    notices: Sequence[Notice] = ()


@dataclass(eq=False)
class _Task:
    """One input line that awaits its generated output, with its decoding requests or its error."""

    line: Line
    group: RequestGroup | None = None
    error: Exception | None = None
    unfinished: int = 0  # requests


@dataclass
class _Window:
    """A queue of input lines, bounded by both their number and their total characters."""

    tasks: deque[_Task] = field(default_factory=deque)
    characters: int = 0

    @property
    def is_full(self) -> bool:
        return len(self.tasks) >= WINDOW_LINES or self.characters >= _WINDOW_CHARACTERS

    def push(self, task: _Task) -> None:
        self.tasks.append(task)
        self.characters += len(task.line.text)

    def pop(self) -> _Task:
        self.characters -= len(self.tasks[0].line.text)
        return self.tasks.popleft()


class LineStream:
    """Reads input lines on a background thread, and yields the model's output for each in input order.

    It starts to read at once, so that lines gather while the model loads.
    """

    def __init__(self, lines: Iterator[Line]) -> None:
        self._changed = threading.Condition()  # guards the fields below, and those of each task
        self._arrived, self._running = _Window(), _Window()
        self._task_of: dict[Request, _Task] = {}  # for the requests that are being decoded
        self._has_ended = False
        self._read_error: Exception | None = None
        # A daemon, because nothing can interrupt a read.
        threading.Thread(None, self._read, "seq2onnx-reader", [lines], daemon=True).start()

    def answers(self, runner: Runner, settings: DecodingSettings) -> Generator[list[Answer], None, None]:
        """Generate for the input lines with continuous batching, and yield lists of results when ready."""
        pool = Pool(runner.engine, settings.beam_size, self._count, self._fail, is_shared=True)
        try:
            for finished, new in self._rounds():
                if finished:
                    yield [_answer(task, runner) for task in finished]
                if task_of := _prepare(new, runner, settings):
                    self._task_of.update(task_of)
                    pool.submit(list(task_of))
        finally:
            pool.close()

    def batch_answers(self, generate: GenerateBatch) -> Generator[list[Answer], None, None]:
        """Generate for the input lines batch by batch, for a model whose whole search is one ONNX graph."""
        for _, new in self._rounds():
            if new:
                yield _answer_batch([task.line for task in new], generate)

    def _rounds(self) -> Iterator[tuple[list[_Task], list[_Task]]]:
        """Yield the lines just finished and those just read until input ends, then raise any read error."""
        yield from iter(self._wait, ([], []))
        if self._read_error:
            raise self._read_error

    def _wait(self) -> tuple[list[_Task], list[_Task]]:
        """Block until input lines finish or arrive, and return both lists. At the end both are empty."""
        finished, new, running = list[_Task](), list[_Task](), self._running
        with self._changed:
            while True:
                while running.tasks and not running.tasks[0].unfinished:
                    finished.append(running.pop())
                if self._arrived.tasks and not running.is_full:
                    new, self._arrived = list(self._arrived.tasks), _Window()
                    for task in new:
                        running.push(task)
                    self._changed.notify_all()
                if finished or new or (self._has_ended and not running.tasks):
                    return finished, new
                self._changed.wait()

    def _read(self, lines: Iterator[Line]) -> None:
        try:
            for line in lines:
                with self._changed:
                    self._arrived.push(_Task(line))
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: not self._arrived.is_full)
        except Exception as error:
            self._read_error = error
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _count(self, _: Scheduler | None, left: list[Request]) -> None:
        with self._changed:
            for request in left:
                self._task_of.pop(request).unfinished -= 1
            if left and self._running.tasks and not self._running.tasks[0].unfinished:
                self._changed.notify_all()

    def _fail(self, request: Request, error: Exception) -> None:
        self._task_of[request].error = error
        self._count(None, [request])


def _prepare(tasks: list[_Task], runner: Runner, settings: DecodingSettings) -> dict[Request, _Task]:
    """Tokenize input lines into decoding requests, and map each request to the line that it came from."""
    task_of: dict[Request, _Task] = {}
    texts = ["" if task.line.problem else task.line.text for task in tasks]
    for task, group in zip(tasks, runner.groups(texts, settings), strict=True):
        if task.line.problem:
            task.error = InputError(task.line.problem)
        elif isinstance(group, InputError):
            task.error = group
        else:
            task.group, task.unfinished = group, len(group.requests)
            task_of |= dict.fromkeys(group.requests, task)
    return task_of


def _answer(task: _Task, runner: Runner) -> Answer:
    if task.group and not task.error:
        notices = task.group.notices + runner.output_notices(task.group)
        return Answer(task.line.number, runner.result(task.group), notices=notices)
    if isinstance(task.error, MemoryError):
        return Answer(task.line.number, None, "It needs more memory than there is. Split it.")
    if task.error and not isinstance(task.error, Seq2OnnxError):
        raise task.error
    return Answer(task.line.number, None, str(task.error))


def _answer_batch(lines: list[Line], generate: GenerateBatch) -> list[Answer]:
    """Generate for a batch of lines. One bad line fails a batch, so it is halved until that line is alone."""
    try:
        results = generate(["" if line.problem else line.text for line in lines])
    except InputError as error:
        if half := len(lines) // 2:
            return _answer_batch(lines[:half], generate) + _answer_batch(lines[half:], generate)
        return [Answer(lines[0].number, None, str(error))]
    return [
        Answer(line.number, None if line.problem else result, line.problem)
        for line, result in zip(lines, results, strict=True)
    ]

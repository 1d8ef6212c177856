"""Waits for inputs that a `Batcher` decodes: from a thread, from an event loop, or lazily and in order."""

import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from seq2onnx.runtime.batcher import Batcher, Task, cancel
from seq2onnx.runtime.groups import RequestGroup

T = TypeVar("T")
Read = Callable[[], str]  # gives a stream's new text, and is called on the thread that decodes it
News = str | Task  # a piece of a stream, or a task that has ended

# The most that is read ahead, and the most that is unanswered when more is taken on. It is several batches,
# so that the inputs can be sorted by length.
WINDOW_INPUTS, _WINDOW_SIZE = 512, 100_000
_READING_SECONDS = 0.05  # a slow source's inputs are not held back to fill a window


def follow(batcher: Batcher, groups: Sequence[RequestGroup], read: Read | None = None) -> Iterator[str]:
    """Decode inputs in the shared batches, and yield the pieces that `read` gives until all have ended."""
    inbox: SimpleQueue[News] = SimpleQueue()
    with _tasks(groups, inbox.put, read) as tasks:
        batcher.submit(tasks)
        for _ in tasks:
            while piece := _piece_in(inbox.get()):
                yield piece


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function on another thread, so that the event loop goes on."""
    import asyncio  # slow to import, unless a loop is running

    return await asyncio.to_thread(function, *arguments)


async def follow_async(
    batcher: Batcher, groups: Sequence[RequestGroup], read: Read | None = None
) -> AsyncGenerator[str, None]:
    """Do as `follow` does, without blocking the event loop."""
    import asyncio

    loop, inbox = asyncio.get_running_loop(), asyncio.Queue[News]()

    def post(news: News) -> None:
        with suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(inbox.put_nowait, news)

    with _tasks(groups, post, read) as tasks:
        await in_thread(batcher.submit, tasks)
        for _ in tasks:
            while piece := _piece_in(await inbox.get()):
                yield piece


async def decode_async(batcher: Batcher, groups: Sequence[RequestGroup]) -> None:
    """Decode inputs to their ends in the shared batches, without blocking the event loop."""
    async for _ in follow_async(batcher, groups):
        pass


@contextmanager
def _tasks(
    groups: Sequence[RequestGroup], post: Callable[[News], None], read: Read | None
) -> Iterator[list[Task]]:
    """Make a task for each input, and cancel them all if the caller stops waiting."""

    def post_piece() -> None:
        if read and (piece := read()):
            post(piece)

    tasks = [Task(group, post, post_piece) for group in groups]
    try:
        yield tasks
    except BaseException:
        cancel(tasks)
        raise


def _piece_in(news: News) -> str:
    """Return a stream's piece, or nothing for a task that has ended. Raise the error of one that failed."""
    if isinstance(news, Task) and news.error:
        raise news.error
    return news if isinstance(news, str) else ""


class Window(Generic[T]):
    """A queue of inputs that is bounded by their number, and by their size in characters or tokens."""

    def __init__(self) -> None:
        self.items: deque[T] = deque()
        self._sizes: deque[int] = deque()
        self._total = 0

    @property
    def is_full(self) -> bool:
        return len(self.items) >= WINDOW_INPUTS or self._total >= _WINDOW_SIZE

    def push(self, item: T, size: int) -> None:
        self.items.append(item)
        self._sizes.append(size)
        self._total += size

    def pop(self) -> T:
        self._total -= self._sizes.popleft()
        return self.items.popleft()


def read_ahead(items: Iterator[object]) -> Iterator[list[object]]:
    """Yield an iterator's items a window at a time. If it fails, the items before come first."""
    window, due = Window[object](), time.monotonic() + _READING_SECONDS
    try:
        for item in items:
            window.push(item, len(item) if isinstance(item, str | list) else 1)
            if window.is_full or time.monotonic() > due:
                yield list(window.items)
                window, due = Window(), time.monotonic() + _READING_SECONDS
    except Exception:
        yield from [list(window.items)] if window.items else []
        raise
    yield from [list(window.items)] if window.items else []


def decode_in_order(
    batcher: Batcher, batches: Iterable[Sequence[RequestGroup]], changed: threading.Event | None = None
) -> Generator[list[Task], None, None]:
    """Decode an endless run of inputs in bounded memory, and yield their ended tasks in order.

    An empty batch means that nothing has arrived: set `changed` when something does. If reading fails, the
    error is raised after the tasks before it.
    """
    running, failure, changed = Window[Task](), None, changed or threading.Event()
    source: Iterator[Sequence[RequestGroup]] | None = iter(batches)
    try:
        while source or running.items:
            changed.clear()
            tasks = []
            if source and not running.is_full:
                try:
                    tasks = [Task(group, lambda _: changed.set()) for group in next(source)]
                except StopIteration:
                    source = None
                except Exception as error:
                    source, failure = None, error
                for task in tasks:
                    running.push(task, task.group.input_tokens)
                batcher.submit(tasks)
            ended = []
            while running.items and running.items[0].is_over:
                ended.append(running.pop())
            if ended:
                yield ended
            elif not tasks and (source or running.items):
                changed.wait()
    finally:
        cancel(running.items)
    if failure:
        raise failure

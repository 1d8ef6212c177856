"""Prints messages and progress bars to standard error, which leaves standard output to results."""

from __future__ import annotations

import io
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from seq2onnx.errors import Seq2OnnxWarning, options_in, respell

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_QUIET_SECONDS = 0.5


def say(message: str) -> None:
    """Print a message to standard error."""
    print(message, file=sys.stderr, flush=True)


def flag_for(keyword: str) -> str:
    """Return the command-line flag for a Python keyword."""
    return "--label" if keyword == "labels" else "--" + keyword.replace("_", "-")


def with_flags(message: object) -> str:
    """Return a message's text, with a flag in place of each option's Python keyword."""
    return respell(message, {keyword: flag_for(keyword) for keyword in options_in(message)})


def warn(message: object, *_: object, **__: object) -> None:
    """Print a warning on one line. It takes the arguments of `warnings.showwarning`."""
    say("Warning: " + " ".join(with_flags(message).split()))


@contextmanager
def use_plain_output() -> Iterator[None]:
    """Print each warning as one line, and results in UTF-8 whatever the locale, inside this context."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    with warnings.catch_warnings():
        warnings.simplefilter("default", Seq2OnnxWarning)
        warnings.showwarning = warn
        yield


class ProgressBars(AbstractContextManager["ProgressBars"]):
    """A progress callback with a bar for each label. It draws only on a terminal, and only for slow work."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._display: Progress | None = None
        self._tasks: dict[str, TaskID] = {}

    def __exit__(self, *_: object) -> None:
        if self._display:
            self._display.stop()

    def __call__(self, label: str, done: int, total: int) -> None:
        if self._display is None:
            if not sys.stderr.isatty() or time.monotonic() - self._started < _QUIET_SECONDS:
                return
            self._display = _start_display()
        if label not in self._tasks:
            self._tasks[label] = self._display.add_task(label)
        # Work of one step has no fraction to show, so its bar pulses until it ends.
        self._display.update(self._tasks[label], completed=done, total=total if total > 1 or done else None)


def _start_display() -> Progress:
    from rich.console import Console
    from rich.progress import Progress

    display = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    display.start()
    return display

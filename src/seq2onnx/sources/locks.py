"""Provides a lock between processes, which the system frees however its holder ends."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def locked(path: Path, if_taken: Callable[[], None]) -> Iterator[None]:
    """Hold a lock file, and delete it afterwards. If it is taken, call `if_taken` and then wait for it."""
    lock = FileLock(path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        if_taken()
        lock.acquire()
    try:
        yield
    finally:
        # Safe while held: filelock tries again when the file that it locked has been deleted.
        with suppress(OSError):
            path.unlink()
        lock.release()

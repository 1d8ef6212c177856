"""A lock between processes, which the system frees however its holder ends."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def locked(path: Path, if_taken: Callable[[], None]) -> Iterator[None]:
    """Waits for another holder, unless `if_taken` raises. No file is left behind."""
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

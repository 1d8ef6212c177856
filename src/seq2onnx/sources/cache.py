"""Finds and prunes seq2onnx's cache folder, which several processes and releases may share."""

from __future__ import annotations

import atexit
import functools
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from seq2onnx.sources.disks import check_path

_UNUSED_SECONDS = 30 * 24 * 3600


def cache_folder() -> Path:
    """Return the cache folder: SEQ2ONNX_CACHE, or else the platform's user cache. It may not exist yet."""
    chosen = os.environ.get("SEQ2ONNX_CACHE")
    default = user_cache_path("seq2onnx", appauthor=False, opinion=False)
    folder = Path(chosen).expanduser().absolute() if chosen else default
    check_path(folder, "Set SEQ2ONNX_CACHE to another folder.")
    return folder


def hold(entry: Path) -> None:
    """Keep other processes from pruning a cached folder until this process ends. It need not exist yet."""
    with suppress(OSError), _guarded() as users:  # what cannot be written cannot be pruned either
        listing = _own_lock(users, os.getpid())[0].with_suffix(".txt")
        listing.touch()
        if entry.name not in listing.read_text(encoding="utf-8").split():
            with listing.open("a", encoding="utf-8") as file:
                print(entry.name, file=file)
        os.utime(entry)


def prune(entries: Iterable[Path]) -> None:
    """Delete these cached folders, except those that another process holds."""
    with suppress(OSError), _guarded() as users:
        held = set(_held_by_others(users))
        for entry in entries:
            # An export is built in a hidden folder that is named after it.
            if entry.name.lstrip(".").partition(".")[0] not in held:
                shutil.rmtree(entry, ignore_errors=True)


def long_unused(pattern: str) -> Iterator[Path]:
    """Yield the cache's entries that match a glob pattern and have not been used for 30 days."""
    for entry in cache_folder().glob(pattern):
        with suppress(OSError):
            if time.time() - entry.stat().st_mtime > _UNUSED_SECONDS:
                yield entry


@contextmanager
def _guarded() -> Iterator[Path]:
    """Lock and yield the folder in which each process lists the cached exports that it is using."""
    users = cache_folder() / "users"
    users.mkdir(parents=True, exist_ok=True)
    with FileLock(users / "guard"):
        yield users


@functools.cache
def _own_lock(users: Path, process: int) -> tuple[Path, FileLock]:
    """Take a lock file that shows other processes that this one is alive. Any exit frees it."""
    path = users / f"{process}-{uuid.uuid4().hex}.lock"
    lock = FileLock(path, thread_local=False)
    lock.acquire()

    def leave() -> None:
        if os.getpid() == process:  # not in a forked child
            lock.release()
            _forget(path)

    atexit.register(leave)
    return path, lock


def _held_by_others(users: Path) -> Iterator[str]:
    """Yield the names of the cache entries that other live processes use, and delete dead ones' records."""
    for path in set(users.glob("*.lock")) - {_own_lock(users, os.getpid())[0]}:
        try:
            with FileLock(path, timeout=0):
                pass
        except Timeout:
            with suppress(FileNotFoundError):
                yield from path.with_suffix(".txt").read_text(encoding="utf-8").split()
        else:
            _forget(path)


def _forget(lock: Path) -> None:
    for path in (lock.with_suffix(".txt"), lock):
        with suppress(OSError):
            path.unlink()

"""Reopens ONNX Runtime's sessions after a fork, since a child would wait for their lost threads forever."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from seq2onnx.runtime.stamps import Stamps


class ForkSafeSession:
    """Stands for a session, which it opens again when it is first used in a child process."""

    def __init__(self, start: Callable[[], Any], files: Stamps) -> None:
        self._start, self._files, self._lock = start, files, threading.Lock()
        self._session = start()
        _OPEN.add(self)

    def __getattr__(self, name: str) -> Any:
        with self._lock:
            if self._session is None:
                self._files.require_unchanged()
                self._session = self._start()
        return getattr(self._session, name)

    def abandon(self) -> None:
        # Freeing it would wait for its threads too.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session, self._lock = None, threading.Lock()


_OPEN: weakref.WeakSet[ForkSafeSession] = weakref.WeakSet()


def _abandon_all() -> None:
    for session in _OPEN:
        session.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)

"""The engine over the tuned graphs, and how it lays work out on the cores."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from seq2onnx.engine.protocol import Limits
from seq2onnx.engine.sessions import SessionSettings
from seq2onnx.engine.tuned_batch import TunedBatch, TunedSessions
from seq2onnx.manifest import Shapes

# Workers run Python between steps, and past this many they queue for the interpreter.
_MAX_WORKERS = 8
# Each worker reads all the weights at every step, which pays only when it has rows to spread that over.
_ROWS_PER_WORKER = 8
# A second thread layout needs a second packed copy of the weights.
_MAX_COPIED_BYTES = 2 << 30


def limits_of(shapes: Shapes) -> Limits:
    return Limits(
        shapes.source_vocabulary, shapes.target_vocabulary, shapes.source_length, shapes.target_length
    )


class TunedEngine:
    def __init__(
        self, read: Path, step: Path, shapes: Shapes, weight_bytes: int, settings: SessionSettings
    ) -> None:
        self.limits = limits_of(shapes)
        self._paths, self._shapes, self._settings = (read, step), shapes, settings
        self._team = min(settings.threads, _MAX_WORKERS) if weight_bytes <= _MAX_COPIED_BYTES else 1
        self._lock = threading.Lock()
        # Loaded now so that a damaged graph is reported now.
        self._sessions = {1: self._load(1)}
        self._has_switched = False

    def workers(self, lengths: Sequence[int], width: int) -> int:
        has_enough = len(lengths) >= self._team and len(lengths) * width >= self._team * _ROWS_PER_WORKER
        return self._team if has_enough else 1

    def open(self, width: int, workers: int = 1) -> TunedBatch:
        with self._lock:
            if workers not in self._sessions:
                # Most programs need one layout. Only those that come back to the first get to hold both.
                if not self._has_switched:
                    self._sessions.clear()
                self._has_switched = True
                self._sessions[workers] = self._load(workers)
            return TunedBatch(self._sessions[workers], self._shapes, width)

    def _load(self, workers: int) -> TunedSessions:
        # The workers compute too, so the pool that they share gets the remaining cores.
        settings = replace(self._settings, threads=max(1, self._settings.threads - workers + 1))
        # Each graph has its own threads, which must not spin while the other's work.
        entries = {"session.force_spinning_stop": "1"}
        read = settings.open(self._paths[0], entries)
        step = replace(settings, keep_memory=True).open(self._paths[1], entries)
        return TunedSessions(read, step)

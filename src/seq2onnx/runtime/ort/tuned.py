"""The engine over the tuned graphs, and how it lays work out on the cores."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from seq2onnx.errors import FolderError, notify
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.ort.tuned_batch import LONG_SOURCE, TunedBatch, TunedSessions
from seq2onnx.runtime.protocol import Limits
from seq2onnx.storage.manifest import Shapes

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
        self, prefill: Path, step: Path, data: Sequence[Path], shapes: Shapes, settings: SessionSettings
    ) -> None:
        self.limits = limits_of(shapes)
        self._prefill, self._step, self._data = prefill, step, data
        self._shapes, self._settings = shapes, settings
        is_small = sum(path.stat().st_size for path in data) <= _MAX_COPIED_BYTES
        self._team = min(settings.threads, _MAX_WORKERS) if is_small else 1
        self._lock = threading.Lock()
        self._loaded_stamps = self._stamps()
        # Loaded now so that a damaged graph is reported now.
        self._sessions = {1: self._load(1)}
        self._has_switched = False

    def workers(self, lengths: Sequence[int], beam_size: int) -> int:
        has_enough = len(lengths) >= self._team and len(lengths) * beam_size >= self._team * _ROWS_PER_WORKER
        # Workers take turns to encode long sources, so work that is mostly those goes to one with every core.
        is_mostly_long = 2 * sum(length for length in lengths if length > LONG_SOURCE) > sum(lengths)
        return self._team if has_enough and not is_mostly_long else 1

    def open(self, beam_size: int, workers: int = 1) -> TunedBatch:
        with self._lock:
            if workers not in self._sessions:
                self._add_layout(workers)
            return TunedBatch(self._sessions[workers], self._shapes, beam_size)

    def _add_layout(self, workers: int) -> None:
        if self._sessions and self._stamps() != self._loaded_stamps:
            notify(
                f"{self._step.parent.parent} has changed since it was loaded. "
                "The model keeps its old weights, but may be slower. Load it again."
            )
            self._sessions[workers] = next(iter(self._sessions.values()))
            return
        # Most programs need one layout. Only those that come back to the first get to hold both.
        if not self._has_switched:
            self._sessions.clear()
        self._has_switched = True
        self._sessions[workers] = self._load(workers)

    def _load(self, workers: int) -> TunedSessions:
        # The workers compute too, so the pool that they share gets the remaining cores.
        settings = replace(self._settings, threads=max(1, self._settings.threads - workers + 1))
        # Each graph has its own threads, which must not spin while the other's work.
        entries = {"session.force_spinning_stop": "1"}
        prefill = settings.open(self._prefill, entries)
        step = replace(settings, keep_memory=True).open(self._step, entries)
        if self._stamps() != self._loaded_stamps:
            raise FolderError(f"{self._step.parent.parent} changed while it was being read. Load it again.")
        return TunedSessions(prefill, step)

    def _stamps(self) -> list[tuple[int, int, int]] | None:
        try:
            files = [path.stat() for path in (self._prefill, self._step, *self._data)]
        except OSError:
            return None
        return [(file.st_ino, file.st_size, file.st_mtime_ns) for file in files]

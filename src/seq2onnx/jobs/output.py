"""The output file and its record. Rows reach the disk before the record that counts them."""

from __future__ import annotations

import hashlib
import os
from contextlib import AbstractContextManager
from pathlib import Path

from seq2onnx.errors import InputError, OptionError
from seq2onnx.jobs.record import START_AGAIN, Identity, Record, Tally
from seq2onnx.storage.locks import locked

_BLOCK = 1 << 16


def exclusive(path: Path) -> AbstractContextManager[None]:
    """Keep other jobs off this output."""
    if path.exists() and not path.is_file():
        raise OptionError(f"{path} is not a regular file. Give --output a file's name.")
    if not path.parent.is_dir():
        raise OptionError(f"There is no folder {path.parent}. Create it, or choose another --output.")

    def refuse() -> None:
        raise InputError(f"Another job is writing {path}. Wait for it, or choose another --output.")

    return locked(_beside(path, ".resume.lock"), refuse)


class OutputFile:
    """Use it inside `exclusive`. Nothing is written before `begin`."""

    def __init__(self, path: Path, job: Identity, *, resume: bool, overwrite: bool) -> None:
        self.done = Tally()
        self._path, self._record_path, self._job = path, _beside(path, ".resume"), job
        self._digest = hashlib.sha256()
        if overwrite or not path.exists():
            return
        has_record = self._record_path.exists()
        if resume and has_record:
            self._take_up(Record.read(self._record_path))
        elif resume:
            raise InputError(
                f"{path} exists, but its record {self._record_path.name} does not. {START_AGAIN}"
            )
        else:
            other = ", or --resume to go on with its job" if has_record else ""
            raise InputError(f"{path} exists. Pass --overwrite to replace it{other}.")

    def begin(self, header: str) -> None:
        # The record comes first, so that there is never an output without one.
        Record(self._job, self.done).write(self._record_path)
        with self._path.open("ab") as file:
            file.truncate(self.done.output_bytes)
        if not self.done.output_bytes:
            self.commit(header)

    def commit(self, text: str) -> None:
        """Append rows that `done` already counts."""
        data = text.encode(errors="backslashreplace")  # JSON can spell a lone surrogate
        with self._path.open("r+b") as file:
            file.seek(self.done.output_bytes)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self._digest.update(data)
        self.done.output_bytes += len(data)
        self.done.output_sha256 = self._digest.hexdigest()
        Record(self._job, self.done).write(self._record_path)

    def finish(self) -> None:
        self.done.finished = True
        Record(self._job, self.done).write(self._record_path)

    def _take_up(self, record: Record) -> None:
        if changed := self._job.differences(record.job):
            raise InputError(
                f"{self._path} cannot be resumed after a change in {' and '.join(changed)}. {START_AGAIN}"
            )
        left = record.done.output_bytes
        with self._path.open("rb") as file:
            while block := file.read(min(left, _BLOCK)):
                self._digest.update(block)
                left -= len(block)
            has_grown = record.done.finished and bool(file.read(1))
        if has_grown or self._digest.hexdigest() != record.done.output_sha256:
            raise InputError(f"{self._path} was changed after its job wrote it. {START_AGAIN}")
        self.done = record.done


def _beside(path: Path, suffix: str) -> Path:
    """Resolved, so that a link to the output shares its lock and its record."""
    real = path.resolve()
    return real.with_name(real.name + suffix)

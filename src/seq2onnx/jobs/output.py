"""Writes a job's output file and its resume record. Rows reach the disk before the record counts them."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from seq2onnx.errors import InputError, OptionError, Seq2OnnxError
from seq2onnx.formats.manifest import FileRecord
from seq2onnx.jobs.record import FORMAT_VERSION, START_AGAIN, Identity, Record, Tally
from seq2onnx.sources.disks import explain_write_failure
from seq2onnx.sources.locks import locked

Assemble = Callable[[Iterable[bytes], BinaryIO], None]  # writes an output from its saved lines of results

_BLOCK = 1 << 16
_RESULTS = ".resume.results"


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Lock an output, so that no other job writes it meanwhile."""

    def refuse() -> None:
        raise InputError(f"Another job is writing {path}. Wait for it, or choose another --output.")

    with ExitStack() as stack:
        with _explained(path):
            if path.exists() and not path.is_file():
                raise OptionError(f"{path} is not a regular file. Give --output a file's name.")
            if not path.parent.is_dir():
                raise OptionError(f"There is no folder {path.parent}. Create it, or choose another --output.")
            stack.enter_context(locked(_beside(path, ".resume.lock"), refuse))
        yield


def record_of(path: Path) -> Record | None:
    """Read the resume record of an output. Return None unless both it and some rows of its job exist."""
    with _explained(path):
        record_path = _beside(path, ".resume")
        has_rows = path.exists() or _beside(path, _RESULTS).exists()
        return Record.read(record_path) if has_rows and record_path.exists() else None


def write_whole(path: Path, data: bytes) -> None:
    """Write an output so that it appears whole or not at all. Use it inside `exclusive`."""
    whole = _beside(path, ".resume.whole")
    with _explained(path), ExitStack() as stack:
        stack.callback(whole.unlink, missing_ok=True)
        with whole.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        whole.replace(path.resolve())
        _beside(path, ".resume").unlink(missing_ok=True)  # it tells of the output that was replaced


class OutputFile:
    """A job's output, which grows chunk by chunk and can be resumed after any of them.

    Use it inside `exclusive`. Nothing is written before `begin`.
    """

    def __init__(self, path: Path, job: Identity) -> None:
        self._path, self._record_path, self._job = path, _beside(path, ".resume"), job
        self._growing = path  # the file that rows are appended to
        self.resumed_version: int | None = None
        self.start_again()

    def check_existing(self, resume: bool) -> None:
        """Refuse an output that already exists, or with `resume` go on from where its job stopped."""
        if not (found := next((each for each in (self._path, self._growing) if each.exists()), None)):
            return
        if not resume:
            other = ", or --resume to go on with its job" if self._record_path.exists() else ""
            raise InputError(f"{found} exists. Pass --overwrite to replace it{other}.")
        if not (record := record_of(self._path)):
            record_name = self._record_path.name
            raise InputError(f"{found} exists, but its record {record_name} does not. {START_AGAIN}")
        if changed := " and ".join(self._job.differences(record.job)):
            raise InputError(f"{self._path} cannot be resumed after a change in {changed}. {START_AGAIN}")
        with _explained(self._path):
            self._check_written(record.done)
        self.done, self.resumed_version = record.done, record.format_version

    def start_again(self) -> None:
        """Reset a job's progress to zero rows, so that `begin` empties the output file."""
        self.done, self._digest = Tally(), hashlib.sha256()

    def begin(self, header: str) -> None:
        """Truncate the output to the rows that the resume record counts. A new file gets its header."""
        # The record comes first, so that there is never an output without one.
        self._write_record()
        with _explained(self._path, self.done.rows), self._growing.open("ab") as file:
            file.truncate(self.done.output_bytes)
        if not self.done.output_bytes:
            self.commit(header)

    def commit(self, text: str) -> None:
        """Append rows to the output, and save the resume record. The caller has counted them in `done`."""
        data = text.encode(errors="backslashreplace")  # JSON can spell a lone surrogate
        with _explained(self._path, self.done.rows), self._growing.open("r+b") as file:
            file.seek(self.done.output_bytes)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self._digest.update(data)
        self.done.output_bytes += len(data)
        self.done.output_sha256 = self._digest.hexdigest()
        self._write_record()

    def finish(self) -> None:
        """Record that the job is complete."""
        self.done.finished = True
        self._write_record()

    def _write_record(self) -> None:
        with _explained(self._path, self.done.rows):
            Record(self._job, self.done, FORMAT_VERSION).write(self._record_path)

    def _check_written(self, done: Tally) -> None:
        left, path = done.output_bytes, self._path if done.finished else self._growing
        with path.open("rb") as file:
            while block := file.read(min(left, _BLOCK)):
                self._digest.update(block)
                left -= len(block)
            has_grown = done.finished and bool(file.read(1))
        if has_grown or self._digest.hexdigest() != done.output_sha256:
            raise InputError(f"{path} was changed after its job wrote it. {START_AGAIN}")


class AssembledFile(OutputFile):
    """An output that appears whole, at the end. Until then its results grow in a file beside it."""

    def __init__(self, path: Path, job: Identity, assemble: Assemble) -> None:
        super().__init__(path, job)
        self._growing, self._whole = _beside(path, _RESULTS), _beside(path, ".resume.whole")
        self._assemble = assemble

    def begin(self, header: str) -> None:
        # Only --overwrite gets here with an output, which must not pass for ours.
        with _explained(self._path):
            self._path.resolve().unlink(missing_ok=True)
        super().begin(header)

    def finish(self) -> None:
        with _explained(self._path, self.done.rows):
            with self._growing.open("rb") as results, self._whole.open("wb") as file:
                self._assemble(results, file)
                file.flush()
                os.fsync(file.fileno())
            whole = FileRecord.of(self._whole)
            self.done = replace(self.done, output_bytes=whole.size, output_sha256=whole.sha256)
            super().finish()
            self._put_in_place()

    def _check_written(self, done: Tally) -> None:
        if done.finished:
            self._put_in_place()  # the job may have been killed just before that
        if self._path.exists() != done.finished:
            raise InputError(f"{self._path} is not as its job left it. {START_AGAIN}")
        super()._check_written(done)

    def _put_in_place(self) -> None:
        if self._whole.exists() and not self._path.exists():
            self._whole.replace(self._path.resolve())
        self._growing.unlink(missing_ok=True)


@contextmanager
def _explained(path: Path, rows: int = 0) -> Iterator[None]:
    """Turn a failed write into an error that names the output and the remedy."""
    try:
        yield
    except OSError as error:
        resume = " To keep the rows that are written, run the command again with --resume." if rows else ""
        raise Seq2OnnxError(f"{path} cannot be written. {explain_write_failure(error)}{resume}") from error


def _beside(path: Path, suffix: str) -> Path:
    """Name a file next to the output. Links are resolved, so that they share its lock and its record."""
    real = path.resolve()
    return real.with_name(real.name + suffix)

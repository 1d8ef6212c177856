"""Defines the resume record, which says what job an output belongs to and how far it has come."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any

import msgspec

from seq2onnx.errors import InputError
from seq2onnx.formats.json_files import read_object
from seq2onnx.loading.fingerprint import is_same_model

FORMAT_VERSION = 2
START_AGAIN = "Pass --overwrite instead of --resume to start again."

_Count = Annotated[int, msgspec.Meta(ge=0)]


@dataclass(frozen=True)
class Identity:
    """The input, model and options that decide a job's output.

    It holds only the options that were given, so that a release with new ones can resume older jobs.
    """

    input_sha256: str
    model: str
    options: dict[str, Any]

    def differences(self, earlier: Identity) -> list[str]:
        """Name each thing that has changed since an earlier run, for a message."""
        changed = ["the input"] if self.input_sha256 != earlier.input_sha256 else []
        changed += [] if is_same_model(earlier.model, self.model) else ["the model or its precision"]
        ours, theirs = json.loads(json.dumps(self.options)), earlier.options
        for name in sorted(ours.keys() | theirs.keys()):
            if ours.get(name) != theirs.get(name):
                before = json.dumps(theirs[name], ensure_ascii=False) if name in theirs else "not given"
                changed.append(f"--{name.replace('_', '-')} (it was {before})")
        return changed


@dataclass
class Tally:
    """Counts what a job has done so far."""

    rows: _Count = 0
    cut_rows: _Count = 0
    failed_rows: _Count = 0
    first_failed_lines: list[int] = field(default_factory=list)
    output_bytes: _Count = 0
    output_sha256: str = hashlib.sha256().hexdigest()
    finished: bool = False


@dataclass(frozen=True)
class Record:
    """The contents of a resume record, whose format docs/files.md describes."""

    job: Identity
    done: Tally
    format_version: int

    def write(self, path: Path) -> None:
        """Save the record atomically, so that a kill leaves either the earlier record or this one."""
        temporary = path.with_name(path.name + ".new")
        with temporary.open("w", encoding="utf-8") as file:
            file.write(json.dumps(asdict(self), indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)

    @classmethod
    def read(cls, path: Path) -> Record:
        """Read a saved record, and refuse one that is damaged or from a newer release."""

        def damaged(_: Path, cause: object) -> InputError:
            return InputError(f"The resume record {path} is damaged ({cause}). {START_AGAIN}")

        saved = read_object(path, damaged)
        if isinstance(version := saved.get("format_version"), int) and version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this seq2onnx reads up to {FORMAT_VERSION}. "
                "Upgrade seq2onnx to resume this job."
            )
        try:
            record = msgspec.convert(saved, cls)
        except msgspec.ValidationError as error:
            raise damaged(path, error) from error
        # The defaults are for a new job. In a record they would make rows be written twice.
        if missing := [each.name for each in fields(Tally) if each.name not in saved["done"]]:
            raise damaged(path, f"it lacks {missing[0]}")
        return record

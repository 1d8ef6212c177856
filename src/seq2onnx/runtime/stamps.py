"""Notices when a model's files have changed since it was opened."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from seq2onnx.errors import FolderError


class Stamps:
    """Remembers the identity, size and modification time of some files."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: _stamp(path) for path in paths}

    def require_unchanged(self) -> None:
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise FolderError(f"{path} has changed since it was opened. Load the model again.")


def _stamp(path: Path) -> tuple[int, int, int]:
    try:
        file = path.stat()
    except OSError as error:
        raise FolderError(f"Cannot read {path}: {error.strerror}. Export or download it again.") from error
    return file.st_ino, file.st_size, file.st_mtime_ns

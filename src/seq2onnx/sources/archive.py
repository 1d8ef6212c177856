"""Reads the model's files out of an Argos Translate package, which is a zip that may come from anyone."""

import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from seq2onnx.caching import cached_property
from seq2onnx.errors import CheckpointError
from seq2onnx.formats.zip_files import check_compression
from seq2onnx.sources.disks import temporary_folder

METADATA, _WEIGHTS = "metadata.json", "model/model.bin"
# Only these are unpacked, and under these names, so an archive never chooses a path.
_NAMES = (
    *(METADATA, _WEIGHTS, "model/config.json", "sentencepiece.model", "bpe.model"),
    *(f"model/{side}_vocabulary.{end}" for side in ("shared", "source", "target") for end in ("json", "txt")),
)
_MOST_GROWTH = 20  # weights hardly compress, and they are most of a package
_MOST_BYTES_IN_MEMORY = 64 << 20
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, OverflowError, RuntimeError, ValueError)


def is_archive(path: Path) -> bool:
    """Tell whether a file's name is that of an Argos package."""
    return path.suffix.lower() == ".argosmodel"


class Archive:
    """An `.argosmodel` file. Its files are unpacked on demand, and deleted when this object is."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unpacked: dict[str, Path] = {}

    @cached_property
    def members(self) -> dict[str, zipfile.ZipInfo]:
        """The zip's entry for each of the model's files, by its name inside the package's folder."""
        with self._opened() as archive:
            entries = {entry.filename.replace("\\", "/"): entry for entry in archive.infolist()}
            roots = [name.removesuffix(_WEIGHTS) for name in entries if f"/{name}".endswith(f"/{_WEIGHTS}")]
            if len(roots) != 1 or roots[0] + METADATA not in entries:
                raise ValueError(f"it must hold one {_WEIGHTS}, with its {METADATA}")
            return {name: entries[roots[0] + name] for name in _NAMES if roots[0] + name in entries}

    def unpack(self, name: str) -> Path:
        """Return the path of a copy of one of the `members`."""
        if name not in self._unpacked:
            entry, target = self.members[name], temporary_folder(self) / Path(name).name
            with self._opened() as archive:
                most = _MOST_GROWTH * self.path.stat().st_size
                if entry.file_size > (most if name == _WEIGHTS else min(most, _MOST_BYTES_IN_MEMORY)):
                    raise ValueError(f"{name} would unpack to {entry.file_size:,} bytes, which is too many")
                check_compression([entry])
                with archive.open(entry) as packed, target.open("wb") as copy:
                    shutil.copyfileobj(packed, copy)
            self._unpacked[name] = target
        return self._unpacked[name]

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except _ZIP_ERRORS as error:
            raise CheckpointError(
                f"{self.path} cannot be read as an Argos package ({str(error) or 'it ends too soon'}). "
                "Download it again, or unpack it and pass its folder."
            ) from error

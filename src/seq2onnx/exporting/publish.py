"""Builds a folder beside its destination, then puts it in place whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from seq2onnx.errors import ExportError, FolderError, notify
from seq2onnx.exporting.swap import restore, swap
from seq2onnx.formats.json_files import read_object
from seq2onnx.formats.manifest import MANIFEST_NAME
from seq2onnx.sources.disks import explain_write_failure
from seq2onnx.sources.locks import locked


def check_replaceable(output: Path) -> None:
    """Refuse a destination that is not absent, empty or an earlier export."""
    with _explained(output):
        if not output.exists():
            return
        if not output.is_dir():
            raise ExportError(f"{output} is a file, and an export is a folder. Name a new or empty folder.")
        if os.path.ismount(output):
            raise ExportError(
                f"{output} is a mount point, which cannot be replaced in one step. "
                f"Name a folder inside it, such as {output / 'model'}."
            )
        names = sorted(path.name for path in output.iterdir())
    if names and MANIFEST_NAME not in names:
        shown = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
        raise ExportError(
            f"{output} holds files that are not a seq2onnx export ({shown}). Name a new or empty folder."
        )


@contextmanager
def staging(output: Path) -> Iterator[Path]:
    """Yield an empty folder to fill and `publish`. One process at a time gets it, and the others wait.

    `output` is a resolved path. Whatever a killed process left behind is cleared first.
    """
    work = output.with_name(f".{output.name}.seq2onnx-partial")
    with _explained(output), _locked(output):
        _clear(work, output)
        try:
            check_replaceable(output)
            (work / "new").mkdir(parents=True)
            yield work / "new"
        finally:
            _clear(work, output)


def publish(new: Path, output: Path) -> None:
    """Replace `output` with the staged folder, keeping the files that the user added."""
    check_replaceable(output)
    if not output.exists():
        new.rename(output)
        return
    written = list(_entries(new))
    earlier = _earlier_files(output, written)
    added = [name for name in _entries(output) if name not in earlier]
    clashes = [str(name) for name in added if (new / name).is_file()]
    if clashes:
        raise ExportError(
            f"This export would overwrite files that were added to {output}: {', '.join(clashes)}. "
            "Move them away, or name another folder."
        )
    # Linked, not moved, so that the earlier export stays whole until the swap.
    _mirror(added, output, new)
    shutil.copymode(output, new)
    is_working_folder = _is_working_folder(output)
    swap(new, output, _spare(new.parent))
    if is_working_folder:
        # A shell that stands in the old folder would be left in a deleted one: refill that and swap back.
        for name in earlier:
            (new / name).unlink(missing_ok=True)
        _mirror(written, output, new)
        swap(new, output, _spare(new.parent))


def _is_working_folder(output: Path) -> bool:
    try:
        return Path.cwd().is_relative_to(output)
    except FileNotFoundError:
        return False


def _earlier_files(output: Path, written: list[Path]) -> set[Path]:
    """Return the files in `output` that an earlier export wrote, as opposed to those that the user added."""
    # Read loosely: exporting again is the remedy for a damaged or newer manifest.
    try:
        listed = read_object(output / MANIFEST_NAME)["files"]
        names = {Path(MANIFEST_NAME), *map(Path, listed)}
    except (FolderError, KeyError, TypeError):
        names = set(written)
    return {name for name in _entries(output) if name in names and not (output / name).is_dir()}


def _entries(folder: Path) -> Iterator[Path]:
    """Yield every file, link and folder inside a folder, parents first, without following links."""
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            yield Path(parent, name).relative_to(folder)


def _mirror(names: Iterable[Path], origin: Path, destination: Path) -> None:
    """Copy the named files and folders from `origin` to `destination`, as hard links where possible."""
    for name in names:
        source, target = origin / name, destination / name
        if source.is_symlink():
            if not target.exists():
                target.symlink_to(source.readlink())
        elif source.is_dir():
            target.mkdir(exist_ok=True)
            shutil.copymode(source, target)
        else:
            try:
                os.link(source, target)
            except OSError:
                shutil.copy2(source, target)


def _spare(work: Path) -> Path:
    return work / "previous"


def _clear(work: Path, output: Path) -> None:
    restore(output, _spare(work))
    shutil.rmtree(work, ignore_errors=True)


def _locked(output: Path) -> AbstractContextManager[None]:
    output.parent.mkdir(parents=True, exist_ok=True)
    path = output.with_name(f".{output.name}.seq2onnx-lock")
    return locked(path, lambda: notify(f"Waiting for another export to {output} to finish."))


@contextmanager
def _explained(output: Path) -> Iterator[None]:
    """Turn a failure to write into an `ExportError` that names the remedy."""
    try:
        yield
    except OSError as error:
        raise ExportError(f"{output} could not be written. {explain_write_failure(error)}") from error

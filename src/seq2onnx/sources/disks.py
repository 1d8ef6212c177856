"""Makes temporary folders, and explains to the user why a path cannot be used."""

from __future__ import annotations

import difflib
import errno
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from seq2onnx.errors import FolderError


def temporary_folder(owner: object) -> Path:
    """Make a folder that is deleted with its owner, or when the program ends."""
    folder = Path(tempfile.mkdtemp(prefix="seq2onnx-"))
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    return folder


def check_path(path: Path, remedy: str = "Rename it, or move it to another folder.") -> None:
    """Refuse a path that is not valid Unicode, which ONNX Runtime and the tokenizer libraries cannot open."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        raise FolderError(
            f"The path {shown} has a name that is not UTF-8, which ONNX Runtime cannot open. {remedy}"
        ) from None


def suggest_folder(path: Path) -> str:
    """Return " Did you mean ...?" for a folder whose name is like that of a missing path, or else ""."""
    with suppress(OSError, ValueError):
        folders = [entry.name for entry in path.parent.iterdir() if entry.is_dir()]
        for match in difflib.get_close_matches(path.name, folders, n=1, cutoff=0.7):
            return f" Did you mean {path.parent / match}?"
    return ""


def explain_write_failure(error: OSError) -> str:
    """Return sentences that say why a file could not be written, and what to do about it."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "The disk is full. Free some space, or choose a folder on another disk."
    if error.errno == errno.EROFS:
        return "The disk is read-only. Choose a folder on another disk."
    if error.errno in (errno.EACCES, errno.EPERM):
        return (
            "Permission is denied. Close any program that has it open, or choose a folder you may write to."
        )
    return f"{error.strerror or error}. Choose another name, folder or disk."

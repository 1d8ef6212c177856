"""What to tell the user when a path cannot be used."""

from __future__ import annotations

import errno
import os
from pathlib import Path

from seq2onnx.errors import FolderError


def check_path(path: Path, remedy: str = "Rename it, or move it to another folder.") -> None:
    """ONNX Runtime and the tokenizer libraries take only paths that are Unicode."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        raise FolderError(
            f"The path {shown} has a name that is not UTF-8, which ONNX Runtime cannot open. {remedy}"
        ) from None


def explain_write_failure(error: OSError) -> str:
    """The cause and the remedy, as sentences."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "The disk is full. Free some space, or choose a folder on another disk."
    if error.errno == errno.EROFS:
        return "The disk is read-only. Choose a folder on another disk."
    if error.errno in (errno.EACCES, errno.EPERM):
        return (
            "Permission is denied. Close any program that has it open, or choose a folder you may write to."
        )
    return f"{error.strerror or error}. Choose another name, folder or disk."

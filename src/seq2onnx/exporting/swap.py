"""Exchanges two folders, in one step where the system can."""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path

_AT_FDCWD = -100
_EXCHANGE = 2  # both Linux's RENAME_EXCHANGE and macOS's RENAME_SWAP


def swap(new: Path, current: Path, spare: Path) -> None:
    """Exchange the folders `new` and `current`.

    Where that takes several steps, `current` waits at `spare` for a moment, and `restore` can find it there.
    """
    if _exchange(new, current):
        return
    try:
        current.rename(spare)
        new.rename(current)
    finally:
        restore(current, spare)
    spare.rename(new)


def restore(current: Path, spare: Path) -> None:
    """Move a folder back from `spare` to `current`, if an exchange of two folders stopped half way."""
    if spare.is_dir() and not current.exists():
        spare.rename(current)


def _exchange(first: Path, second: Path) -> bool:
    """Exchange two folders in one system call, and say whether that worked. Renames report any real fault."""
    if sys.platform == "win32":
        return False
    library = ctypes.CDLL(None)
    one, other = os.fsencode(first), os.fsencode(second)
    if hasattr(library, "renameat2"):
        return not library.renameat2(_AT_FDCWD, one, _AT_FDCWD, other, _EXCHANGE)
    if hasattr(library, "renamex_np"):
        return not library.renamex_np(one, other, _EXCHANGE)
    return False

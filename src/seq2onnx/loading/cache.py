"""Keeps the exports made on first use, at `<cache>/exports/<model>@<release>/<state>-<precision>`."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from seq2onnx.errors import ExportError, FolderError, notify
from seq2onnx.formats import manifest
from seq2onnx.loading.exported import check_files
from seq2onnx.loading.fingerprint import files_fingerprint
from seq2onnx.sources.cache import cache_folder, hold, long_unused, prune
from seq2onnx.sources.hub import Source
from seq2onnx.version import __version__


def cached_export(
    source: Source,
    revision: str | None,
    tokenizer: Source | None,
    precision: str,
    progress: Callable[[str, int, int], None] | None,
) -> Path:
    """Return the cached export of a checkpoint as it is now, and make it first if need be.

    `revision` is the branch, tag or commit as the user named it.
    """
    readable = re.sub(r"[^\w.-]", "_", Path(source.name).name)[:48]
    identity = _digest(source.name, revision, tokenizer and tokenizer.name)
    # Each release has a folder of its own, and finds only its own exports stale.
    release = _digest(__version__, manifest.FORMAT_VERSION)
    state = _digest(identity, release, files_fingerprint(source, tokenizer))
    entry = cache_folder() / "exports" / f"{readable}-{identity}@{release}" / f"{state}-{precision}"
    hold(entry)
    if _is_sound(entry, source):
        return entry

    # The build side takes over a second to import, which a cached start must not pay.
    from seq2onnx.exporting.api import export_source
    from seq2onnx.exporting.build import Recipe

    try:
        export_source(source, entry.resolve(), Recipe([precision], tokenizer), progress, reuse=True)
    except ExportError as error:
        if isinstance(error.__cause__, OSError):
            raise ExportError(f"{error} Set SEQ2ONNX_CACHE to move the cache.") from error
        raise
    prune(other for other in entry.parent.iterdir() if state not in other.name)
    prune(other for other in long_unused(f"exports/*-{identity}@*/*") if other.parent != entry.parent)
    return entry


def _is_sound(entry: Path, source: Source) -> bool:
    """Say whether a cached export exists and is intact. A damaged one is deleted."""
    if not os.path.exists(entry):  # noqa: PTH110 (Path.exists raises when the cache is unreadable)
        return False
    try:
        check_files(entry, None)
    except FolderError:
        notify(f"The cached export of {source.name} is damaged, so it is being made again.")
        shutil.rmtree(entry, ignore_errors=True)
        return False
    return True


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]

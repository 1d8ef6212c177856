"""The commits at which this machine has seen a Hub repository's branch, for use without the network."""

from __future__ import annotations

import json
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from seq2onnx.errors import FolderError
from seq2onnx.formats.json_files import read_object
from seq2onnx.sources.cache import cache_folder

_KEPT = 20


def seen_commits(name: str, branch: str) -> dict[str, tuple[str, ...]]:
    """Each commit's file names, newest first."""
    with suppress(FolderError, KeyError, TypeError):
        record = read_object(_record_path(name, branch))
        return {each["commit"]: tuple(each["files"]) for each in [record, *record.get("earlier", [])]}
    return {}


def remember_commit(name: str, branch: str, commit: str, files: tuple[str, ...]) -> None:
    """Earlier commits are kept, because the new one's files may never arrive."""
    seen = {commit: files} | seen_commits(name, branch) | {commit: files}
    newest, *earlier = ({"commit": each, "files": names} for each, names in seen.items())
    path = _record_path(name, branch)
    with suppress(OSError):  # A read-only cache only costs the offline use.
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{uuid.uuid4().hex}")
        partial.write_text(json.dumps({**newest, "earlier": earlier[:_KEPT]}))
        partial.replace(path)


def _record_path(name: str, branch: str) -> Path:
    return cache_folder() / "hub" / name.replace("/", "--") / f"{quote(branch, safe='')}.json"

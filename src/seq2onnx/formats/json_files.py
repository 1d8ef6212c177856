"""Reads and writes files that hold one JSON object."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from seq2onnx.errors import FolderError, Seq2OnnxError

Json = dict[str, Any]
Explain = Callable[[Path, object], Seq2OnnxError]  # makes an error from a path and a cause


def _damaged(path: Path, cause: object) -> Seq2OnnxError:
    return FolderError(f"{path} cannot be read ({cause}). Repair the file or export the model again.")


def read_object(path: Path, explain: Explain = _damaged) -> Json:
    """Read a file that holds a JSON object. If it does not, `explain` makes the error to raise."""
    try:
        value = json.loads(path.read_bytes())  # From bytes, json detects byte order marks and UTF-16.
    except (OSError, ValueError, RecursionError) as error:
        raise explain(path, error) from error
    if not isinstance(value, dict):
        raise explain(path, "it is not a JSON object")
    return value


def read_configs(folder: Path, explain: Explain = _damaged) -> tuple[Json, Json]:
    """Read a folder's config.json and generation_config.json. One that is missing is empty."""
    paths = folder / "config.json", folder / "generation_config.json"
    config, generation = (read_object(path, explain) if path.exists() else {} for path in paths)
    return config, generation


def write_json(path: Path, value: Json, indent: int | None = 2) -> None:
    """Write a JSON object in UTF-8, with the same bytes on every platform."""
    separators = (",", ": " if indent else ":")
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators)
    path.write_bytes(f"{text}\n".encode())

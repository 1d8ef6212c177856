"""Files that hold one JSON object."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from seq2onnx.errors import FolderError, Seq2OnnxError

Json = dict[str, Any]


def _damaged(path: Path, cause: object) -> Seq2OnnxError:
    return FolderError(f"{path} cannot be read ({cause}). Repair the file or export the model again.")


def read_object(path: Path, explain: Callable[[Path, object], Seq2OnnxError] = _damaged) -> Json:
    """`explain` makes the error, from the path and the cause."""
    try:
        value = json.loads(path.read_bytes())  # From bytes, json detects byte order marks and UTF-16.
    except (OSError, ValueError, RecursionError) as error:
        raise explain(path, error) from error
    if not isinstance(value, dict):
        raise explain(path, "it is not a JSON object")
    return value


def write_json(path: Path, value: Json, indent: int | None = 2) -> None:
    separators = (",", ": " if indent else ":")
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators)
    path.write_bytes(f"{text}\n".encode())

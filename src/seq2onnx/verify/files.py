"""Compares an exported folder's files with the sizes and hashes in its manifest."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from seq2onnx.formats.manifest import CARD_NAME, FileRecord


def faulty_files(folder: Path, records: Mapping[str, FileRecord]) -> dict[str, str]:
    """Say what is wrong with each file that does not match its record in the manifest."""
    names = [name for name in records if name != CARD_NAME]
    with ThreadPoolExecutor(4) as pool:
        faults = list(pool.map(lambda name: _fault(folder / name, records[name]), names))
    return {name: f"{name} {fault}" for name, fault in zip(names, faults, strict=True) if fault}


def _fault(path: Path, record: FileRecord) -> str | None:
    if not path.is_file():
        return "is missing"
    found = FileRecord.of(path)
    if found == record:
        return None
    if path.suffix in (".json", ".txt"):  # Git changes their line endings on Windows.
        content = path.read_bytes().replace(b"\r\n", b"\n")
        if hashlib.sha256(content).hexdigest() == record.sha256:
            return None
    return "has changed" if found.size == record.size else f"has {found.size:,} bytes, not {record.size:,}"

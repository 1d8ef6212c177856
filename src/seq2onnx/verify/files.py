"""A folder's files against its manifest."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from seq2onnx.formats.manifest import CARD_NAME, FileRecord, Manifest
from seq2onnx.verify.report import CheckResult


def faulty_files(folder: Path, records: Mapping[str, FileRecord]) -> dict[str, str]:
    """What is wrong with each file that does not match its record."""
    names = [name for name in records if name != CARD_NAME]
    with ThreadPoolExecutor(4) as pool:
        faults = list(pool.map(lambda name: _fault(folder / name, records[name]), names))
    return {name: f"{name} {fault}" for name, fault in zip(names, faults, strict=True) if fault}


def check_hashes(folder: Path, manifest: Manifest) -> CheckResult:
    records = manifest.files.keys() - {CARD_NAME}
    named = list(faulty_files(folder, manifest.files).values())
    summary = f"all {len(records)} files match the manifest"
    if named:
        summary = f"{'; '.join(named)}. Export or download the model again."
    return CheckResult("files", "hashes", not named, summary, {"files": len(records), "faulty": len(named)})


def _fault(path: Path, record: FileRecord) -> str | None:
    if not path.is_file():
        return "is missing"
    found = FileRecord.of(path)
    if found == record or (path.suffix in (".json", ".txt") and _unix_digest(path) == record.sha256):
        return None
    return "has changed" if found.size == record.size else f"has {found.size:,} bytes, not {record.size:,}"


def _unix_digest(path: Path) -> str:
    """Git changes line endings on Windows."""
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()

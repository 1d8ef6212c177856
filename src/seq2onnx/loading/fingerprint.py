"""Computes fingerprints, which tell whether a name still means the same model.

Resume records and pickles store one. It has two digests, joined by a dash. The first releases stored only the
first digest, so what goes into that one must never change. The second covers the files that it leaves out.
"""

from __future__ import annotations

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from seq2onnx.errors import CheckpointError
from seq2onnx.formats.manifest import CARD_NAME, FileRecord, Manifest, faulty_files
from seq2onnx.sources.hub import Source, locate, read_json
from seq2onnx.sources.location import Location
from seq2onnx.tokenizer.config import FILE_NAMES


def model_fingerprint(location: Location, precision: str | None, tokenizer: str | Path | None) -> str:
    """Return the fingerprint of a model in one precision. An export's survives a move or a copy."""
    if location.kind == "export":
        return _export_fingerprint(location.source, precision)
    vocabulary = locate(tokenizer) if tokenizer else None
    named = location.file or location.folder
    return files_fingerprint(location.source, vocabulary, precision or "default", named)


def files_fingerprint(source: Source, tokenizer: Source | None, *choices: str) -> str:
    """Return a hash that identifies a checkpoint or another tool's export, with `choices` among its files."""
    sources = [source] if tokenizer is None else [source, tokenizer]
    if "adapter_config.json" in source.files():
        from seq2onnx.convert.checkpoint import open_checkpoint

        sources.append(open_checkpoint(source).base)
    first = [*choices, *(each.fingerprint() for each in sources)]
    return _joined(first, [fact for each in sources if each.is_local for fact in _other_files(each)])


def is_same_model(stored: str, current: str) -> bool:
    """Say whether a fingerprint that any release stored means the same model as the current one."""
    return stored in (current, current.partition("-")[0])


def _export_fingerprint(source: Source, precision: str | None) -> str:
    manifest = source.manifest()
    first = [precision or manifest.default_precision]
    for name, record in sorted(manifest.files.items()):
        if name.endswith(".json") and not name.startswith("onnx/"):  # settings may be edited after the export
            first.append(FileRecord.of(source.fetch(name)).sha256)
        elif name != CARD_NAME:
            first.append(record.sha256)
    edited = _edited_tokenizer_files(Path(source.name), manifest) if source.is_local else []
    return _joined(first, [f"{path.name} {FileRecord.of(path).sha256}" for path in edited])


def _edited_tokenizer_files(folder: Path, manifest: Manifest) -> list[Path]:
    """List the tokenizer files that were added to an export, and those other than JSON that were changed."""
    present = [name for name in FILE_NAMES if (folder / name).is_file()]
    recorded = {name: manifest.files[name] for name in present if name in manifest.files}
    not_json = {name: record for name, record in recorded.items() if not name.endswith(".json")}
    changed = faulty_files(folder, not_json)
    return [folder / name for name in present if name in changed or name not in recorded]


def _other_files(source: Source) -> list[str]:
    """Describe the size and time of each tokenizer file, shard and graph, whatever its extension."""
    files, wanted = source.files(), set(FILE_NAMES)
    for index in (name for name in files if name.endswith(".json") and ".index." in name):
        # An export that needs a damaged index explains the damage itself.
        with suppress(CheckpointError, KeyError, AttributeError):
            wanted.update(map(str, read_json(source, index)["weight_map"].values()))
    if not source.archive:  # CTranslate2's older vocabularies
        wanted.update(name for name in files if re.fullmatch(r"(model/)?\w+_vocabulary\.txt", name))
    read = [name for name in files if name in wanted or ".onnx" in name.lower()]
    statuses = {name: Path(source.name, name).stat() for name in read}
    return [repr((name, status.st_size, status.st_mtime_ns)) for name, status in statuses.items()]


def _joined(first: list[str], second: list[str]) -> str:
    return "-".join(hashlib.sha256("\n".join(facts).encode()).hexdigest() for facts in (first, second))

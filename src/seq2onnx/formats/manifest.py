"""Reads and writes `seq2onnx.json`, the manifest that lists what an exported folder holds."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

import msgspec

from seq2onnx.errors import FolderError, OptionError
from seq2onnx.formats.json_files import read_object, write_json
from seq2onnx.formats.schema import Size

MANIFEST_NAME = "seq2onnx.json"
CARD_NAME = "README.md"  # nothing runs it, and its owner is expected to edit it
FORMAT_VERSION = 3

# The suffixes are the ones that transformers.js looks for.
SUFFIXES = {"fp32": "", "fp16": "_fp16", "int8": "_quantized", "int4": "_q4"}
PRECISIONS = tuple(SUFFIXES)


@dataclass(frozen=True)
class Shapes:
    """A model's hidden size, layer and head counts, vocabulary sizes and any length limits."""

    width: Size  # the hidden size
    layers: Size  # this and the next two describe the decoder
    heads: Size
    head_size: Size
    source_vocabulary: Size
    target_vocabulary: Size
    source_length: Size | None
    target_length: Size | None


@dataclass(frozen=True)
class FileRecord:
    """A file's size and hash, by which damage to it is found."""

    size: Size
    sha256: str

    @classmethod
    def of(cls, path: Path) -> FileRecord:
        """Record a file's size and hash."""
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return cls(path.stat().st_size, digest.hexdigest())

    def fault(self, path: Path) -> str | None:
        """Say how a file differs from its recorded size and hash, or return None if it matches."""
        if not path.is_file():
            return "is missing"
        found = FileRecord.of(path)
        if found == self:
            return None
        if path.suffix in (".json", ".txt"):  # Git changes their line endings on Windows.
            content = path.read_bytes().replace(b"\r\n", b"\n")
            if hashlib.sha256(content).hexdigest() == self.sha256:
                return None
        return "has changed" if found.size == self.size else f"has {found.size:,} bytes, not {self.size:,}"


def faulty_files(folder: Path, records: Mapping[str, FileRecord]) -> dict[str, str]:
    """Say what is wrong with each file that does not match its record in the manifest."""
    names = [name for name in records if name != CARD_NAME]
    with ThreadPoolExecutor(4) as pool:
        faults = list(pool.map(lambda name: records[name].fault(folder / name), names))
    return {name: f"{name} {fault}" for name, fault in zip(names, faults, strict=True) if fault}


@dataclass(frozen=True)
class Graphs:
    """The paths, inside an exported folder, of one precision's ONNX graphs and layout file."""

    encoder: str  # this and `decoder` are the portable pair
    decoder: str
    layout: str | None = None  # for the native engine; format 1 has none
    prefill: str | None = None  # this and `step` are for the ONNX Runtime engine, from format 3 on
    step: str | None = None
    single_file: str | None = None
    text_model: str | None = None
    shortlist: str | None = None  # the low-rank head's data file, which only the native engine reads

    @property
    def data_files(self) -> tuple[str, str]:
        """The files that hold the encoder's and the decoder's weights."""
        return f"{self.encoder}_data", f"{self.decoder}_data"


@dataclass(frozen=True)
class Manifest:
    """An exported folder's record of its source, its precisions, its files and its self-check."""

    source: str  # a Hub id, or a local folder's name without its path
    revision: str | None
    family: str
    shapes: Shapes
    precisions: dict[str, Graphs]  # the first is the default
    files: dict[str, FileRecord]
    checks: dict[str, dict[str, float]]  # by precision; empty when the check was skipped
    format_version: int = FORMAT_VERSION
    is_classifier: bool = False  # it has one graph, which stands as both its encoder and its decoder

    @property
    def default_precision(self) -> str:
        """The precision in which an export is loaded when the caller names none."""
        return next(iter(self.precisions))

    def single_files(self) -> dict[str, str]:
        """Map the name of each model.onnx and text_model.onnx to its precision."""
        return {
            file: name
            for name, graphs in self.precisions.items()
            for file in (graphs.single_file, graphs.text_model)
            if file
        }

    def write(self, folder: Path) -> None:
        """Write the manifest into a folder."""
        write_json(folder / MANIFEST_NAME, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        """Read and validate a folder's manifest, of this format or an earlier one."""
        path = folder / MANIFEST_NAME
        fields = read_object(path)
        try:
            if fields["format_version"] > FORMAT_VERSION:
                raise FolderError(
                    f"{folder} has format version {fields['format_version']}, and this seq2onnx reads up to "
                    f"{FORMAT_VERSION}. Upgrade seq2onnx, or export the model again."
                )
            manifest = msgspec.convert(fields, cls)  # it passes over older formats' graphs that nothing runs
            manifest._check()
            return manifest
        except (msgspec.ValidationError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise FolderError(f"{path} cannot be read ({error!r}). Export the model again.") from error

    def _check(self) -> None:
        """Raise ValueError if a manifest lacks graphs, or has a bad precision or an outside path."""
        graphs = self.precisions.values()
        if not graphs:
            raise ValueError("it lists no precision")
        for name in (*self.files, *(name for each in graphs for name in astuple(each) if name)):
            if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
                raise ValueError(f"{name!r} is outside the folder")
        if unknown := self.precisions.keys() - set(PRECISIONS):
            raise ValueError(f"there is no precision {min(unknown)!r}")
        if not all(each.encoder and each.decoder for each in graphs):
            raise ValueError("a precision lacks its graphs")


def parse_precision(name: object) -> str:
    """Validate the name of a precision, and return it in lower case."""
    precision = name.strip().lower() if isinstance(name, str) else None
    if precision is None or precision not in PRECISIONS:
        raise OptionError(f"There is no precision {name!r}. Choose from {', '.join(PRECISIONS)}.")
    return precision


def parse_precisions(names: str | Sequence[str]) -> list[str]:
    """Validate one or more names of precisions, and list them in order without repeats."""
    listed = [names] if isinstance(names, str) or not isinstance(names, Sequence) else names
    if not listed:
        raise OptionError(f"Name at least one precision: {', '.join(PRECISIONS)}.")
    return list(dict.fromkeys(map(parse_precision, listed)))

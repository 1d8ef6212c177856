"""Reads and writes the metadata in model.onnx and text_model.onnx that lets each be used on its own."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from seq2onnx.errors import FolderError
from seq2onnx.formats import protobuf
from seq2onnx.formats.json_files import Json
from seq2onnx.formats.manifest import Shapes

METADATA_KEY = "seq2onnx"
_VERSION = 1
_METADATA_FIELD = 14  # of ONNX's ModelProto


def file_name(precision: str, is_default: bool, with_tokenizer: bool) -> str:
    """Return a model.onnx's or text_model.onnx's file name, which includes any non-default precision."""
    return f"{'text_' if with_tokenizer else ''}model{'' if is_default else f'_{precision}'}.onnx"


@dataclass(frozen=True)
class SingleFile:
    """The metadata in a model.onnx or text_model.onnx: its checkpoint, sizes and built-in options."""

    source: str  # this and the next are the manifest's
    revision: str | None
    precision: str
    shapes: Shapes
    with_tokenizer: bool
    generation: Json  # the options that are built in, where they differ from `GenerationOptions()`
    languages: list[str]  # the codes that `tgt_lang` chooses between
    version: int = _VERSION

    def as_metadata(self) -> str:
        """Serialize this record as the JSON string that an ONNX file's metadata holds."""
        return json.dumps(asdict(self), ensure_ascii=False)

    @classmethod
    def read(cls, path: Path) -> SingleFile | None:
        """Read seq2onnx's metadata from an ONNX file, or return None if the file has none."""
        try:
            with protobuf.mapped(path) as data:
                entries = (field for field in protobuf.fields(data) if field.number == _METADATA_FIELD)
                pairs = [protobuf.by_number(data, entry) for entry in entries]
                metadata = {
                    protobuf.text(data, pair.get(1)): protobuf.text(data, pair.get(2)) for pair in pairs
                }
        except (FolderError, ValueError):
            return None
        if METADATA_KEY not in metadata:
            return None
        try:
            fields = json.loads(metadata[METADATA_KEY])
            if fields["version"] > _VERSION:
                raise FolderError(f"{path} is from a newer seq2onnx. Upgrade seq2onnx, or export it again.")
            return cls(**fields | {"shapes": Shapes(**fields["shapes"])})
        except (ValueError, KeyError, TypeError) as error:
            raise FolderError(f"{path} is damaged ({error!r}). Export the model again.") from error

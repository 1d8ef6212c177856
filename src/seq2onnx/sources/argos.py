"""Recognizes an Argos Translate package, zipped or unpacked, and reads its metadata."""

import msgspec

from seq2onnx.errors import CheckpointError
from seq2onnx.sources.archive import METADATA
from seq2onnx.sources.hub import Source, read_json


class Package(msgspec.Struct, frozen=True):
    """An Argos package's language pair, and the token that starts its every output, if there is one."""

    from_code: str | None = None
    to_code: str | None = None
    target_prefix: str | None = None


def read_package(source: Source) -> Package | None:
    """Read an Argos package's metadata, and none of its weights. Return None for any other kind of model."""
    if not {METADATA, "model/model.bin"} <= set(source.files()):
        return None
    try:
        return msgspec.convert(read_json(source, METADATA), Package)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{METADATA} in {source.label} is not valid ({error}). Repair it.") from error

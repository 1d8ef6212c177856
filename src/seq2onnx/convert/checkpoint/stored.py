"""Exposes the tensors of a memory-mapped weights file, whatever the file's format."""

from __future__ import annotations

import mmap
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from seq2onnx.convert.tensor import Tensor
from seq2onnx.errors import CheckpointError

FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
# Left on names by torch.compile, by DistributedDataParallel, and by models that wrap a base model.
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.|model\.)+")


@dataclass
class Stored:
    """Holds the tensors read from weights files, by name, and the reason why any others are unusable."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    # Name to reason. Kept rather than raised, so that one message can list every fault.
    unusable: dict[str, str] = field(default_factory=dict)


def plain_name(name: str) -> str:
    """Return a tensor's name without the prefixes that wrappers add, such as `module.` and `model.`."""
    return _WRAPPERS.sub("", name)


def map_file(path: Path) -> mmap.mmap:
    """Map a weights file into memory, read-only. The mapping lives as long as any array that views it."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
            _refuse_impostor(path, start)
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check the file's access.") from error


def _refuse_impostor(path: Path, start: bytes) -> None:
    if not start:
        raise CheckpointError(f"{path} is empty. Download or save it again.")
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there, or pass the Hub id."
        )
    if start.startswith(b"GGUF"):
        raise CheckpointError(f"{path} is a GGUF file. Export the original checkpoint it was made from.")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise CheckpointError(
            f"{path} is a web page, not the weights. Download it again, or pass the Hub id."
        )


def lazy_tensor(stored: NDArray[Any]) -> Tensor:
    """Wrap a mapped array as a Tensor. Its rows are converted to float32 on each read, if they need it."""
    array = np.atleast_1d(stored)
    return Tensor(array.shape, lambda start, stop: np.require(array[start:stop], np.float32, ["C", "A"]))

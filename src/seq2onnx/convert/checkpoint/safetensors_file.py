"""Reads safetensors files by mapping them into memory.

The safetensors library is not used, because it copies what it reads and rejects a truncated file whole.
"""

from __future__ import annotations

import json
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from seq2onnx.convert.checkpoint.stored import FLOAT_TYPES, Stored, lazy_tensor, map_file
from seq2onnx.errors import CheckpointError

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def read_safetensors(path: Path) -> Stored:
    """Return a safetensors file's tensors, which are read on demand, and the faults of any unusable ones."""
    view = memoryview(map_file(path))
    stored = Stored()
    try:
        header_size = int.from_bytes(view[:8], "little")
        if header_size > min(_MAX_HEADER_BYTES, len(view) - 8):
            raise ValueError("its header runs past the end")
        header = json.loads(bytes(view[8 : 8 + header_size]))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            _add_tensor(stored, name, entry, view[8 + header_size :], path)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is not a valid safetensors file ({error}). Download or save it again."
        ) from error
    return stored


def _add_tensor(stored: Stored, name: str, entry: dict[str, Any], data: memoryview, path: Path) -> None:
    shape, (start, stop) = entry["shape"], entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in [*shape, start, stop]):
        raise ValueError(f"{name} has an impossible shape or offset")
    dtype = FLOAT_TYPES.get(entry["dtype"])
    if dtype is None:
        stored.unusable[name] = f"stored as {entry['dtype']}, not as 16-, 32- or 64-bit floats"
    elif stop - start != prod(shape) * dtype.itemsize:
        stored.unusable[name] = f"{stop - start} bytes do not fit its shape {shape}"
    elif stop > len(data):
        stored.unusable[name] = f"truncated ({path.name} ends too early)"
    else:
        stored.tensors[name] = lazy_tensor(np.frombuffer(data[start:stop], dtype).reshape(shape))

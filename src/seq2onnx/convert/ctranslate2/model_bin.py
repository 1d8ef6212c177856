"""Reads CTranslate2's model.bin, in binary versions 2 to 6, as named arrays that stay on the disk."""

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seq2onnx.convert.checkpoint.stored import FLOAT_TYPES, lazy_tensor, map_file
from seq2onnx.convert.tensor import Floats, Tensor
from seq2onnx.errors import CheckpointError

_TYPES_BY_ID: dict[int, Any] = {0: "<f4", 1: "i1", 2: "<i2", 3: "<i4", 4: "<f2", 5: FLOAT_TYPES["BF16"]}
_TYPES_BY_SIZE: dict[int, Any] = {4: "<f4", 2: "<i2", 1: "i1"}  # before version 4
_OLD_INT16_SCALE = np.array(1000, np.float32)
# The kinds of model that are encoder-decoder transformers, and their heads where no variable says.
_DEFAULT_HEADS = {"TransformerBase": 8, "TransformerBig": 16, "TransformerSpec": 8}


class ModelFile:
    """The variables of a model.bin: its weights, and the scalars that describe its architecture."""

    def __init__(self, path: Path, label: str) -> None:
        self.path, self.label = path, label
        self._data, self._position = map_file(path), 0
        self.version = self._number("I")
        if not 2 <= self.version <= 6:
            raise self.damaged(f"its binary version is {self.version}, and CTranslate2's 2 to 6 can be read")
        kind, revision = self._text(), self._number("I")
        if kind not in _DEFAULT_HEADS or not 2 <= revision <= 7:
            raise CheckpointError(
                f"{label} holds CTranslate2's {kind[:80]!r} in revision {revision}. Only an encoder-decoder "
                "text model can be imported: a TransformerSpec in revisions 2 to 7."
            )
        self.default_heads = _DEFAULT_HEADS[kind]
        self.variables = {self._text(): self._array() for _ in range(self._number("I"))}
        self._originals: dict[str, str] = {}
        self._tensors: dict[str, Tensor] = {}
        for _ in range(self._number("I") if self.version >= 3 else 0):
            alias, name = self._text(), self._text()
            self.variables[alias], self._originals[alias] = self._variable(name), name

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """Return a weight of this shape, in which None is any size. Tied weights are one object."""
        name = self._originals.get(name, name)
        found = self._variable(name).shape
        if len(found) != len(shape) or any(a != (b or a) for a, b in zip(found, shape, strict=True)):
            raise self.damaged(f"{name} has the shape {list(found)}, which does not fit the other weights")
        if name not in self._tensors:
            self._tensors[name] = self._dequantized(name)
        return self._tensors[name]

    def scalar(self, name: str, default: float | None = None) -> Any:
        """Return a variable that is one number: a flag, a count or a factor."""
        if name not in self.variables and default is not None:
            return default
        value = self._variable(name)
        if value.size != 1 or not abs(value.item()) < 1 << 16:
            raise self.damaged(f"{name} is not a single number of a usual size")
        return value.item()

    def damaged(self, cause: str) -> CheckpointError:
        """Make the error for a model.bin that is not what CTranslate2 writes."""
        remedy = "Download or convert it again."
        return CheckpointError(f"model.bin in {self.label} cannot be read: {cause}. {remedy}")

    def _variable(self, name: str) -> NDArray[Any]:
        if name not in self.variables:
            raise self.damaged(f"it lacks {name[:200]!r}")
        return self.variables[name]

    def _dequantized(self, name: str) -> Tensor:
        """Wrap a stored weight. Integers are divided by their scale, which is for each row or for all."""
        values, scale = self.variables[name], self.variables.get(f"{name}_scale")
        if values.dtype.kind != "i":
            return lazy_tensor(values)
        if scale is None and values.dtype == np.int16:
            scale = _OLD_INT16_SCALE
        if scale is None or values.ndim != 2 or scale.size not in (1, len(values)) or not (scale > 0).all():
            raise self.damaged(f"{name} holds integers, and has no usable scale")
        scales = np.broadcast_to(scale.astype(np.float32).reshape(-1, 1), (len(values), 1))

        def read_rows(start: int, stop: int) -> Floats:
            return values[start:stop].astype(np.float32) / scales[start:stop]

        return Tensor(values.shape, read_rows)

    def _advance(self, size: int) -> int:
        """Step over the next `size` bytes, if the file has them, and return where they start."""
        start, self._position = self._position, self._position + size
        if self._position > len(self._data):
            raise self.damaged(f"it ends after {len(self._data):,} bytes, and needs {self._position:,}")
        return start

    def _number(self, code: str) -> int:
        return int(struct.unpack_from(f"<{code}", self._data, self._advance(struct.calcsize(code)))[0])

    def _text(self) -> str:
        start = self._advance(self._number("H"))
        return self._data[start : self._position].removesuffix(b"\0").decode(errors="replace")

    def _array(self) -> NDArray[Any]:
        shape = [self._number("I") for _ in range(self._number("B"))]
        code, size = self._number("B"), self._number("I")
        types, size = (_TYPES_BY_ID, size) if self.version >= 4 else (_TYPES_BY_SIZE, size * code)
        dtype, count = np.dtype(types.get(code, "i1")), math.prod(shape)
        if code not in types or len(shape) > 3 or not count or size != count * dtype.itemsize:
            raise self.damaged(f"the type, shape and size before byte {self._position:,} do not agree")
        return np.frombuffer(self._data, dtype, count, self._advance(size)).reshape(shape)

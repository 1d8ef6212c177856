"""Reads files written by `torch.save`, in the zip and the legacy layout, without PyTorch."""

from __future__ import annotations

import io
import mmap
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from seq2onnx.convert.checkpoint.safe_pickle import ForbiddenName, checked_dict, read_pickle, setting
from seq2onnx.convert.checkpoint.stored import FLOAT_TYPES, Stored, lazy_tensor, map_file
from seq2onnx.errors import CheckpointError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES: dict[str, np.dtype[Any]] = {
    "Double": FLOAT_TYPES["F64"],
    "Float": FLOAT_TYPES["F32"],
    "Half": FLOAT_TYPES["F16"],
    "BFloat16": FLOAT_TYPES["BF16"],
    "Long": np.dtype("int64"),
    "Int": np.dtype("int32"),
    "Short": np.dtype("int16"),
    "Char": np.dtype("int8"),
    "Byte": np.dtype("uint8"),
    "Bool": np.dtype("bool"),
}
_DAMAGE = (
    *(ValueError, TypeError, LookupError, OverflowError, EOFError, OSError),
    *(RuntimeError, struct.error, zipfile.BadZipFile),
)


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: np.dtype[Any]
    size: int  # in elements, as are all offsets and strides


@dataclass(frozen=True)
class _View:
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def read_torch_file(path: Path) -> Stored:
    """Return the tensors of a PyTorch or Lightning weights file, without running any code from it."""
    mapped = map_file(path)
    try:
        state, data = _read_zip(path, mapped) if mapped[:4] == b"PK\x03\x04" else _read_legacy(mapped)
        if isinstance(state, dict) and isinstance(state.get("state_dict"), dict):
            state = state["state_dict"]  # Lightning saves the optimizer and its settings beside this
        if not isinstance(state, dict):
            raise ValueError("it holds no dictionary of tensors")
        if path.suffix == ".ckpt" and not any(isinstance(view, _View) for view in state.values()):
            raise CheckpointError(
                f"{path} has no tensors under state_dict, where Lightning saves them. Its entries are: "
                f"{', '.join(list(state)[:20])}. Load it in PyTorch and save the model with save_pretrained."
            )
        stored = Stored()
        for name, view in state.items():
            _add_tensor(stored, name, view, data, path)
    except ForbiddenName as error:
        raise CheckpointError(
            f"{path} is a pickle that names {error}, which is not needed for plain weights, so it was not "
            "loaded. If you trust it, load it in PyTorch and save the model with save_pretrained."
        ) from error
    except _DAMAGE as error:
        raise CheckpointError(
            f"{path} is truncated, damaged or not a PyTorch weights file ({str(error)[:200]}). "
            "Download or save it again."
        ) from error
    return stored


def _read_zip(path: Path, mapped: mmap.mmap) -> tuple[object, dict[str, memoryview]]:
    with zipfile.ZipFile(path) as archive:
        listed = archive.infolist()
    entries = {entry.filename.partition("/")[2]: _entry_bytes(mapped, entry) for entry in listed}
    if "data.pkl" not in entries:
        raise ValueError("it is a zip archive of something else")
    if entries.get("byteorder", b"little") != b"little":
        raise ValueError("it was saved on a big-endian machine")
    state = read_pickle(io.BytesIO(entries["data.pkl"]), _ALLOWED, _storage)
    return state, {name.removeprefix("data/"): data for name, data in entries.items()}


def _entry_bytes(mapped: mmap.mmap, entry: zipfile.ZipInfo) -> memoryview:
    if entry.compress_type != zipfile.ZIP_STORED and entry.file_size:
        # torch.save compresses only a TorchScript program's code.
        raise ValueError("it is a compressed archive, which torch.save does not write")
    # The entry's own header may be padded differently from the one in the archive's directory.
    name_size, extra_size = struct.unpack_from("<HH", mapped, entry.header_offset + 26)
    start = entry.header_offset + 30 + name_size + extra_size
    return memoryview(mapped)[start : start + entry.file_size]


def _read_legacy(mapped: mmap.mmap) -> tuple[object, dict[str, memoryview]]:
    """Read the old `torch.save` layout, which is five pickles and then each storage's length and bytes."""
    storages: dict[str, _Storage] = {}

    def note_storage(reference: Any) -> _Storage:
        storage = _storage(reference)
        return storages.setdefault(storage.key, storage)

    def next_pickle() -> Any:
        return read_pickle(cast("IO[bytes]", mapped), _ALLOWED, note_storage)

    if next_pickle() != _LEGACY_MAGIC:
        raise ValueError("it was not written by torch.save")
    _version, _system, state, keys = (next_pickle() for _ in range(4))
    if not all(isinstance(key, str) for key in keys):
        raise ValueError("its list of storages is malformed")
    data, position = {}, mapped.tell()
    for key in keys:
        start = position + 8
        position = start + storages[key].size * storages[key].dtype.itemsize
        if start <= len(mapped) and int.from_bytes(mapped[start - 8 : start], "little") != storages[key].size:
            raise ValueError("a storage has the wrong length")
        data[key] = memoryview(mapped)[start:position]
    return state, data


def _add_tensor(stored: Stored, name: str, view: object, data: dict[str, memoryview], path: Path) -> None:
    if not isinstance(view, _View):
        stored.unusable[name] = "not a tensor"
        return
    dtype, buffer = view.storage.dtype, data.get(view.storage.key, memoryview(b""))
    spans = ((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    last = view.offset + sum(spans)
    if dtype not in FLOAT_TYPES.values():
        stored.unusable[name] = f"stored as {dtype}, not as 16-, 32- or 64-bit floats"
    elif 0 in view.shape:
        stored.unusable[name] = "empty (DeepSpeed and FSDP save such placeholders for weights not gathered)"
    elif (last + 1) * dtype.itemsize > len(buffer):
        stored.unusable[name] = f"truncated (its data in {path.name} ends too early)"
    else:
        # frombuffer holds the buffer itself, so the mapping cannot close under the view.
        raw = np.frombuffer(buffer, np.uint8)
        strides = tuple(stride * dtype.itemsize for stride in view.strides)
        array = np.ndarray(view.shape, dtype, raw, view.offset * dtype.itemsize, strides)
        stored.tensors[name] = lazy_tensor(array)


def _storage(reference: Any) -> _Storage:
    kind, dtype, key, _device, size, *view_of_storage = reference
    well_typed = isinstance(dtype, np.dtype) and isinstance(key, str) and _are_sizes([size])
    if not well_typed or kind != "storage" or any(view_of_storage):
        raise ValueError("a storage is malformed")
    return _Storage(key, dtype, size)


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, *training_state: Any) -> _View:
    lazily_negated = any(training_state[2:])
    if not isinstance(storage, _Storage) or lazily_negated or len(shape) > 32 or len(shape) != len(strides):
        raise ValueError("a tensor is malformed")
    if not _are_sizes([offset, *shape, *strides]):
        raise ValueError("a tensor has an impossible shape")
    return _View(storage, offset, tuple(shape), tuple(strides))


def _are_sizes(numbers: list[Any]) -> bool:
    return all(type(number) is int and 0 <= number < 1 << 48 for number in numbers)


# What a Lightning checkpoint's hyperparameters, callbacks and schedulers are commonly made of.
_SETTINGS = {
    "argparse": "Namespace",
    "builtins __builtin__": "dict list set int long float bool str unicode",
    "collections": "Counter defaultdict",
    "datetime": "timedelta",
    "_codecs": "encode",
    "numpy": "dtype",
    "numpy.core.multiarray numpy._core.multiarray": "scalar",
    "pathlib pathlib._local": "PosixPath WindowsPath",
    "torch": "Size device float32 float16 bfloat16",
    "typing": "Any",
    "lightning.fabric.utilities.data lightning_fabric.utilities.data": "AttributeDict",
    "lightning.pytorch.utilities.parsing pytorch_lightning.utilities.parsing": "AttributeDict",
    "pytorch_lightning.callbacks.early_stopping": "EarlyStopping",
    "pytorch_lightning.callbacks.model_checkpoint": "ModelCheckpoint",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode StringNode",
}
_ALLOWED: dict[str, object] = {
    **{
        f"{module}.{name}": setting
        for modules, names in _SETTINGS.items()
        for module in modules.split()
        for name in names.split()
    },
    "collections.OrderedDict": checked_dict,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, _requires_grad, _hooks: tensor,
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGE_TYPES.items()},
}

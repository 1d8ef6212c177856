"""Converts arrays to and from PyTorch without importing it, since a caller with tensors already has."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Convert = Callable[[Array], Any]  # to the caller's kind of array


class Device(str):
    """A device's name, which PyTorch takes for a device. It also has the `type` of a `torch.device`."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    @property
    def type(self) -> str:
        """The kind of device: "cpu" or "cuda"."""
        return str(self)


def dtype_named(name: str) -> Any:
    """Return PyTorch's type of this name in a program that uses PyTorch, and otherwise NumPy's."""
    return getattr(sys.modules["torch"], name) if has_torch() else np.dtype(name)


def dtype_name(dtype: object) -> str:
    """Return the plain name of a type, such as "float16" for `torch.float16`."""
    return str(dtype).removeprefix("torch.")


def has_torch() -> bool:
    """Tell whether the program has imported PyTorch."""
    return sys.modules.get("torch") is not None


def is_tensor(value: object) -> bool:
    """Tell whether a value is a PyTorch tensor."""
    return has_torch() and isinstance(value, sys.modules["torch"].Tensor)


def to_numpy(value: Any) -> Array:
    """Convert a tensor, an array or nested lists to a NumPy array."""
    return np.asarray(value.detach().cpu() if is_tensor(value) else value)


def converter_like(example: Any) -> Convert:
    """Return a function that converts an array to the kind, and the device, of `example`."""
    return (lambda array: to_torch(array).to(example.device)) if is_tensor(example) else np.array


def to_torch(array: Array) -> Any:
    """Copy an array into a PyTorch tensor."""
    return sys.modules["torch"].tensor(array)


def default_converter() -> Convert:
    """Return a function that converts arrays to tensors if PyTorch is imported, and else copies them."""
    return to_torch if has_torch() else np.array


def converter_for(callback: object, callers: Convert) -> Convert:
    """Return the function that converts a callback's arguments to NumPy arrays or to PyTorch tensors.

    Transformers' own classes, and those derived from them, work only on tensors.
    """
    is_theirs = any(kind.__module__.startswith("transformers.") for kind in type(callback).__mro__)
    return default_converter() if is_theirs and callers is np.array else callers


def sample_seeds(count: int, seed: int | None) -> list[int]:
    """Derive a seed for each sample. Without `seed`, PyTorch gives one, so that `set_seed` repeats them."""
    if seed is None and has_torch():
        seed = int(sys.modules["torch"].randint(1 << 62, ()))
    return [int(each) for each in np.random.default_rng(seed).integers(1 << 62, size=count)]

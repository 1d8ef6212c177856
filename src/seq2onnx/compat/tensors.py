"""To and from PyTorch, which is never imported here: a caller who has tensors has imported it."""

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
        return str(self)


def dtype_named(name: str) -> Any:
    """PyTorch's type of this name for a program that uses PyTorch, and otherwise NumPy's."""
    return getattr(sys.modules["torch"], name) if has_torch() else np.dtype(name)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def has_torch() -> bool:
    return sys.modules.get("torch") is not None


def is_tensor(value: object) -> bool:
    return has_torch() and isinstance(value, sys.modules["torch"].Tensor)


def to_numpy(value: Any) -> Array:
    return np.asarray(value.detach().cpu() if is_tensor(value) else value)


def converter_like(example: Any) -> Convert:
    return (lambda array: to_torch(array).to(example.device)) if is_tensor(example) else np.array


def to_torch(array: Array) -> Any:
    return sys.modules["torch"].tensor(array)


def default_converter() -> Convert:
    """Where no array came in: tensors for a program that uses PyTorch."""
    return to_torch if has_torch() else np.array


def converter_for(callback: object, callers: Convert) -> Convert:
    """Transformers' own classes, and those derived from them, work on tensors alone."""
    is_theirs = any(kind.__module__.startswith("transformers.") for kind in type(callback).__mro__)
    return default_converter() if is_theirs and callers is np.array else callers


def sample_seeds(count: int, seed: int | None) -> list[int]:
    """Without a seed they come from PyTorch, so that Transformers' `set_seed` repeats a sample."""
    if seed is None and has_torch():
        seed = int(sys.modules["torch"].randint(1 << 62, ()))
    return [int(each) for each in np.random.default_rng(seed).integers(1 << 62, size=count)]

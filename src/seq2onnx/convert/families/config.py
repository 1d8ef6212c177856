"""Reads checked values from config.json, with the family's defaults for those that it leaves out."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NoReturn

from seq2onnx.convert.checkpoint import Checkpoint
from seq2onnx.errors import CheckpointError
from seq2onnx.formats.families import FAMILIES
from seq2onnx.formats.schema import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
_MAX_LAYERS = 1000
_RESTORE = "Restore the config that was saved with the weights."


class ModelConfig:
    """Gives typed values from config.json, and raises an error that names any key with a bad value."""

    def __init__(self, checkpoint: Checkpoint, *section: str) -> None:
        """Wrap a model's config, or the nested config that the keys in `section` lead to."""
        self._name, self._prefix, saved = checkpoint.base.label, "", checkpoint.config
        for key in section:
            self.values = saved
            if not isinstance(saved := saved.get(key, {}), dict):
                self.refuse(key, "an object")
            self._prefix += f"{key}."
        self.family = family = FAMILIES[checkpoint.config["model_type"]]
        self._nulls = {key for key, value in saved.items() if value is None}
        stated = {key: value for key, value in saved.items() if value is not None}
        self.values = family.defaults | family.token_ids | stated

    def get(self, key: str, default: object = None) -> Any:
        return self.values.get(key, default)

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 1 << 24) -> int:
        """Return a config value that must be a whole number from `least` to `most`."""
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            self.refuse(key, f"a whole number from {least} to {most}")
        return value

    def depth(self, key: str, default: int | None = None) -> int:
        """Return a config value that must be a valid number of layers."""
        return self.count(key, default, most=_MAX_LAYERS)

    def epsilon(self, key: str) -> float:
        """Return a config value that must be a valid epsilon for a norm."""
        value = self.get(key)
        if type(value) not in (int, float) or not 0 <= value < 1:
            self.refuse(key, "a small positive number")
        return float(value)

    def positive(self, key: str) -> float:
        return self.checked_positive(key, self.get(key))

    def checked_positive(self, key: str, value: Any) -> float:
        """Return a config value if it is a positive number, or else raise an error that names `key`."""
        if type(value) not in (int, float) or not 1e-9 < value < 1e12:
            self.refuse(key, "a positive number" if value is self.get(key) else "made of positive numbers")
        return float(value)

    def cap(self, key: str) -> float | None:
        """Return a soft-capping limit. A null in the config means no cap, rather than the default one."""
        return None if key in self._nulls or self.get(key) is None else self.positive(key)

    def flag(self, key: str, default: bool | None = None) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            self.refuse(key, "true or false")
        return bool(value)

    def choice(self, key: str, choices: Collection[str]) -> str:
        value = self.get(key)
        if not isinstance(value, str) or value not in choices:
            self.refuse(key, f"one of {', '.join(choices)}")
        return value

    def activation(self, key: str, prefix: str = "") -> Activation:
        """Return the activation function that a setting names, after an optional prefix such as "gated-"."""
        return _ACTIVATIONS[self.choice(key, [prefix + name for name in _ACTIVATIONS]).removeprefix(prefix)]

    def refuse(self, key: str, expected: str, remedy: str = _RESTORE) -> NoReturn:
        raise CheckpointError(
            f"config.json in {self._name} has {self._prefix}{key} = {self.get(key)!r}, "
            f"but it must be {expected}. {remedy}"
        )

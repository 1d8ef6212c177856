"""Extracts a model's own tensors from a training module that held it, such as Lightning's or TRL's."""

from __future__ import annotations

import re

from seq2onnx.convert.checkpoint.stored import Stored, plain_name
from seq2onnx.errors import CheckpointError, notify

# Every family has numbered decoder layers. BART's lie one `model.` deeper than its head.
_DECODER_LAYER = re.compile(r"(?P<prefix>(?:[^.]+\.)*?)(?:model\.)?decoder\.(?:block|layers)\.\d+\.")
_VALUE_HEAD = re.compile(r"(^|\.)v_head\.")


def is_value_head(name: str) -> bool:
    """Return whether a tensor belongs to the value head that TRL adds for reinforcement learning."""
    return bool(_VALUE_HEAD.search(name))


def unwrap(label: str, stored: Stored) -> Stored:
    """Remove the prefix that a training module put on each tensor's name, and drop any value head."""
    names = [*stored.tensors, *stored.unusable]
    if skipped := list(filter(is_value_head, names)):
        notify(f"The value head of {label} is skipped, as only training uses it: {', '.join(skipped)}.")
    names = [name for name in names if not is_value_head(name)]
    prefix = _prefix(label, names)
    if outside := [name for name in names if not name.startswith(prefix)]:
        raise CheckpointError(
            f"{label} holds a model under {prefix!r}, and these tensors outside it: {', '.join(outside)}. "
            "Remove them only if generation does not use them."
        )
    return Stored(
        {name.removeprefix(prefix): stored.tensors[name] for name in names if name in stored.tensors},
        {name.removeprefix(prefix): stored.unusable[name] for name in names if name in stored.unusable},
    )


def _prefix(label: str, names: list[str]) -> str:
    """Return a training module's prefix on the tensor names, or "" if `plain_name` removes it anyway."""
    found = sorted({layer["prefix"] for layer in map(_DECODER_LAYER.match, names) if layer})
    if not any(map(plain_name, found)):
        return ""
    if len(found) > 1:
        raise CheckpointError(
            f"{label} holds {len(found)} models, whose names start with {' and '.join(map(repr, found))}. "
            "Load it in PyTorch and save the one that you want with save_pretrained."
        )
    return found[0]

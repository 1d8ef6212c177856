"""Reads a Transformers checkpoint as a config and lazy tensors, without PyTorch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from seq2onnx.convert.checkpoint.adapter import Adapter, is_adapter
from seq2onnx.convert.checkpoint.config import read_config
from seq2onnx.convert.checkpoint.tying import (
    saved_by_transformers_5,
    tie_as_transformers_4,
    tie_as_transformers_5,
)
from seq2onnx.convert.checkpoint.weight_files import read_weights
from seq2onnx.convert.checkpoint.wrappers import unwrap
from seq2onnx.convert.tensor import Tensor
from seq2onnx.sources.hub import Source

__all__ = ["Checkpoint", "open_checkpoint"]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Holds a model's config and its tensors by name, with any adapter merged in."""

    source: Source
    base: Source  # has the config and tokenizer: the base model for an adapter, otherwise `source`
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    unusable: dict[str, str] = field(default_factory=dict)  # tensors that cannot be read, and why
    from_transformers_5: bool = False


def open_checkpoint(source: Source) -> Checkpoint:
    """Read a model or an adapter, and resolve its tied weights as Transformers would."""
    adapter = Adapter(source) if is_adapter(source) else None
    base = adapter.locate_base() if adapter else source
    config = read_config(base)
    stored = unwrap(base.label, read_weights(base))
    from_transformers_5 = saved_by_transformers_5(config, stored)
    if from_transformers_5:
        stored = tie_as_transformers_5(config, stored)
    else:
        stored = tie_as_transformers_4(base.label, config, stored)
    if adapter:
        config, stored = adapter.merge(config, stored)
    return Checkpoint(source, base, config, stored.tensors, stored.unusable, from_transformers_5)

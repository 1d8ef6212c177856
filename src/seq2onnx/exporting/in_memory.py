"""Saves Transformers and PEFT objects as folders, so that they are exported like any saved checkpoint."""

from __future__ import annotations

import copy
import os
import re
from pathlib import Path
from typing import Any, Protocol

from seq2onnx.errors import CheckpointError, ExportError, TokenizerError


class Saveable(Protocol):
    """A Transformers model or tokenizer, or a PEFT model."""

    def save_pretrained(self, save_directory: str, /) -> object: ...


def is_name(value: object) -> bool:
    """Say whether a value is a Hub id or a path, and not an object in memory."""
    return isinstance(value, str | os.PathLike)


def save_model(model: Any, scratch: Path) -> Path:
    """Save a model inside `scratch`, and return its folder. The model keeps its weights and its adapters."""
    if not (hasattr(model, "save_pretrained") and hasattr(model, "config")):
        raise CheckpointError(
            f"The model is a {type(model).__name__}. Pass a Hub id, a folder, or a Transformers or PEFT "
            "model. For one that is wrapped for distributed training, pass its `module`."
        )
    origin = Path(getattr(model.config, "name_or_path", "")).name or model.config.model_type
    folder = scratch / "model" / re.sub(r"[^\w.-]|^\.", "_", origin)  # the export records this name
    _save(_merged(model) if hasattr(model, "get_base_model") else model, folder)
    return folder


def save_tokenizer(tokenizer: Any, scratch: Path) -> Path:
    """Save a Transformers tokenizer inside `scratch`, and return its folder."""
    if not (hasattr(tokenizer, "save_pretrained") and hasattr(tokenizer, "get_vocab")):
        raise TokenizerError(
            f"The tokenizer is {'missing' if tokenizer is None else f'a {type(tokenizer).__name__}'}. "
            "Pass a Transformers tokenizer, a Hub id or a folder as `tokenizer`."
        )
    _save(tokenizer, scratch / "tokenizer")
    return scratch / "tokenizer"


def _merged(model: Any) -> Any:
    """Return a copy of a PEFT model with its adapter merged into the weights.

    Saving the model would write only the adapter, and its base may have changed since it was loaded.
    """
    if not hasattr(model.base_model, "merge_and_unload"):
        raise CheckpointError(
            f"{type(model.active_peft_config).__name__} makes an adapter that cannot be merged into the "
            "weights, so it cannot be exported. Use one that can, such as LoRA."
        )
    embeddings = model.get_input_embeddings(), model.get_output_embeddings()
    if model.config.tie_word_embeddings and any(hasattr(each, "base_layer") for each in embeddings):
        raise CheckpointError(
            "The adapter changes one use of the tied embeddings, and merging it in memory would change them "
            "all. Save it with save_pretrained and export that folder."
        )
    return copy.deepcopy(model).merge_and_unload()


def _save(value: Any, folder: Path) -> None:
    try:
        value.save_pretrained(str(folder))
    except OSError as error:
        raise ExportError(f"Cannot write {folder}: {error}. Free some space, or set TMPDIR.") from error

"""Reads a checkpoint's config.json, and refuses early a model that cannot be exported."""

from __future__ import annotations

import posixpath
import re
from typing import Any

from seq2onnx.convert.checkpoint.weight_files import lightning_files, refuse_other_formats
from seq2onnx.errors import CheckpointError
from seq2onnx.formats.classifiers import is_classifier
from seq2onnx.formats.families import FAMILIES
from seq2onnx.sources.hub import Source, read_json

_GENERATING_CLASS = "(ForConditionalGeneration|WithLMHeadModel|MTModel|Model|ForSequenceClassification)"
_OTHER_KINDS = {
    "a decoder-only model": r"ForCausalLM$|(?<!With)LMHeadModel$",
    "an encoder-only model": r"EncoderModel$|ForMaskedLM$|(?i:bert)",
    "a model with a task head that generates no text": r"Classification$|ForQuestionAnswering$",
}


def read_config(source: Source) -> dict[str, Any]:
    """Return config.json as it was saved, with `model_type` inferred if it is missing."""
    if "config.json" not in source.files():
        _refuse_missing_config(source)
    config = read_json(source, "config.json")
    saved = config.get("architectures")
    classes = [str(name) for name in saved] if isinstance(saved, list) else []
    config["model_type"] = config.get("model_type") or _model_type_of(classes)
    if config["model_type"] is None:
        refuse_other_formats(source)
    _refuse_other_models(source, config["model_type"], classes)
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise CheckpointError(
            f"{source.label} is already quantized with {method or 'bitsandbytes'}. "
            "Export the original checkpoint, with --precision int8 or int4 for a small one."
        )
    return config


def _model_type_of(classes: list[str]) -> str | None:
    for model_type, family in FAMILIES.items():
        if any(re.fullmatch(family.name + _GENERATING_CLASS, name) for name in classes):
            return model_type
    return None


def _refuse_other_models(source: Source, model_type: object, classes: list[str]) -> None:
    remedy = f"seq2onnx exports encoder-decoder models of these types: {', '.join(FAMILIES)}."
    remedy += " Of classifiers, it exports BART's and mBART's for whole sequences."
    for kind, pattern in _OTHER_KINDS.items():
        if classes and not is_classifier(classes) and all(re.search(pattern, name) for name in classes):
            raise CheckpointError(f"{source.label} is {kind} ({classes[0]}). {remedy}")
    if model_type is None:
        raise CheckpointError(f"config.json in {source.label} has no model_type. Add it. {remedy}")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(f"{source.label} has the unsupported model_type {model_type!r}. {remedy}")


def _refuse_missing_config(source: Source) -> None:
    configs = [name for name in source.files() if name.endswith(("/config.json", "/adapter_config.json"))]
    inner = [posixpath.dirname(name) for name in configs]
    if beside := [name for name in lightning_files(source) if "/" not in name or not inner]:
        raise CheckpointError(
            f"{source.label} has {', '.join(beside)} but no config.json, which gives the model's shape. Put "
            "that of the model that training started from in this folder"
            f"{'' if source.is_local else ' once you have downloaded it'}, with its tokenizer's files."
        )
    if inner:
        # Shorter first, so that checkpoint-500 comes before checkpoint-1000.
        folders = sorted(set(inner), key=lambda name: (len(name), name))
        remedy = (
            f"Pass one of them, such as {source.name}/{folders[-1]}"
            if source.is_local
            else f"Export one of them, as with --subfolder {posixpath.join(source.subfolder, folders[-1])}"
        )
        raise CheckpointError(
            f"{source.label} holds no model itself, but these subfolders do: {', '.join(folders)}. {remedy}."
        )
    refuse_other_formats(source)
    raise CheckpointError(f"{source.label} has no config.json. Pass the folder that save_pretrained wrote.")

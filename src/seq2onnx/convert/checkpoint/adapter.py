"""Merges a PEFT adapter, LoRA or IA3, into its base model a few rows at a time."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from seq2onnx.convert.checkpoint.adapter_settings import MERGE_ADVICE, AdapterSettings
from seq2onnx.convert.checkpoint.stored import Stored, plain_name
from seq2onnx.convert.checkpoint.tying import DECODER, ENCODER, HEAD, SHARED
from seq2onnx.convert.checkpoint.weight_files import model_file, read_adapter_weights, read_weights
from seq2onnx.convert.checkpoint.wrappers import is_value_head, unwrap
from seq2onnx.convert.tensor import Floats, Tensor
from seq2onnx.errors import CheckpointError, HubError, notify
from seq2onnx.formats.families import FAMILIES
from seq2onnx.sources.hub import Source, locate

_PART_NAME = re.compile(r"(?P<module>.+?)\.(lora|ia3)_(?P<part>.+)")
_EMBEDDINGS = (SHARED, ENCODER, DECODER)


def is_adapter(source: Source) -> bool:
    return "adapter_config.json" in source.files()


class Adapter:
    """A PEFT adapter's folder, which can find its base model and merge itself into it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._settings = AdapterSettings(source)

    def locate_base(self) -> Source:
        """Find the base model: in the adapter's own folder, at a local path, or on the Hub."""
        source = self._source
        if _holds_a_model(source):
            notify(
                f"{source.label} holds both a model and an adapter, so the adapter is applied to that model, "
                "as in Transformers. If the model is already merged, remove adapter_config.json."
            )
            return source
        name, revision = self._settings.get("base_model_name_or_path"), self._settings.get("revision")
        remedy = (
            "Set base_model_name_or_path in its adapter_config.json to the base model's folder or Hub id."
        )
        if not name or not isinstance(name, str):
            raise CheckpointError(f"The adapter {source.label} names no base model. {remedy}")
        try:
            # A relative path was written from the folder that training ran in, often one above the adapter.
            starts = [Path(), Path(source.name), *Path(source.name).parents] if source.is_local else []
            for start in starts:
                if (start / name / "config.json").is_file():
                    return replace(locate(start / name), variant=source.variant)
            return replace(locate(name, str(revision) if revision else None), variant=source.variant)
        except (HubError, OSError) as error:
            raise CheckpointError(
                f"Cannot find {name}, the base model of the adapter {source.label}. {remedy} ({error})"
            ) from error

    def merge(self, config: dict[str, Any], base: Stored) -> tuple[dict[str, Any], Stored]:
        """Return the base model's config and tensors with the adapter applied. The tensors stay lazy."""
        saved = read_adapter_weights(self._source)
        whole, updates = _split(saved.tensors)
        if not updates and not saved.unusable:
            raise CheckpointError(
                f"The adapter {self._source.label} holds no LoRA or IA3 weights. Save it again."
            )
        self._refuse_unclear_embeddings(updates)
        tensors = {plain_name(name): tensor for name, tensor in base.tensors.items()}
        self._drop_unused_shared(tensors, whole)
        _name_tied_weights(tensors, whole, config)
        tensors |= whole
        faults = base.unusable | saved.unusable
        for module, parts in updates.items():
            if fault := self._fault(module, parts, tensors):
                faults[f"{module}.{'ia3' if self._settings.is_ia3 else 'lora'}_*"] = fault
            elif self._settings.is_ia3:
                tensors |= _rescaled(plain_name(module), parts["l"], tensors)
            else:
                tensors |= self._merged(module, parts, tensors)
        return _fit_vocabulary(config, tensors, whole), Stored(tensors, faults)

    def _refuse_unclear_embeddings(self, updates: dict[str, dict[str, Tensor]]) -> None:
        """Refuse LoRA on an embedding, whose effect on tied weights differs between library versions."""
        if adapted := [module for module, parts in updates.items() if "embedding_A" in parts]:
            raise CheckpointError(
                f"The adapter {self._source.label} has an embedding in target_modules "
                f"({', '.join(adapted)}), which is not supported. {MERGE_ADVICE}"
            )

    def _drop_unused_shared(self, tensors: dict[str, Tensor], whole: dict[str, Tensor]) -> None:
        """Drop the adapter's copy of the `shared` embedding, unless it adds tokens.

        PEFT trains that copy, but no layer reads it.
        """
        copy, original = whole.get(SHARED), _first_embedding(tensors)
        if "shared" not in str(self._settings.get("modules_to_save")) or not copy or not original:
            return
        if copy.shape != original.shape:
            return
        del whole[SHARED]
        if not copy.equals(original):
            notify(
                f"In the adapter {self._source.label}, {SHARED} is skipped: PEFT's copy of it is read by "
                "neither the encoder nor the decoder. To train the embeddings, put embed_tokens in "
                "modules_to_save."
            )

    def _fault(self, module: str, parts: dict[str, Tensor], tensors: dict[str, Tensor]) -> str | None:
        """Return why the adapter's parts for one layer do not fit the base model, or None if they do."""
        weight = tensors.get(f"{plain_name(module)}.weight")
        if weight is None or len(weight.shape) != 2:
            return "the adapter changes a layer that its base model lacks"
        (outputs, inputs), found = weight.shape, {part: tensor.shape for part, tensor in parts.items()}
        if self._settings.is_ia3:
            if found in ({"l": (outputs, 1)}, {"l": (1, inputs)}):
                return None
            return f"the adapter has {found}, which fits neither side of {list(weight.shape)}"
        rank = int(self._settings.rank(module))
        expected: dict[str, tuple[int, ...]] = {"A": (rank, inputs), "B": (outputs, rank)}
        if self._settings.get("use_dora"):
            expected["magnitude_vector"] = (outputs,)
        if self._settings.get("lora_bias"):
            if f"{plain_name(module)}.bias" not in tensors:
                return "lora_bias is set, but this layer of the base model has no bias"
            expected["B.bias"] = (outputs,)
        if found != expected or rank < 1:
            return f"the adapter has {found}, but its settings and base model imply {expected}"
        return None

    def _merged(self, module: str, parts: dict[str, Tensor], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        name, scale = plain_name(module), np.float32(self._settings.scale(module))
        weight = tensors[f"{name}.weight"]

        def read_rows(start: int, stop: int) -> Floats:
            # In float64, so that a row's float32 value does not hang on the rows read with it.
            update = parts["B"].read_rows(start, stop).astype(np.float64) @ parts["A"].read()
            update *= scale
            update += weight.read_rows(start, stop)
            if magnitudes := parts.get("magnitude_vector"):  # DoRA learns each row's length separately.
                update *= (magnitudes.read_rows(start, stop) / np.linalg.norm(update, axis=1))[:, None]
            return update.astype(np.float32)

        merged = {f"{name}.weight": Tensor(weight.shape, read_rows)}
        if "B.bias" in parts:
            bias = tensors[f"{name}.bias"].read() + scale * parts["B.bias"].read()
            merged[f"{name}.bias"] = Tensor.of(bias)
        return merged


def _first_embedding(tensors: dict[str, Tensor]) -> Tensor | None:
    return next((tensors[name] for name in _EMBEDDINGS if name in tensors), None)


def _holds_a_model(source: Source) -> bool:
    """Return whether an adapter's folder also holds a model's weights.

    TRL saves a pytorch_model.bin beside its adapter with nothing but the value head, which does not count.
    """
    if model_file(source) is None:
        return False
    stored = read_weights(source)
    if all(map(is_value_head, [*stored.tensors, *stored.unusable])):
        unwrap(source.label, stored)  # for its notice
        return False
    return True


def _rescaled(name: str, scales: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a layer's weight and bias with IA3's scales applied.

    A column of scales applies to the layer's outputs, and a row to a feed-forward layer's inputs.
    """
    weight, bias = tensors[f"{name}.weight"], tensors.get(f"{name}.bias")
    factors = scales.read()
    merged = {f"{name}.weight": weight.times(factors)}
    if bias and scales.shape == (*bias.shape, 1):
        merged[f"{name}.bias"] = Tensor.of(bias.read() * factors[:, 0])
    return merged


def _split(saved: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, dict[str, Tensor]]]:
    """Split an adapter's tensors into full replacements of base weights, and LoRA or IA3 parts by module."""
    whole: dict[str, Tensor] = {}
    updates: dict[str, dict[str, Tensor]] = {}
    for saved_name, tensor in saved.items():
        name = saved_name.removeprefix("base_model.model.")
        if found := _PART_NAME.fullmatch(name):
            updates.setdefault(found["module"], {})[found["part"].removesuffix(".weight")] = tensor
        elif ".original_module." not in name:
            whole[plain_name(re.sub(r"\.(base_layer|modules_to_save)\.", ".", name))] = tensor
    return whole, updates


def _name_tied_weights(tensors: dict[str, Tensor], whole: dict[str, Tensor], config: dict[str, Any]) -> None:
    """List a tied tensor under each of its names, since an adapter can change just one of its uses."""
    family = FAMILIES[config["model_type"]]
    if family.tied_names is not None:
        saved = [tensors[name] for name in family.tied_names if name in tensors]
        if saved and family.is_tied(config):
            tensors |= {name: saved[0] for name in family.tied_names if name not in tensors}
        return
    if SHARED in whole:
        tensors |= dict.fromkeys(_EMBEDDINGS, whole[SHARED])
    if embedding := _first_embedding(tensors):
        for name in (ENCODER, DECODER):
            tensors.setdefault(name, embedding)
        if family.is_tied(config):
            tensors.setdefault(HEAD, tensors[DECODER])


def _fit_vocabulary(
    config: dict[str, Any], tensors: dict[str, Tensor], whole: dict[str, Tensor]
) -> dict[str, Any]:
    """Return the config with the vocabulary size of the adapter's embedding, and resize the logits' bias.

    An adapter trained with added tokens carries the resized embedding, but not the resized config.
    """
    if SHARED not in whole:
        return config
    size = whole[SHARED].shape[0]
    bias = tensors.get("final_logits_bias")
    if bias and len(bias.shape) == 2:
        padding = [(0, 0), (0, max(0, size - bias.shape[1]))]
        tensors["final_logits_bias"] = Tensor.of(np.pad(bias.read()[:, :size], padding))
    return config | {key: size for key in ("vocab_size", "decoder_vocab_size") if key in config}

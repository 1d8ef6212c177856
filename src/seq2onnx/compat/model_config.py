"""Provides `model.config`, and decides a call's settings from it and `model.generation_config`."""

from __future__ import annotations

import copy
from types import SimpleNamespace
from typing import Any

from seq2onnx.compat.settings import UNSET, GenerationConfig, as_settings, settings_of
from seq2onnx.errors import OptionError, notify
from seq2onnx.formats.families import family_of, is_t5
from seq2onnx.formats.json_files import Json
from seq2onnx.model import Model
from seq2onnx.options import defaults
from seq2onnx.options.defaults import CHECKPOINT_KEY, CONFIG_KEYS, LEGACY_KEYS, OUTPUT_SETTINGS, TOKEN_KEYS

GENERATION_KEYS = frozenset((*CONFIG_KEYS, *LEGACY_KEYS, *TOKEN_KEYS))
# What every config has in Transformers, whether or not it was saved.
_COMMON: Json = {
    **LEGACY_KEYS,
    **dict.fromkeys((*TOKEN_KEYS, "prefix", "task_specific_params")),
    **dict.fromkeys(("is_encoder_decoder", "return_dict", "use_cache"), True),
    **dict.fromkeys(("is_decoder", "output_attentions", "output_hidden_states"), False),
}
# The names that all models share, with T5's name and then BART's.
_ALIASES = {
    "hidden_size": ("d_model", "d_model"),
    "num_attention_heads": ("num_heads", "encoder_attention_heads"),
    "num_hidden_layers": ("num_layers", "encoder_layers"),
}


class ModelConfig(SimpleNamespace):
    """Holds the checkpoint's config.json as attributes, which a caller may change between calls."""

    def to_dict(self) -> Json:
        """Return the model config's attributes as a new dict."""
        return dict(vars(self))

    def update(self, values: Json) -> None:
        """Set the model config's attributes from a dict."""
        vars(self).update(values)

    def get_text_config(self, *_: object, **__: object) -> ModelConfig:
        """Return this config, which is already that of a text model."""
        return self


class Configs:
    """Builds `model.config` and `model.generation_config` as Transformers would, and tracks their edits."""

    def __init__(self, model: Model, name: str) -> None:
        tokenizer = model.runner.tokenizer
        config, saved = _checkpoint_files(tokenizer.model_config, tokenizer.generation_config)
        self._config = _with_defaults(config, is_t5(tokenizer.model_config))
        self._config |= dict.fromkeys(("name_or_path", "_name_or_path"), name)

        exported = settings_of(model)
        unedited = as_settings(defaults.checkpoint_settings(config, saved), config)
        # Options given to the export and edits to its files win over both of the checkpoint's files.
        self._edits = {key: value for key, value in exported.items() if value != unedited[key]}
        self._generation = (as_settings(saved, config) if saved else _settings_in(config)) | self._edits
        self._generation["_from_model_config"] = saved is None or bool(saved.get("_from_model_config"))

    def model_config(self) -> ModelConfig:
        """Make a new copy of the model's config."""
        return ModelConfig(**copy.deepcopy(self._config))

    def generation_config(self) -> GenerationConfig:
        """Make a new copy of the model's generation config."""
        return GenerationConfig(**copy.deepcopy(self._generation))

    def follow(self, config: Any, generation_config: Any) -> Any:
        """Return the model's generation config, updated for the caller's edits to `model.config`.

        One that was made from the model's config is made from it again, unless the caller has changed it.
        """
        values = config.to_dict()
        if not (self._is_unchanged(generation_config) and defaults.has_generation_settings(values)):
            return generation_config
        changes = {key: value for key, value in self._changes(values).items() if key in GENERATION_KEYS}
        rebuilt = _settings_in(values) | self._edits | changes | {"_from_model_config": True}
        version = {"transformers_version": self._generation["transformers_version"]}
        if rebuilt | version == generation_config.to_dict():
            return generation_config
        self._generation = copy.deepcopy(rebuilt)
        return self.generation_config()

    def report_unused(self, config: Any, settings: Json, remedy: str) -> None:
        """Warn of the caller's changes to the model's config that a call's `settings` do not reflect."""
        changes, family = self._changes(config.to_dict()), family_of(self._config)
        if "tie_word_embeddings" in changes and is_t5(self._config):  # it also decides the output's scale
            raise OptionError("tie_word_embeddings cannot change in a loaded model. Edit its config.json.")
        if fixed := ", ".join(key for key in changes if family and key in family.defaults):
            notify(f"A loaded model keeps its shape, so these changes to its config have no effect: {fixed}.")
        in_effect = UNSET | settings
        unused = [key for key in changes if key in GENERATION_KEYS and in_effect.get(key) != changes[key]]
        if unused:
            notify(
                "As in Transformers 4.57, these changes to the model's config have no effect here: "
                f"{', '.join(unused)}. {remedy}"
            )

    def _changes(self, values: Json) -> Json:
        """Return the model config's entries that the caller changed. None unsets any but a token id."""
        stated = {key: value for key, value in values.items() if value is not None or key not in TOKEN_KEYS}
        changed = {key: value for key, value in stated.items() if value != self._config.get(key)}
        return {key: UNSET.get(key) if value is None else value for key, value in changed.items()}

    def _is_unchanged(self, generation_config: Any) -> bool:
        """Tell whether a generation config was made from a model's config, and not changed since."""
        if not getattr(generation_config, "_from_model_config", False):
            return False
        if isinstance(generation_config, GenerationConfig):
            return generation_config.to_dict() == self._generation
        return getattr(generation_config, "_original_object_hash", None) == hash(generation_config)


def _settings_in(config: Json) -> Json:
    """Return the values of the generation config that Transformers makes from a model's config."""
    outputs = {key: bool(config.get(key)) for key in OUTPUT_SETTINGS}
    outputs["return_dict_in_generate"] = any(outputs.values())
    return as_settings(defaults.config_settings(config) | outputs, config)


def _checkpoint_files(config: Json, generation: Json) -> tuple[Json, Json | None]:
    """Recover a checkpoint's config.json and generation_config.json, if any, from the exported copies."""
    if isinstance(record := config.get(CHECKPOINT_KEY), dict):
        return config | record.get("config", {}), record.get("generation_config")
    if defaults.recorded_overrides(config) is not None:  # an earlier release, which kept no record
        return config | {key: generation[key] for key in CONFIG_KEYS.keys() & generation.keys()}, None
    return config, None if generation == config else generation


def _with_defaults(config: Json, has_t5_names: bool) -> Json:
    """Add what Transformers' config class supplies where config.json is silent."""
    family = family_of(config)
    # Gemma's defaults are for each stack's own section.
    shapes = family.defaults if family and family.architecture != "gemma" else {}
    values = _COMMON | shapes | defaults.with_family_settings(config) | defaults.config_settings(config)
    for alias, (t5_name, bart_name) in _ALIASES.items():
        values[alias] = values.get(t5_name if has_t5_names else bart_name, values.get(alias))
    return values

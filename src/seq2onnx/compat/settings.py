"""Generation settings under Transformers' names, which override one another as they do in 4.57."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import chain
from types import SimpleNamespace
from typing import Any

from seq2onnx.errors import OptionError, notify
from seq2onnx.model import Model
from seq2onnx.options import GenerationOptions
from seq2onnx.options.defaults import SUPPLIED_LENGTH_KEY, TOKEN_KEYS, TRANSFORMERS_MAX_LENGTH
from seq2onnx.options.generation import LENGTH_LIMITS, OPTIONS, convert
from seq2onnx.options.transformers_names import UNSUPPORTED, WITHOUT_EFFECT
from seq2onnx.storage.json_files import Json

OUTPUT_SETTINGS = ("return_dict_in_generate", "output_scores", "output_logits")
# `tokenizer` comes with stop_strings, for which the model's own serves.
_NOT_OPTIONS = frozenset(
    (*OUTPUT_SETTINGS, *WITHOUT_EFFECT, "tokenizer", "_from_model_config", "_commit_hash")
)


class GenerationConfig(SimpleNamespace):
    """Settings as attributes, which a caller may change between calls."""

    def to_dict(self) -> Json:
        return dict(vars(self))

    def update(self, **settings: Any) -> None:
        vars(self).update(settings)


def checkpoint_settings(model: Model) -> Json:
    tokenizer = model.runner.tokenizer
    saved = tokenizer.model_config | tokenizer.generation_config
    settings = {name: getattr(model.defaults, name) for name in OPTIONS}
    for name, value in settings.items():
        if isinstance(value, tuple):
            settings[name] = value[0] if len(value) == 1 and name.endswith("_token_id") else value or None
    if settings["max_length"] == saved.get(SUPPLIED_LENGTH_KEY):
        settings["max_length"] = None
    return settings | {
        "bos_token_id": saved.get("bos_token_id"),
        "pad_token_id": saved.get("pad_token_id", tokenizer.pad_id),
        "transformers_version": tokenizer.generation_config.get("transformers_version"),
    }


def with_generation_config(own: Json, config: Any, use_model_defaults: bool | None) -> Json:
    """A caller's config in place of the model's, which fills its gaps if it was saved by 4.50 or later."""
    if isinstance(config, GenerationConfig):
        return config.to_dict()
    if not isinstance(config, Mapping) and not hasattr(config, "to_diff_dict"):
        raise OptionError(
            f"generation_config is a {type(config).__name__}. Pass a GenerationConfig or a dict."
        )
    chosen = dict(config) if isinstance(config, Mapping) else config.to_diff_dict()
    if use_model_defaults is None:
        version = re.findall(r"\d+", own.get("transformers_version") or "4.57")
        use_model_defaults = [*map(int, version[:2])] >= [4, 50]
    kept = own if use_model_defaults else {name: own.get(name) for name in TOKEN_KEYS}
    return kept | {name: value for name, value in chosen.items() if value is not None or name == "top_k"}


def has_length(settings: Json) -> bool:
    """Whether `max_length` is anything but Transformers' placeholder."""
    return settings.get("max_length") not in (None, TRANSFORMERS_MAX_LENGTH)


def warn_of_overruled_lengths(settings: Json, given: Json) -> None:
    for wins, loses in LENGTH_LIMITS:
        if given.get(loses) is not None and settings.get(wins) is not None:
            notify(
                f"{loses}={given[loses]} has no effect: as in Transformers 4.57, {wins}={settings[wins]} "
                f"wins over it. Pass {wins} instead."
            )


def as_options(standing: Json, given: Json) -> GenerationOptions:
    """A call's arguments over the settings that stand for every call."""
    settings, given = _options_among(standing | given), _options_among(given)
    warn_of_overruled_lengths(settings, given)
    if (
        settings.get("max_new_tokens") is None
        and given.get("max_length") is None
        and not has_length(settings)
    ):
        settings["max_new_tokens"] = TRANSFORMERS_MAX_LENGTH
    lengths = set(chain.from_iterable(LENGTH_LIMITS))
    return GenerationOptions(**settings).merge({name: given[name] for name in given.keys() - lengths})


def _options_among(settings: Json) -> Json:
    """Refuses by name whatever would change the output and is not an option."""
    options = {}
    for name, value in settings.items():
        value = value.tolist() if hasattr(value, "tolist") else value
        is_off = name not in OPTIONS and (value is None or value == UNSUPPORTED.get(name, False))
        if name == "task" and value is not None:
            raise OptionError("task is not an argument here. Pass it to pipeline, or to Model.generate.")
        if name not in _NOT_OPTIONS and not is_off:
            convert(name, value)
            options[name] = value
    return options

"""Resolves generation settings under Transformers' names, which override one another as in 4.57."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from types import SimpleNamespace
from typing import Any

from seq2onnx.errors import OptionError, notify
from seq2onnx.formats.json_files import Json
from seq2onnx.model import Model
from seq2onnx.options import GenerationOptions
from seq2onnx.options.defaults import (
    OUTPUT_SETTINGS,
    SUPPLIED_LENGTH_KEY,
    TOKEN_KEYS,
    TRANSFORMERS_MAX_LENGTH,
    with_token_ids,
    without_placeholders,
)
from seq2onnx.options.generation import LENGTH_LIMITS, OPTIONS, SAMPLING, convert
from seq2onnx.options.kinds import FLAG, STOPPING
from seq2onnx.options.transformers_names import UNSUPPORTED, WITHOUT_EFFECT, explain_transformers_name

# `tokenizer` comes with stop_strings, for which the model's own serves. `labels` comes with a training batch.
# remove_invalid_values matters only for NaN scores or a ban on every token, and both are errors here.
_NOT_OPTIONS = frozenset(
    (
        *(*OUTPUT_SETTINGS, *WITHOUT_EFFECT, "tokenizer", "labels", "return_dict", "trust_remote_code"),
        *("remove_invalid_values", "_from_model_config", "_commit_hash"),
    )
)
# Transformers 4.57 fetches these searches from the Hub. Here their own options choose them.
_BUILT_IN_SEARCHES = tuple(f"transformers-community/{name}-beam-search" for name in ("group", "constrained"))
_OFF_BELOW_ZERO = ("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size")
# What a setting is when nothing has set it.
UNSET: Json = {
    **{name: None if option.default == () else option.default for name, option in OPTIONS.items()},
    **dict.fromkeys(OUTPUT_SETTINGS, False),
    **dict.fromkeys((*TOKEN_KEYS, "transformers_version")),
    "max_length": TRANSFORMERS_MAX_LENGTH,
}


class GenerationConfig(SimpleNamespace):
    """Holds generation settings as attributes, which a caller may change between calls."""

    def __getattr__(self, name: str) -> Any:
        """Return the default, usually None, of a Transformers generation setting that seq2onnx lacks."""
        if not explain_transformers_name(name):
            raise AttributeError(f"A generation config has no {name}.")
        return True if name == "use_cache" else None

    def to_dict(self) -> Json:
        """Return the settings as a new dict."""
        return dict(vars(self))

    def update(self, **settings: Any) -> Json:
        """Set generation settings by name, and return an empty dict, since none is left unused."""
        vars(self).update(settings)
        return {}


def settings_of(model: Model) -> Json:
    """Return a loaded model's defaults as the values of a generation config."""
    tokenizer = model.runner.tokenizer
    saved = tokenizer.model_config | tokenizer.generation_config
    settings = {name: getattr(model.defaults, name) for name in OPTIONS}
    settings |= {name: tokenizer.generation_config.get(name) for name in OUTPUT_SETTINGS}
    if settings["max_length"] == saved.get(SUPPLIED_LENGTH_KEY):
        settings["max_length"] = None
    return as_settings(saved | settings, {}) | {
        "pad_token_id": saved.get("pad_token_id", tokenizer.pad_id),
        "transformers_version": tokenizer.generation_config.get("transformers_version"),
    }


def as_settings(saved: Json, config: Json) -> Json:
    """Turn saved settings into a generation config's values. `config` supplies missing token ids."""
    settings = dict(UNSET)
    for name, value in with_token_ids(without_placeholders(saved), config).items():
        if name in UNSET:
            with suppress(OptionError):  # loading has warned of it
                settings[name] = convert(name, value) if name in OPTIONS else value
    for name, value in settings.items():
        if isinstance(value, tuple):
            is_lone_id = len(value) == 1 and name.endswith("_token_id")
            settings[name] = value[0] if is_lone_id else value or None
    return settings


def read_settings(config: Any) -> Json:
    """Return the values of a generation config, which may be ours or one of Transformers'."""
    return dict(config.to_diff_dict() if hasattr(config, "to_diff_dict") else config.to_dict())


def with_generation_config(own: Json, config: Any, use_model_defaults: bool | None) -> Json:
    """Return the settings for a call that brings its own generation config.

    The model's settings, `own`, fill its gaps if Transformers 4.50 or later saved them.
    """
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
    """Tell whether `max_length` is set to anything but Transformers' placeholder."""
    return settings.get("max_length") not in (None, TRANSFORMERS_MAX_LENGTH)


def warn_of_overruled_lengths(settings: Json, given: Json) -> None:
    """Warn where a given `max_length` or `min_length` loses to a count of new tokens."""
    for wins, loses in LENGTH_LIMITS:
        if given.get(loses) is not None and settings.get(wins) is not None:
            notify(
                f"{loses}={given[loses]} has no effect: as in Transformers 4.57, {wins}={settings[wins]} "
                f"wins over it. Pass {wins} instead."
            )


def as_options(standing: Json, given: Json) -> GenerationOptions:
    """Merge a model's default settings with one call's arguments, into generation options."""
    merged = standing | given
    samples = bool(merged.get("do_sample"))
    settings, given = _options_among(merged, samples), _options_among(given, samples)
    longest = merged.get("max_new_tokens") or merged.get("max_length")
    if isinstance(longest, float) and not longest.is_integer():  # no step is then exactly the last
        settings["forced_eos_token_id"] = given["forced_eos_token_id"] = None
    warn_of_overruled_lengths(settings, given)
    has_max_length = given.get("max_length") is not None or has_length(settings)
    if settings.get("max_new_tokens") is None and not has_max_length:
        settings["max_new_tokens"] = TRANSFORMERS_MAX_LENGTH
    lengths = set(chain.from_iterable(LENGTH_LIMITS))
    return GenerationOptions(**settings).merge({name: given[name] for name in given.keys() - lengths})


def _options_among(settings: Json, samples: bool) -> Json:
    """Extract the generation options from Transformers-style settings, and refuse unsupported settings."""
    options = {}
    for name, value in settings.items():
        value = value.tolist() if hasattr(value, "tolist") else value
        is_off = name not in OPTIONS and (value is None or value == UNSUPPORTED.get(name, False))
        if name == "task" and value is not None:
            raise OptionError("task is not an argument here. Pass it to pipeline, or to Model.generate.")
        if name in _NOT_OPTIONS or is_off or (name == "custom_generate" and value in _BUILT_IN_SEARCHES):
            continue
        value = _as_transformers_reads(name, value) if name in OPTIONS else value
        try:
            convert(name, value)
        except OptionError:
            if samples or name not in SAMPLING:
                raise
            value = None  # Transformers checks these only when it samples
        options[name] = value
    return options


def _as_transformers_reads(name: str, value: Any) -> Any:
    """Turn a number that Transformers takes loosely, such as a length of 12.0, into what it means."""
    kind = OPTIONS[name].metadata["kind"]
    if type(value) not in (int, float) or not math.isfinite(value):
        return value
    if kind in (FLAG, STOPPING):
        return bool(value) if value in (0, 1) else value
    if value < 0 and name in _OFF_BELOW_ZERO:
        return 0
    if value < 0 and name == "eos_token_id":  # a common way never to stop
        return None
    if name in ("top_p", "typical_p"):
        return min(value, 1.0)
    is_whole = kind.name == "integer" and value == int(value)
    return math.ceil(value) if is_whole or name in LENGTH_LIMITS[0] else value

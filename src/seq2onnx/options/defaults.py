"""Reads a checkpoint's generation settings, to store them in an export or to use them as defaults."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from seq2onnx.errors import CheckpointError, OptionError, notify
from seq2onnx.formats.families import family_of, transformers_major
from seq2onnx.formats.json_files import Json, read_configs
from seq2onnx.options.generation import (
    DEFAULT_NEW_TOKENS,
    LENGTH_LIMITS,
    OPTIONS,
    GenerationOptions,
    convert,
)
from seq2onnx.options.transformers_names import UNSUPPORTED

TRANSFORMERS_MAX_LENGTH = 20
OVERRIDES_KEY = "seq2onnx_generation_overrides"
SUPPLIED_LENGTH_KEY = "seq2onnx_supplied_max_length"  # for a checkpoint that sets no length
CHECKPOINT_KEY = "seq2onnx_checkpoint"  # what the export changed in config.json, and the generation config
OUTPUT_SETTINGS = ("return_dict_in_generate", "output_scores", "output_logits")
TOKEN_KEYS = ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id")
# The generation settings that every config has in Transformers 4, with the values that mean "not set".
LEGACY_KEYS: Json = {
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("do_sample", "early_stopping", "remove_invalid_values"), False),
    **dict.fromkeys(("output_scores", "return_dict_in_generate"), False),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    "diversity_penalty": 0.0,
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty", "length_penalty"), 1.0),
    "top_k": 50,
    "max_length": TRANSFORMERS_MAX_LENGTH,
}
_NEWER_KEYS = """
    max_new_tokens min_new_tokens max_time stop_strings min_p epsilon_cutoff eta_cutoff renormalize_logits
    encoder_repetition_penalty sequence_bias force_words_ids prompt_lookup_num_tokens
"""
# The settings that an export moves out of config.json. transformers.js could not run with the output's two.
CONFIG_KEYS: Json = {
    **UNSUPPORTED,
    **{key: OPTIONS[key].default for key in _NEWER_KEYS.split()},
    **{key: unset for key, unset in LEGACY_KEYS.items() if key not in OUTPUT_SETTINGS},
}


def read_defaults(folder: Path) -> GenerationOptions:
    """Read a folder's default options from its generation_config.json, or else from its config.json."""
    config, saved = read_configs(folder)
    options = as_options(_settings(config, saved))
    # A checkpoint's own prefix is for pipelines and tasks alone.
    is_default = (recorded_overrides(config) or {}).get("prefix")
    return replace(options, prefix=config.get("prefix", "")) if is_default else options


def recorded_overrides(config: Json) -> Json | None:
    """Return the generation options given at export, as config.json records them, or None if it does not."""
    record = config.get(OVERRIDES_KEY)
    return record if isinstance(record, dict) else None


def as_options(settings: Json) -> GenerationOptions:
    """Turn a checkpoint's settings into options. One that cannot be used is dropped, with a warning."""
    settings = {key: value for key, value in settings.items() if key not in ("prefix", "task")}
    for name, off in UNSUPPORTED.items():
        if settings.get(name) not in (None, off):
            notify(f"The checkpoint sets {name}={settings[name]!r}, which is not supported and is ignored.")
    values = _valid_values(settings)
    try:
        return GenerationOptions(**values)
    except OptionError as error:
        notify(f"The checkpoint's sampling and num_return_sequences settings are ignored: {error}")
        values.update(do_sample=False, num_return_sequences=1, num_beam_groups=1, choices=None)
        return GenerationOptions(**values)


def generation_config(config: Json, saved: Json | None, overrides: Json, max_positions: int | None) -> Json:
    """Build an export's generation_config.json from the checkpoint's files and the export's options.

    An override of None removes a setting.
    """
    config = with_family_settings(config)
    settings = without_placeholders(checkpoint_settings(config, saved))
    # This flag would make Transformers rebuild the settings from config.json.
    settings.pop("_from_model_config", None)
    for spellings in LENGTH_LIMITS:
        if any(overrides.get(key) is not None for key in spellings):
            settings |= dict.fromkeys(spellings)
    settings = with_token_ids(settings | overrides, config)
    if "eos_token_id" in settings:
        ends = settings["eos_token_id"]
        settings.setdefault("pad_token_id", ends if isinstance(ends, int) else ends[0])
    if settings.setdefault("decoder_start_token_id", settings.get("pad_token_id")) is None:
        raise CheckpointError(
            "The checkpoint names no start token. Set decoder_start_token_id in config.json."
        )
    if "max_length" not in settings and "max_new_tokens" not in settings:
        # Not max_new_tokens: in a consumer, that would win over the caller's own max_length.
        least = max(settings.get("min_length", 0), settings.get("min_new_tokens", 0) + 1)
        length = max(DEFAULT_NEW_TOKENS + 1, least)
        settings["max_length"] = min(length, max_positions or length)
    return dict(sorted(settings.items()))


def sets_length(config: Json, saved: Json | None, overrides: Json) -> bool:
    """Tell whether the checkpoint or the export's options set a maximum length."""
    settings = without_placeholders(checkpoint_settings(config, saved)) | overrides
    return any(settings.get(key) is not None for key in LENGTH_LIMITS[0])


def checkpoint_settings(config: Json, saved: Json | None) -> Json:
    """Return the settings that `generate` uses in Transformers 4.57, from a checkpoint's two files.

    A generation config that was made from config.json is made from it again, if that holds any setting.
    """
    if saved is None:
        return config_settings(config)
    if saved.get("_from_model_config") and has_generation_settings(config):
        return config_settings(config) | {"transformers_version": saved.get("transformers_version")}
    return saved


def has_generation_settings(config: Json) -> bool:
    """Tell whether a config has a generation setting other than its class's default in Transformers 4."""
    unset = LEGACY_KEYS | with_family_settings({"model_type": config.get("model_type")})
    values = config | config_settings(config)
    return any(values.get(key) not in (None, unset[key]) for key in LEGACY_KEYS)


def config_settings(config: Json) -> Json:
    """Pick the generation settings and the token ids out of a config.json."""
    config = with_family_settings(config)
    settings = {
        key: config[key] for key, unset in CONFIG_KEYS.items() if config.get(key) not in (None, unset)
    }
    if config.get("force_bos_token_to_be_generated") and config.get("model_type") == "bart":
        settings.setdefault("forced_bos_token_id", config["bos_token_id"])
    return settings | {key: config.get(key) for key in TOKEN_KEYS}


def with_family_settings(config: Json) -> Json:
    """Add the token ids and generation settings that the family's config class has by default."""
    family = family_of(config)
    return (family.token_ids | family.generation | config) if family else config


def _settings(config: Json, saved: Json) -> Json:
    settings = checkpoint_settings(config, saved) if saved else config
    if recorded_overrides(config) is None:  # an export has resolved them, so there each value means itself
        settings = without_placeholders(settings)
    return with_token_ids(settings, config)


def without_placeholders(settings: Json) -> Json:
    """Rewrite the two values that Transformers 4 saves as placeholders: max_length 20 and top_k null.

    In Transformers 5 they mean what they say.
    """
    settings = dict(settings)
    if transformers_major(settings) < 5:
        if settings.get("max_length") == TRANSFORMERS_MAX_LENGTH:  # written where no length was chosen
            del settings["max_length"]
        if "top_k" in settings and settings["top_k"] is None:  # "off", which is not the default
            settings["top_k"] = 0
    return settings


def with_token_ids(settings: Json, config: Json) -> Json:
    """Drop the settings that are null, and take missing token ids from config.json."""
    stated = {key: value for key, value in settings.items() if value is not None}
    fallbacks = [(key, config.get(key)) for key in ("eos_token_id", "pad_token_id", "decoder_start_token_id")]
    fallbacks += [("decoder_start_token_id", each.get("bos_token_id")) for each in (stated, config)]
    for key, value in fallbacks:
        if value is not None:
            stated.setdefault(key, value)
    return stated


def _valid_values(settings: Json) -> Json:
    values = {}
    for name in OPTIONS:
        if name in settings:
            try:
                values[name] = convert(name, settings[name])
            except OptionError as error:
                notify(f"One of the checkpoint's settings is ignored: {error}")
    return values

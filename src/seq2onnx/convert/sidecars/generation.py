"""The generation_config.json of an export."""

from __future__ import annotations

from seq2onnx.convert.spec import Spec
from seq2onnx.errors import CheckpointError
from seq2onnx.tokenizer.config import Json

DEFAULT_NEW_TOKENS = 256
TOKEN_KEYS = ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id")
# The generation settings that older checkpoints keep in config.json, with the values that mean "not set".
CONFIG_KEYS: Json = {
    **dict.fromkeys(("max_new_tokens", "min_new_tokens", "bad_words_ids", "suppress_tokens"), None),
    **dict.fromkeys(("begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"), None),
    "exponential_decay_length_penalty": None,
    **dict.fromkeys(("do_sample", "early_stopping", "remove_invalid_values"), False),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    "diversity_penalty": 0.0,
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty", "length_penalty"), 1.0),
    "top_k": 50,
    "max_length": 20,
}
_FAIRSEQ = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_T5 = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
# What Transformers' config classes assume when config.json is silent.
_FAMILY_DEFAULTS: dict[str, Json] = {
    "bart": {**_FAIRSEQ, "decoder_start_token_id": 2, "forced_eos_token_id": 2},
    "mbart": {**_FAIRSEQ, "forced_eos_token_id": 2},
    "m2m_100": {**_FAIRSEQ, "decoder_start_token_id": 2},
    "marian": {
        "pad_token_id": 58100,
        "eos_token_id": 0,
        "decoder_start_token_id": 58100,
        "forced_eos_token_id": 0,
    },
    "pegasus": {**_T5, "forced_eos_token_id": 1},
}


def generation_config(config: Json, saved: Json | None, overrides: Json, spec: Spec) -> Json:
    """`saved` is the checkpoint's own generation_config.json. An override of None removes a setting."""
    implied = _from_config({**_FAMILY_DEFAULTS.get(spec.family, _T5), **config})
    settings = implied if saved is None else _stated(saved)
    # This flag would make Transformers rebuild the settings from config.json.
    settings.pop("_from_model_config", None)
    for pair in (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")):
        if any(overrides.get(key) is not None for key in pair):
            settings = {key: value for key, value in settings.items() if key not in pair}
    settings = _stated({**settings, **overrides})
    _fill_token_ids(settings, implied)
    if "max_length" not in settings and "max_new_tokens" not in settings:
        # Not max_new_tokens: in a consumer, that would win over the caller's own max_length.
        least = max(settings.get("min_length", 0), settings.get("min_new_tokens", 0) + 1)
        length = max(DEFAULT_NEW_TOKENS + 1, least)
        settings["max_length"] = min(length, spec.decoder.max_length or length)
    return dict(sorted(settings.items()))


def _stated(settings: Json) -> Json:
    return {key: value for key, value in settings.items() if value is not None}


def _from_config(config: Json) -> Json:
    settings = {key: config[key] for key, unset in CONFIG_KEYS.items() if config.get(key, unset) != unset}
    if config.get("force_bos_token_to_be_generated") and config.get("model_type") == "bart":
        settings.setdefault("forced_bos_token_id", config["bos_token_id"])
    return _stated({**settings, **{key: config.get(key) for key in TOKEN_KEYS}})


def _fill_token_ids(settings: Json, implied: Json) -> None:
    for key in ("eos_token_id", "pad_token_id"):
        if key in implied:
            settings.setdefault(key, implied[key])
    if "eos_token_id" in settings:
        ends = settings["eos_token_id"]
        settings.setdefault("pad_token_id", ends if isinstance(ends, int) else ends[0])
    starts = (
        settings.get("decoder_start_token_id"),
        implied.get("decoder_start_token_id"),
        settings.get("bos_token_id"),
        implied.get("bos_token_id"),
        settings.get("pad_token_id"),
    )
    settings["decoder_start_token_id"] = next((start for start in starts if start is not None), None)
    if settings["decoder_start_token_id"] is None:
        raise CheckpointError(
            "The checkpoint names no start token. Set decoder_start_token_id in config.json."
        )

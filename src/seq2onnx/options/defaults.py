"""A checkpoint's own generation settings."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import Any

from seq2onnx.errors import FolderError, OptionError, Seq2OnnxWarning
from seq2onnx.options.generation import OPTIONS, UNSUPPORTED, GenerationOptions, convert

_TOKEN_IDS = ("decoder_start_token_id", "eos_token_id", "bos_token_id")
_TRANSFORMERS_MAX_LENGTH = 20


def read_defaults(folder: Path) -> GenerationOptions:
    """The settings in a folder's generation_config.json, or else in its config.json."""
    settings = _read_settings(folder)
    for name, off in UNSUPPORTED.items():
        if settings.get(name) not in (None, off):
            _warn(f"The checkpoint sets {name}={settings[name]!r}, which is not supported and is ignored.")
    values = _valid_values(settings)
    try:
        return GenerationOptions(**values)
    except OptionError as error:
        _warn(f"The checkpoint's sampling and num_return_sequences settings are ignored: {error}")
        values.update(do_sample=False, num_return_sequences=1)
        return GenerationOptions(**values)


def _read_settings(folder: Path) -> dict[str, Any]:
    config = _read_json(folder / "config.json")
    settings = _read_json(folder / "generation_config.json") or dict(config)
    for name in _TOKEN_IDS:
        if settings.get(name) is None:
            settings[name] = config.get(name)
    if settings["decoder_start_token_id"] is None:
        settings["decoder_start_token_id"] = settings["bos_token_id"]
    # Transformers writes this value into configs that never chose a length, and itself reads it as unset.
    if settings.get("max_length") == _TRANSFORMERS_MAX_LENGTH:
        del settings["max_length"]
    settings.pop("prefix", None)  # in a config this belongs to pipelines; generate never applies it
    return settings


def _read_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise FolderError(f"Cannot read {path}: {error}. Repair the file or export again.") from error
    if not isinstance(content, dict):
        raise FolderError(f"{path} does not hold a JSON object. Repair the file or export again.")
    return content


def _valid_values(settings: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for name in OPTIONS:
        if name in settings:
            try:
                values[name] = convert(name, settings[name])
            except OptionError as error:
                _warn(f"One of the checkpoint's settings is ignored: {error}")
    return values


def _warn(message: str) -> None:
    warnings.warn(message, Seq2OnnxWarning, stacklevel=3)

"""Reads a PEFT adapter_config.json. A setting that is switched on is either honoured or refused by name."""

from __future__ import annotations

import math
import re
from typing import Any, NoReturn

from seq2onnx.errors import CheckpointError
from seq2onnx.sources.hub import Source, read_json

MERGE_ADVICE = "Merge it in PEFT with merge_and_unload(), save the result, and export that."
_PROMPT_ADVICE = "Its virtual tokens cannot be merged into weights. Train a LoRA or IA3 adapter instead."

_HONOURED = {
    *("peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora", "use_dora"),
    *("rank_pattern", "alpha_pattern", "bias", "lora_bias", "modules_to_save", "init_lora_weights"),
    # These chose the modules to adapt, and the saved tensors show the choice.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
_HONOURED_FOR_IA3 = {
    *("peft_type", "base_model_name_or_path", "revision", "modules_to_save", "init_ia3_weights"),
    *("target_modules", "exclude_modules", "feedforward_modules"),
}
_WITHOUT_EFFECT = {
    *("task_type", "inference_mode", "auto_mapping", "peft_version", "runtime_config", "lora_dropout"),
    *("eva_config", "megatron_core", "qalora_group_size"),
    "fan_in_fan_out",  # PEFT switches it off for linear layers
}
# The other methods (PiSSA, OLoRA, LoftQ...) also alter the base weights, and do not save the result.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")


class AdapterSettings:
    """The checked settings of a LoRA or IA3 adapter."""

    def __init__(self, source: Source) -> None:
        self._name = source.label
        self._values = values = read_json(source, "adapter_config.json")
        if values.get("peft_type") not in ("LORA", "IA3"):
            self.refuse("peft_type")
        self.is_ia3 = values["peft_type"] == "IA3"
        known = _WITHOUT_EFFECT | (_HONOURED_FOR_IA3 if self.is_ia3 else _HONOURED)
        refused = [key for key, value in values.items() if value and key not in known]
        if values.get("init_lora_weights") not in _PLAIN_STARTS:
            refused.append("init_lora_weights")
        if refused:
            self.refuse(*refused)

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def rank(self, module: str) -> float:
        """Return the LoRA rank of one adapted module."""
        return self._number(module, "r", "rank_pattern")

    def scale(self, module: str) -> float:
        """Return the factor by which LoRA multiplies its update to one module's weight."""
        rank = self.rank(module)
        alpha = self._number(module, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self.get("use_rslora") else rank)

    def refuse(self, *keys: str) -> NoReturn:
        """Raise an error which says that these keys of an adapter's config are not supported."""
        settings = ", ".join(f"{key} = {self.get(key)!r}" for key in keys)
        advice = _PROMPT_ADVICE if self.get("num_virtual_tokens") else MERGE_ADVICE
        raise CheckpointError(f"The adapter {self._name} sets {settings}, which is not supported. {advice}")

    def _number(self, module: str, key: str, patterns_key: str) -> float:
        value = self._values.get(key, 8)
        try:
            for pattern, special in (self.get(patterns_key) or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    key, value = patterns_key, special
                    break
        except (re.error, AttributeError):
            self.refuse(patterns_key)
        if type(value) not in (int, float) or not math.isfinite(value):
            self.refuse(key)
        return float(value)

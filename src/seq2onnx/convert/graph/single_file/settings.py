"""Defines the generation settings that are built into `model.onnx` and `text_model.onnx`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from seq2onnx.errors import OptionError
from seq2onnx.options import GenerationOptions
from seq2onnx.options.generation import BUILT_IN, OPTIONS, SAMPLING, TOKENIZING, options_with
from seq2onnx.options.transformers_names import UNSUPPORTED

# These do nothing without do_sample or num_beam_groups, which are refused.
_IDLE = {*SAMPLING, "seed", "diversity_penalty"}


@dataclass(frozen=True)
class LoopSettings:
    """Holds the generation options and special tokens that are built into an in-graph decoding loop."""

    options: GenerationOptions  # with the target language applied
    start: int
    pad: int
    required_inputs: bool
    with_tokenizer: bool

    @property
    def beam_fill(self) -> int:
        """Return the token that pads beam search's output.

        As in Transformers, that is the end token when the padding token's id is 0.
        """
        return self.pad or next(iter(self.options.eos_token_id), 0)


def refuse_unhonoured(saved: dict[str, Any], with_tokenizer: bool) -> None:
    """Refuse the settings in a generation_config.json that the in-graph decoding loop cannot apply."""
    honoured = {*options_with(BUILT_IN), *_IDLE, *(options_with(TOKENIZING) if with_tokenizer else ())}
    off = {**UNSUPPORTED, **{name: option.default for name, option in OPTIONS.items()}}
    refused = [
        f"{name}={value!r}"
        for name, value in saved.items()
        if name in off and name not in honoured and value not in (None, [], off[name])
    ]
    if refused:
        file, flag = ("text_model", "with-tokenizer") if with_tokenizer else ("model", "single-file")
        raise OptionError(
            f"{file}.onnx cannot honour {', '.join(refused)}. Switch that off with its export flag or in the "
            f"checkpoint's generation_config.json, or export without --{flag}."
        )

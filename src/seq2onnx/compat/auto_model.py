"""`seq2onnx.AutoModelForSeq2SeqLM`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from seq2onnx.compat.call import Call
from seq2onnx.compat.opening import open_model, parse_device
from seq2onnx.compat.outputs import GenerateOutput, ScoreHistory, by_step, padded, transition_scores
from seq2onnx.compat.settings import GenerationConfig, checkpoint_settings
from seq2onnx.compat.tensors import Array, Convert, converter_like, to_numpy
from seq2onnx.errors import InputError, OptionError
from seq2onnx.model import Model
from seq2onnx.runtime.decoding.request import Output

_NO_OUTPUT_SCORE = -1e9  # Transformers' score for a beam that never finished


class AutoModelForSeq2SeqLM:
    """Stands in for Transformers' class of this name, and for Optimum's `ORTModelForSeq2SeqLM`."""

    def __init__(self, model: Model, device: str = "cpu") -> None:
        self.model = model
        self.config = SimpleNamespace(**model.runner.tokenizer.model_config)
        self.generation_config: Any = GenerationConfig(**checkpoint_settings(model))
        self.device = device

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | Path, **arguments: Any
    ) -> AutoModelForSeq2SeqLM:
        """Takes whatever `load` does, and Transformers' `dtype` and `device_map`."""
        named = [
            arguments[name]
            for name in ("device", "device_map", "provider")
            if arguments.get(name) is not None
        ]
        model = open_model(pretrained_model_name_or_path, arguments)
        return cls(model, parse_device(named[-1]) if named else "cpu")

    def eval(self) -> AutoModelForSeq2SeqLM:
        return self

    def to(self, device: object) -> AutoModelForSeq2SeqLM:
        if parse_device(device) != self.device:
            raise OptionError(
                f"A loaded model stays where it is. Pass device={str(device)!r} to from_pretrained."
            )
        return self

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise OptionError(
            "This model has no forward pass of its own. Call generate, or for the log-probabilities of given "
            "targets, model.score on its `model`."
        )

    def settings(self) -> dict[str, Any]:
        """`generation_config`, which a caller may have replaced with one of Transformers'."""
        config = self.generation_config
        return dict(config.to_diff_dict() if hasattr(config, "to_diff_dict") else config.to_dict())

    def generate(
        self,
        inputs: Any = None,
        generation_config: Any = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        prefix_allowed_tokens_fn: Any = None,
        *,
        input_ids: Any = None,
        attention_mask: Any = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        **arguments: Any,
    ) -> Any:
        """Padded sequences [inputs x num_return_sequences, length], in NumPy or PyTorch as the input is."""
        if (inputs is None) == (input_ids is None):
            raise InputError("Pass the tokenizer's input_ids once: model.generate(**tokenizer(...)).")
        input_ids = inputs if input_ids is None else input_ids
        convert = converter_like(input_ids)
        arguments |= {
            "generation_config": generation_config,
            "logits_processor": logits_processor,
            "stopping_criteria": stopping_criteria,
            "prefix_allowed_tokens_fn": prefix_allowed_tokens_fn,
        }
        # The ids come from the caller's tokenizer, with any prefix in them.
        call = Call(self.model.runner, self.settings() | {"prefix": None}, arguments, convert)
        sources = _sources(input_ids, attention_mask, call)
        prompts = _prompts(decoder_input_ids, decoder_attention_mask, len(sources), call)
        as_dict, has_beams = "return_dict_in_generate" in call.wants, call.options.num_beams > 1
        records = as_dict and (has_beams or bool(call.wants & {"output_scores", "output_logits"}))
        groups = call.decode(sources, prompts, records=records)
        requests, histories = [request for group in groups for request in group.requests], call.histories

        outputs, sequences = [], []
        for request in requests:
            wanted = request.settings.options.num_return_sequences
            found = [*(request.outputs or ()), *[Output([], _NO_OUTPUT_SCORE, "length")] * wanted][:wanted]
            outputs += found
            sequences += [request.settings.prompt[:1] + output.token_ids for output in found]
        result = GenerateOutput(sequences=convert(padded(sequences, call.fill)))
        if not as_dict:
            return result.sequences
        if has_beams and "output_scores" in call.wants:
            result["sequences_scores"] = convert(np.array([output.score for output in outputs], np.float32))
        for name in ("scores", "logits"):
            if f"output_{name}" in call.wants:
                result[name] = tuple(map(convert, by_step([getattr(each, name) for each in histories])))
        if has_beams:
            start = len(requests[0].settings.prompt)
            result["beam_indices"] = _beam_indices(
                histories, sequences, start, call.options.num_beams, convert
            )
        return result

    def compute_transition_scores(
        self, sequences: Any, scores: Sequence[Any], beam_indices: Any = None, normalize_logits: bool = False
    ) -> Any:
        """The score of each generated token, from the fields of `generate`'s output."""
        parents = None if beam_indices is None else to_numpy(beam_indices)
        found = transition_scores(to_numpy(sequences), [*map(to_numpy, scores)], parents, normalize_logits)
        return converter_like(sequences)(found)


def _matrix(value: Any, name: str, shape: tuple[int, ...] | None = None) -> Array:
    """Token ids, or with their `shape` a mask."""
    remedy = 'Call the tokenizer with padding=True and return_tensors="pt" or "np".'
    try:
        array = to_numpy(value)
    except ValueError:
        raise InputError(f"The rows of {name} differ in length. {remedy}") from None
    if shape is None and (array.ndim != 2 or not array.size or array.dtype.kind not in "iu"):
        raise InputError(
            f"{name} must be integers of shape [inputs, length], not {array.dtype} of {array.shape}. {remedy}"
        )
    if shape not in (None, array.shape):
        raise InputError(f"{name} has the shape {array.shape}, and its ids have {shape}. {remedy}")
    return array


def _sources(input_ids: Any, attention_mask: Any, call: Call) -> list[list[int]]:
    ids = _matrix(input_ids, "input_ids")
    if attention_mask is not None:
        visible = _matrix(attention_mask, "attention_mask", ids.shape) != 0
    else:  # Transformers takes the pad id for padding, unless it also ends a text
        visible = (ids != call.pad_id) | (call.pad_id in call.options.eos_token_id)
    return [row[mask].tolist() for row, mask in zip(ids, visible, strict=True)]


def _prompts(decoder_input_ids: Any, mask: Any, inputs: int, call: Call) -> list[list[int]]:
    if decoder_input_ids is None:
        return []
    ids, start = _matrix(decoder_input_ids, "decoder_input_ids"), call.options.decoder_start_token_id
    if len(ids) != inputs:
        raise InputError(f"decoder_input_ids has {len(ids)} rows for {inputs} inputs. Give one for each.")
    if mask is not None and not _matrix(mask, "decoder_attention_mask", ids.shape).all():
        raise InputError(
            "decoder_attention_mask hides tokens, which is not supported. Call generate once for each length "
            "of decoder_input_ids."
        )
    if call.options.target_prefix:
        raise OptionError(
            "decoder_input_ids and target_prefix both set how the output starts. Give only one."
        )
    opening = [start] if start is not None and (ids[:, 0] != start).all() else []
    return [opening + row for row in ids.tolist()]


def _beam_indices(
    histories: list[ScoreHistory], sequences: list[list[int]], start: int, beams: int, convert: Convert
) -> Any:
    rows = []
    for number, sequence in enumerate(sequences):
        index = number * len(histories) // len(sequences)
        rows.append([index * beams + row for row in histories[index].beam_indices(sequence, start)])
    return convert(padded(rows, -1).astype(np.int32))

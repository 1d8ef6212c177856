"""Defines `seq2onnx.AutoModelForSeq2SeqLM`, which generates token ids as Transformers' models do."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partialmethod
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from seq2onnx.compat.call import Call
from seq2onnx.compat.model_config import GENERATION_KEYS, Configs
from seq2onnx.compat.opening import DEVICE_ARGUMENTS, loaded_with, open_model, parse_device
from seq2onnx.compat.outputs import GenerateOutput, ScoreHistory, by_step, padded, transition_scores
from seq2onnx.compat.settings import read_settings, with_generation_config
from seq2onnx.compat.tensors import Array, Device, converter_like, dtype_name, dtype_named, to_numpy
from seq2onnx.errors import InputError, OptionError, notify
from seq2onnx.exporting.in_memory import is_name
from seq2onnx.formats.json_files import Json
from seq2onnx.model import Model
from seq2onnx.runtime.decoding.request import Output

_UNFINISHED_BEAM = Output([], -1e9, "length")  # with Transformers' score for a beam that never finished
_IGNORE_LEFT_PADDING = ("t5", "mt5", "umt5", "t5gemma", "t5gemma2")  # their positions are only relative


class AutoModelForSeq2SeqLM:
    """A model with the `generate` of Transformers' class of this name, which it stands in for.

    It also stands in for Optimum's `ORTModelForSeq2SeqLM`. It cannot be trained, and has no forward pass.
    """

    main_input_name = "input_ids"
    training = False

    def __init__(self, model: Model, device: str = "cpu", name: str | None = None) -> None:
        self.model, self.device = model, Device(device)
        self.name_or_path: str = loaded_with(model).get("model", "") if name is None else name
        self.configs = Configs(model, self.name_or_path)  # internal
        self.config: Any = self.configs.model_config()
        self.generation_config: Any = self.configs.generation_config()

    def __setstate__(self, state: Json) -> None:
        if "configs" not in state:  # pickled by a release whose `config` had no effect
            fresh = AutoModelForSeq2SeqLM(state["model"], state["device"])
            state = vars(fresh) | {"generation_config": state["generation_config"]}
        vars(self).update(state)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | Path, **arguments: Any
    ) -> AutoModelForSeq2SeqLM:
        """Load a model with the arguments of `load`, and Transformers' `dtype`, `device_map` and configs."""
        source = pretrained_model_name_or_path
        devices = [arguments[name] for name in DEVICE_ARGUMENTS if arguments.get(name) is not None]
        config, generation_config = arguments.pop("config", None), arguments.pop("generation_config", None)
        if not all(each is None or hasattr(each, "to_dict") for each in (config, generation_config)):
            raise OptionError(
                "config and generation_config must be Transformers' objects, not names or dicts."
            )
        changes = {key: arguments.pop(key) for key in GENERATION_KEYS & arguments.keys()}
        name = str(source) if is_name(source) else getattr(source, "name_or_path", None)
        opened = cls(open_model(source, arguments), parse_device(devices[-1]) if devices else "cpu", name)
        opened.config = copy.deepcopy(config) or opened.config
        opened.config.update(changes)
        opened.generation_config = copy.deepcopy(generation_config) or opened.generation_config
        return opened

    @property
    def dtype(self) -> Any:
        """The type of the weights that are not quantized."""
        return dtype_named("float16" if loaded_with(self.model).get("precision") == "fp16" else "float32")

    def can_generate(self) -> bool:
        """Return True. Libraries ask this before they call `generate`."""
        return True

    def eval(self) -> AutoModelForSeq2SeqLM:
        """Return the model unchanged, since it is always in evaluation mode."""
        return self

    def train(self, mode: bool = True) -> AutoModelForSeq2SeqLM:
        """Refuse to turn training on. With `mode=False`, return the model unchanged."""
        if mode:
            raise OptionError("This model only generates. Train its checkpoint in Transformers.")
        return self

    requires_grad_ = train

    def to(
        self, device: object = None, dtype: object = None, non_blocking: bool = False
    ) -> AutoModelForSeq2SeqLM:
        """Return the model if it already has this device and type, and otherwise refuse to change them."""
        if "float" in str(device):
            device, dtype = None, device
        if device is not None and parse_device(device) != self.device:
            raise OptionError(
                f"A loaded model stays where it is. Pass device={str(device)!r} to from_pretrained."
            )
        if dtype is not None and dtype_name(dtype) not in ("auto", dtype_name(self.dtype)):
            raise OptionError(
                f"A loaded model keeps its precision. Pass dtype={dtype_name(dtype)!r} to from_pretrained."
            )
        return self

    cpu, cuda = partialmethod(to, "cpu"), partialmethod(to, "cuda")
    float, half = partialmethod(to, "float32"), partialmethod(to, "float16")

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise OptionError(
            "This model has no forward pass of its own. Call generate, or for the log-probabilities of given "
            "targets, model.score on its `model`."
        )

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
        """Generate token ids for a batch of tokenized inputs, with the arguments of Transformers' method.

        It returns padded sequences [inputs x num_return_sequences, length], in NumPy or PyTorch as the input
        is. With `return_dict_in_generate`, they come in a `GenerateOutput`.
        """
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
        settings = self._settings(generation_config, arguments.get("use_model_defaults"))
        # The ids come from the caller's tokenizer, with any prefix or chat template in them.
        call = Call(self.model.runner, settings | {"prefix": None, "chat_template": None}, arguments, convert)
        sources = _sources(input_ids, attention_mask, call, self.config.model_type)
        prompts = _prompts(decoder_input_ids, decoder_attention_mask, len(sources), call)
        beams = call.options.num_beams
        as_dict, has_beams = "return_dict_in_generate" in call.wants, beams > 1
        records = as_dict and (has_beams or bool(call.wants & {"output_scores", "output_logits"}))
        groups = call.decode(sources, prompts, records=records)
        requests, histories = [request for group in groups for request in group.requests], call.histories

        outputs, sequences = [], []
        for request in requests:
            wanted = request.settings.options.num_return_sequences
            found = (request.outputs or [])[:wanted]
            found += [_UNFINISHED_BEAM] * (wanted - len(found))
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
            indices = _beam_indices(histories, sequences, len(requests[0].settings.prompt), beams)
            result["beam_indices"] = convert(indices)
        return result

    def _settings(self, given: Any, use_model_defaults: bool | None) -> Json:
        """Return the base settings for `generate`: the generation config passed to it, or the model's."""
        if given is not None:
            return with_generation_config(read_settings(self.generation_config), given, use_model_defaults)
        self.generation_config = self.configs.follow(self.config, self.generation_config)
        settings = read_settings(self.generation_config)
        self.configs.report_unused(self.config, settings, "Set them on model.generation_config.")
        return settings

    def compute_transition_scores(
        self, sequences: Any, scores: Sequence[Any], beam_indices: Any = None, normalize_logits: bool = False
    ) -> Any:
        """Return the score of each generated token, from the fields of `generate`'s output."""
        parents = None if beam_indices is None else to_numpy(beam_indices)
        found = transition_scores(to_numpy(sequences), [*map(to_numpy, scores)], parents, normalize_logits)
        return converter_like(sequences)(found)


def _matrix(value: Any, name: str, shape: tuple[int, ...] | None = None) -> Array:
    """Convert a batch of token ids to a checked array. With `shape`, the value is a mask of that shape."""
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


def _sources(input_ids: Any, attention_mask: Any, call: Call, model_type: str) -> list[list[int]]:
    """Return each input's token ids without its padding."""
    ids = _matrix(input_ids, "input_ids")
    if attention_mask is not None:
        visible = _matrix(attention_mask, "attention_mask", ids.shape) != 0
    else:  # Transformers takes the pad id for padding, unless it also ends a text
        visible = (ids != call.pad_id) | (call.pad_id in call.options.eos_token_id)
    # We remove masked tokens, but in Transformers they keep their positions. M2M100's padding has none.
    has_position = ids != call.pad_id if model_type == "m2m_100" else True
    seen = np.cumsum(visible, axis=1)
    shifts_later_tokens = ~visible & has_position & (seen < seen[:, -1:])
    if gapped := np.flatnonzero((shifts_later_tokens & (seen > 0)).any(axis=1)).tolist():
        raise InputError(
            f"At index {gapped[0]}: The input has padding or masked tokens between its other tokens, which "
            "is not supported. Remove them, or make them visible with ones in attention_mask."
        )
    if shifts_later_tokens.any() and model_type not in _IGNORE_LEFT_PADDING:
        notify(
            "Padding on the left is removed here. In Transformers it moves this model's positions, so the "
            'output may differ. Set the tokenizer\'s padding_side to "right".'
        )
    return [row[mask].tolist() for row, mask in zip(ids, visible, strict=True)]


def _prompts(decoder_input_ids: Any, mask: Any, inputs: int, call: Call) -> list[list[int]]:
    """Turn `decoder_input_ids` into a list of first decoder tokens for each input. None gives no lists."""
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


def _beam_indices(histories: list[ScoreHistory], sequences: list[list[int]], start: int, beams: int) -> Array:
    """Return, for each sequence, the row of the whole batch that each of its tokens was chosen from."""
    rows = []
    for number, sequence in enumerate(sequences):
        index = number * len(histories) // len(sequences)
        rows.append([index * beams + row for row in histories[index].beam_indices(sequence, start)])
    return padded(rows, -1).astype(np.int32)

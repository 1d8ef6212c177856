"""Defines `seq2onnx.pipeline`, which generates or classifies as Transformers' pipelines do."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from seq2onnx.compat.auto_model import AutoModelForSeq2SeqLM
from seq2onnx.compat.call import Call
from seq2onnx.compat.classifying import PIPELINES
from seq2onnx.compat.opening import LOADING_ARGUMENTS, loaded_with, open_model
from seq2onnx.compat.outputs import padded
from seq2onnx.compat.pipeline_tokenizer import HoldsTokenizer, PipelineTokenizer, as_truncation
from seq2onnx.compat.settings import (
    UNSET,
    GenerationConfig,
    has_length,
    read_settings,
    warn_of_overruled_lengths,
    with_generation_config,
)
from seq2onnx.compat.tensors import default_converter
from seq2onnx.errors import InputError, OptionError, notify
from seq2onnx.formats.json_files import Json
from seq2onnx.options.generation import OPTIONS
from seq2onnx.options.tasks import TASKS, language_pair, task_preset
from seq2onnx.runtime.groups import RequestGroup
from seq2onnx.runtime.inputs import is_missing
from seq2onnx.runtime.runner import Runner
from seq2onnx.tokenizer import Tokenizer

Records = list[dict[str, Any]]  # one input's outputs

_DEFAULTS = {"max_new_tokens": 256, "num_beams": 4}  # which win over the checkpoint's
_DEFAULT_MODELS = {
    "summarization": "sshleifer/distilbart-cnn-12-6",
    "text2text-generation": "google-t5/t5-base",
    "zero-shot-classification": "facebook/bart-large-mnli",
    **{f"translation_en_to_{language}": "google-t5/t5-base" for language in ("de", "fr", "ro")},
}
_RESULT_NAMES = {"summarization": "summary", "text2text-generation": "generated"}
_INPUT_OPTIONS = ("prefix", "src_lang", "tgt_lang", "truncation")
_NO_LIMIT = 1 << 62  # a tokenizer without a limit saves 10**30
_READ_AHEAD = 64  # texts of an iterator that are decoded together


def pipeline(task: str | None = None, model: Any = None, **arguments: Any) -> Any:
    """Make a pipeline that generates or classifies text, as Transformers 4.57's function of this name does.

    Args:
        task: "translation", "translation_XX_to_YY", "summarization", "text2text-generation",
            "zero-shot-classification" or "text-classification".
        model: Whatever `load` takes or returns, an `AutoModelForSeq2SeqLM`, or a PyTorch model.
        arguments: Those of `from_pretrained`, `tokenizer`, and defaults for every call.
    """
    if not isinstance(task, str) or not (task in TASKS or task in PIPELINES or language_pair(task)):
        names = ", ".join([*TASKS, *PIPELINES])
        raise OptionError(f"task must be one of {names} or translation_XX_to_YY, not {task!r}.")
    if model is None:
        if (model := _DEFAULT_MODELS.get(task)) is None:
            raise OptionError(f"There is no default model for {task}. Pass one as `model`.")
        notify(f"No model was named, so {task} uses {model}. Pass `model` to choose one.")
    loading = {name: arguments.pop(name) for name in {*LOADING_ARGUMENTS, "config"} & arguments.keys()}
    loading |= arguments.pop("model_kwargs", None) or {}
    if not isinstance(model, AutoModelForSeq2SeqLM):
        model = AutoModelForSeq2SeqLM.from_pretrained(model, **loading)
        loaded = model.model
    else:
        model.to(loading.pop("device", None), loading.pop("dtype", None) or loading.pop("torch_dtype", None))
        loading.pop("config", None)  # as in Transformers, a loaded model keeps its own
        if loading.get("tokenizer") is None and callable(own := loaded_with(model.model).get("tokenizer")):
            loading["tokenizer"] = own
        loaded = open_model(model.model, loading)
    tokenizer = loading.get("tokenizer") or loaded_with(loaded).get("tokenizer")
    held = PipelineTokenizer(loaded, tokenizer if callable(tokenizer) else None)
    return PIPELINES.get(task, Pipeline)(task, model, held, arguments)


class Pipeline(HoldsTokenizer):
    """A stand-in for Transformers' translation, summarization and text2text-generation pipelines.

    Each call reads the current settings of its model and its tokenizer.
    """

    def __init__(
        self, task: str, model: AutoModelForSeq2SeqLM, tokenizer: PipelineTokenizer, arguments: Json
    ) -> None:
        self.task, self.model, self.device, self._tokenizer = task, model, model.device, tokenizer
        self._model_settings = read_settings(model.generation_config)
        chosen = {name: arguments.pop(name) for name in OPTIONS.keys() - _INPUT_OPTIONS if name in arguments}
        settings = self._model_settings | {"return_dict_in_generate": False} | _DEFAULTS | chosen
        if settings["max_new_tokens"] == _DEFAULTS["max_new_tokens"] and has_length(settings):
            settings["max_new_tokens"] = None
        warn_of_overruled_lengths(settings, chosen)
        preset = task_preset(task, model.config.to_dict())
        self.prefix = preset.pop("prefix", None)
        if overruled := [name for name in chosen if preset.get(name, chosen[name]) != chosen[name]]:
            notify(
                f"As in Transformers 4.57, the checkpoint's preset for {task} wins over the pipeline's "
                f"{', '.join(sorted(overruled))}. Pass that in each call instead."
            )
        self.generation_config: Any = GenerationConfig(**settings | preset)
        self._arguments = arguments
        self._run([], {})  # refuses a bad argument now

    def __call__(self, inputs: Any = None, **arguments: Any) -> Any:
        """Generate for a text or for many, and return the results in Transformers' shapes.

        A text gives a list of dicts. A list gives a dict for each text, or a list where it has several
        outputs. A generator or a data set gives an iterator, with a list for each text.
        """
        inputs = arguments.pop("text_inputs", inputs)  # the name that LangChain uses
        if isinstance(inputs, str):
            return self._run([inputs], arguments)[0]
        is_collection = isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")
        if not is_collection or isinstance(inputs, bytes | Mapping) or hasattr(inputs, "columns"):
            raise InputError(f"Cannot read a {type(inputs).__name__}. Pass a string or a list of strings.")
        if not (isinstance(inputs, list | tuple) or hasattr(inputs, "tolist")):
            return self._iterate(iter(inputs), arguments)
        results = self._run(list(inputs), arguments)
        return [each[0] for each in results] if all(len(each) == 1 for each in results) else results

    def _iterate(self, texts: Iterator[object], arguments: Json) -> Iterator[Records]:
        size = _batch_size(self._arguments | arguments)
        whole_batches = size * math.ceil(_READ_AHEAD / size)
        while part := list(islice(texts, whole_batches)):
            yield from self._run(part, arguments)

    def _run(self, items: list[object], arguments: Json) -> list[Records]:
        for index, item in enumerate(items):
            if not isinstance(item, str) and not is_missing(item):
                raise InputError(f"At index {index}: The input is a {type(item).__name__}. Pass a string.")
        texts = ["" if is_missing(item) else item for item in items]
        given = self._arguments | arguments
        as_ids = _wants_ids(given)
        cleans_up = given.pop("clean_up_tokenization_spaces", False)
        tokenizer = self._tokenizer.current().with_settings(clean_up_tokenization_spaces=cleans_up)
        runner = Runner(self.model.model.runner.engine, tokenizer, self.model.model.defaults)
        self._translate_input_arguments(given, tokenizer)
        call = Call(runner, self._settings(given), given, default_converter())
        if "return_dict_in_generate" in call.wants:
            raise OptionError("A pipeline cannot return_dict_in_generate. Call generate on its `model`.")
        # The scheduler makes its own batches, so batch_size matters only for what callbacks see.
        size = _batch_size(given) if call.has_callbacks else max(len(texts), 1)
        groups = [group for at in range(0, len(texts), size) for group in call.decode(texts[at : at + size])]
        return [self._records(runner, group, call.fill if as_ids else None) for group in groups]

    def _settings(self, given: Json) -> Json:
        """Return a pipeline call's base generation settings, including later edits to the model's config."""
        of_model, config = read_settings(self.model.generation_config), given.get("generation_config")
        if config is not None or not isinstance(self.generation_config, GenerationConfig):
            config = self.generation_config if config is None else config
            return with_generation_config(of_model, config, given.get("use_model_defaults"))
        settings = self.generation_config.to_dict()
        earlier = UNSET | self._model_settings
        changes = {name: value for name, value in of_model.items() if value != earlier.get(name)}
        for name, value in changes.items():
            if settings.get(name) in (None, UNSET.get(name)):  # they fill only the pipeline's gaps
                settings[name] = value
        remedy = "Set them on the pipeline's generation_config."
        if unused := sorted(name for name, value in changes.items() if settings[name] != value):
            notify(
                f"As in Transformers 4.57, the pipeline's settings win over its model's "
                f"{', '.join(unused)}. {remedy}"
            )
        warn_of_overruled_lengths(settings, changes)
        self.model.configs.report_unused(self.model.config, settings, remedy)
        return settings

    def _records(self, runner: Runner, group: RequestGroup, fill: int | None) -> Records:
        """Return a dict for each of an input's outputs, with its text, or with its ids padded by `fill`."""
        name, hypotheses = _RESULT_NAMES.get(self.task, "translation"), runner.result(group).hypotheses
        if fill is None:
            return [{f"{name}_text": each.text} for each in hypotheses]
        start = group.options.decoder_start_token_id or 0
        rows = default_converter()(padded([[start, *each.token_ids] for each in hypotheses], fill))
        return [{f"{name}_token_ids": row} for row in rows]

    def _translate_input_arguments(self, given: Json, tokenizer: Tokenizer) -> None:
        """Rewrite pipeline arguments, such as `truncation` and `stop_sequence`, as generation options."""
        is_translation = self.task.startswith("translation")
        if is_translation and tokenizer.has_language_codes:
            if given.get("src_lang") is None and given.get("tgt_lang") is None:
                given |= language_pair(self.task)
        else:
            given.setdefault("prefix", self.prefix)
            if is_translation:  # only a model with language tags has a choice, and only of its target
                names = ["src_lang"] if tokenizer.languages.targets() else ["src_lang", "tgt_lang"]
                if unused := [name for name in names if given.pop(name, None) is not None]:
                    notify(f"This model has no language codes, so these have no effect: {', '.join(unused)}.")
        given["truncation"] = truncation = as_truncation(given.get("truncation"))
        most = tokenizer.model_max_length
        if truncation is True and most and most < _NO_LIMIT:
            given.setdefault("max_input_tokens", int(most))
        if (stop := given.pop("stop_sequence", None)) is not None:
            if not (ids := tokenizer.split(stop, target=False)):
                raise OptionError("stop_sequence has no tokens. Leave it out.")
            if len(ids) > 1:
                notify(
                    "Only the first token of stop_sequence ends the output. For all of it, pass stop_strings."
                )
            given["eos_token_id"] = ids[0]


def _wants_ids(given: Json) -> bool:
    """Remove the arguments that choose between text and token ids, and tell whether they ask for ids."""
    kind, tensors = given.pop("return_type", None), given.pop("return_tensors", None)
    given.pop("return_text", None)  # text comes unless ids do
    if kind is not None and getattr(kind, "name", None) not in ("TEXT", "TENSORS"):
        raise OptionError(
            f"return_type is {kind!r}. Leave it out, and pass return_tensors=True for token ids."
        )
    return bool(tensors) if kind is None else bool(kind.name == "TENSORS")


def _batch_size(given: Json) -> int:
    size = 1 if given.get("batch_size") is None else given["batch_size"]
    if not isinstance(size, int) or size < 1:
        raise OptionError(f"batch_size must be an integer of at least 1, not {size!r}.")
    return size

"""Turns the arguments with which Transformers and Optimum load a model into a call to `load`."""

from __future__ import annotations

import inspect
import weakref
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from seq2onnx.compat.tensors import dtype_name
from seq2onnx.errors import OptionError, TokenizerError
from seq2onnx.exporting.in_memory import is_name, save_tokenizer
from seq2onnx.formats.json_files import Json
from seq2onnx.loading.api import absolute_name, load
from seq2onnx.loading.trimmed import check_numbering
from seq2onnx.model import Model
from seq2onnx.sources.hub import locate
from seq2onnx.sources.location import find_location
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.config import FILE_NAMES

_OURS = {*inspect.signature(load).parameters} - {"model"}
DEVICE_ARGUMENTS = ("device", "device_map", "provider")
_DTYPE_ARGUMENTS = ("dtype", "torch_dtype")
# These choose how PyTorch or Optimum does the work, and leave the output as it is.
_WITHOUT_EFFECT = (
    *("attn_implementation", "export", "framework", "low_cpu_mem_usage", "trust_remote_code"),
    *("use_fast", "use_io_binding", "use_merged", "use_safetensors", "weights_only"),
    *("return_dict", "use_cache", "torchscript", "gradient_checkpointing", "use_flash_attention_2"),
    *("max_memory", "offload_folder", "offload_state_dict", "offload_buffers", "resume_download"),
)
# These are refused, unless they are switched off.
_REMEDIES = {
    "cache_dir": "Set HF_HUB_CACHE for downloads, and SEQ2ONNX_CACHE for exports.",
    "local_files_only": "Set HF_HUB_OFFLINE=1.",
    "force_download": "Delete the download with `hf cache`.",
    "proxies": "Set HTTPS_PROXY.",
    **dict.fromkeys(("from_tf", "from_flax"), "Load the weights in Transformers 4, and save them again."),
    **dict.fromkeys(("subfolder", "variant"), "Pass it to seq2onnx.export, and load that folder."),
    **dict.fromkeys(
        ("ignore_mismatched_sizes", "output_loading_info", "output_attentions", "output_hidden_states"),
        "Leave it out.",
    ),
    **dict.fromkeys(("token", "use_auth_token"), "Set HF_TOKEN, or run `hf auth login`."),
    **dict.fromkeys(
        ("load_in_8bit", "load_in_4bit", "quantization_config"), 'Pass precision="int8" or "int4".'
    ),
}
LOADING_ARGUMENTS = frozenset((*_OURS, *DEVICE_ARGUMENTS, *_DTYPE_ARGUMENTS, *_WITHOUT_EFFECT, *_REMEDIES))
_PRECISIONS = {"auto": None, "float32": "fp32", "float16": "fp16"}
_DEVICES = {
    **dict.fromkeys(("-1", "cpu", "auto", "CPUExecutionProvider"), "cpu"),
    **dict.fromkeys(("0", "cuda", "cuda:0", "CUDAExecutionProvider"), "cuda"),
}


def open_model(model: Any, arguments: Json) -> Model:
    """Return a loaded `Model` for a name, a `Model`, or a Transformers or PEFT model in memory."""
    arguments = _load_arguments(arguments)
    tokenizer = arguments.pop("tokenizer", None)
    if isinstance(model, Model):
        if arguments.get("device") == "cpu":
            del arguments["device"]
        if arguments:
            raise OptionError(f"The model is already loaded. Pass {', '.join(arguments)} when you load it.")
    elif not is_name(model):
        return _export_and_load(model, tokenizer, arguments)
    elif is_name(tokenizer) and find_location(model, arguments.get("revision")).kind != "export":
        return load(model, tokenizer=None if tokenizer == model else tokenizer, **arguments)
    else:
        try:
            model = load(model, **arguments)
        except TokenizerError:
            if tokenizer is None or is_name(tokenizer):
                raise
            return _export_and_load(model, tokenizer, arguments)  # a checkpoint saved without its tokenizer
    return model if tokenizer is None else with_tokenizer(model, tokenizer)


def loaded_with(model: Model) -> Json:
    """Return the keyword arguments that a model was loaded with, which it keeps for pickling."""
    if not isinstance(reload := model.reload, partial):
        return {}
    return (loaded_with(reload.args[0]) if reload.func is with_tokenizer else {}) | reload.keywords


def parse_device(value: object, name: str = "device") -> str:
    """Turn a device as PyTorch, Transformers or Optimum names it into "cpu" or "cuda"."""
    if str(value) not in _DEVICES:
        raise OptionError(
            f'{name} must be "cpu" or "cuda", not {value!r}. Choose among GPUs with CUDA_VISIBLE_DEVICES.'
        )
    return _DEVICES[str(value)]


def _load_arguments(given: Json) -> Json:
    """Translate the caller's arguments into those of `load`, and refuse any that is not supported."""
    arguments: Json = {}
    for name, value in given.items():
        if value is None or name in _WITHOUT_EFFECT or (name in _REMEDIES and not value):
            continue
        if name in DEVICE_ARGUMENTS:
            arguments["device"] = parse_device(value, name)
        elif name in _DTYPE_ARGUMENTS:
            if (dtype := dtype_name(value)) not in _PRECISIONS:
                raise OptionError(f'{name} is {value}. Use float32 or float16, or pass precision="int8".')
            arguments.setdefault("precision", _PRECISIONS[dtype])
        elif name in _OURS:
            arguments[name] = value
        else:
            remedy = _REMEDIES.get(name, "Leave it out.")
            raise OptionError(f"The argument {name!r} is not supported. {remedy}")
    return {name: value for name, value in arguments.items() if value is not None}


def _export_and_load(model: Any, tokenizer: Any, arguments: Json) -> Model:
    """Export a model to a temporary folder that lives as long as its engine, and load it."""
    from seq2onnx.exporting.api import export

    scratch = TemporaryDirectory(prefix="seq2onnx-", ignore_cleanup_errors=True)
    precision, revision = arguments.get("precision", "fp32"), arguments.pop("revision", None)
    target = Path(scratch.name, "export")
    try:
        loaded = load(export(model, target, precision, revision=revision, tokenizer=tokenizer), **arguments)
    except BaseException:
        scratch.cleanup()
        raise
    weakref.finalize(loaded.runner.engine, scratch.cleanup)  # an engine may open its files late
    return loaded


def with_tokenizer(model: Model, tokenizer: Any) -> Model:
    """Return the model with the caller's tokenizer, which may have other tokens or another language."""
    own = model.runner.tokenizer
    with TemporaryDirectory(prefix="seq2onnx-") as scratch:
        source = locate(tokenizer if is_name(tokenizer) else save_tokenizer(tokenizer, Path(scratch)))
        if own.folder and own.folder.is_dir():
            check_numbering(locate(own.folder), source)
        other = Tokenizer(source.fetch_present(FILE_NAMES), own.model_config, own.generation_config)
    changed = Model(model.runner.engine, other, model.defaults)
    kept = absolute_name(tokenizer) if is_name(tokenizer) else tokenizer
    changed.reload = partial(with_tokenizer, model, tokenizer=kept)
    return changed

"""Other tools' exports, made once per run and shared by all workers. Only read them, or take a `copy_of`."""

import os
import shutil
import warnings
from functools import wraps
from pathlib import Path

import onnx
import torch
from filelock import FileLock
from onnx import TensorProto, helper
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, EncoderDecoderCache

from tests.support.checkpoints import load_reference, make_checkpoint
from tests.support.specs import edit_json

FLAN = "google/flan-t5-small"
# By name: a family and its changes. Optimum exports neither unequal head counts nor, with O3, an odd width.
MODELS = {
    "t5": ("t5", {}),
    "mt5": ("mt5", {}),
    "bart": ("bart", {"encoder_attention_heads": 3}),
    "marian": ("marian", {"encoder_attention_heads": 3}),
    "m2m100": ("m2m100", {"encoder_attention_heads": 3}),
    "madlad": ("t5v1_1", {"d_model": 128, "num_heads": 2, "d_kv": 128}),
}
_OPTIMUM_OPTIONS = {
    "cached": {"task": "text2text-generation-with-past"},
    "optimized": {"task": "text2text-generation-with-past", "optimize": "O3"},
    "half": {"task": "text2text-generation-with-past", "dtype": "fp16"},
    "cacheless": {"task": "text2text-generation"},
    "monolith": {"task": "text2text-generation", "monolith": True},
    "headless": {"task": "feature-extraction"},
    "cached-headless": {"task": "feature-extraction-with-past"},
}


def once(build):
    """Turns `build(folder, *arguments)` into a function of the arguments that returns the folder."""

    @wraps(build)
    def shared(*arguments):
        name = "-".join(map(str, (build.__name__, *arguments))).replace("/", "-")
        folder = Path(os.environ["SEQ2ONNX_TEST_FOLDER"], "other-exports", name)
        folder.parent.mkdir(exist_ok=True)
        with FileLock(f"{folder}.lock"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not folder.exists():
                partial = folder.with_name(f"{name}.partial")
                partial.mkdir(exist_ok=True)
                build(partial, *arguments)
                partial.rename(folder)
        return folder

    return shared


def copy_of(folder, target, without=()):
    return shutil.copytree(folder, target, ignore=shutil.ignore_patterns(*without))


@once
def checkpoint(folder, model):
    family, changes = MODELS[model]
    make_checkpoint(folder, family, **changes)
    if family == "m2m100":
        german = AutoTokenizer.from_pretrained(folder).get_lang_id("de")
        edit_json(folder / "generation_config.json", forced_bos_token_id=german, _from_model_config=False)
    if family == "bart":  # as in every released BART
        tensors = load_file(folder / "model.safetensors")
        tensors["final_logits_bias"].zero_()
        save_file({k: v.clone() for k, v in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


@once
def optimum(folder, model, kind):
    from optimum.exporters.onnx import main_export

    source = str(checkpoint(model)) if model in MODELS else model
    main_export(source, folder, do_validation=False, **_OPTIMUM_OPTIONS[kind])


@once
def split(folder, model):
    unmerged = shutil.ignore_patterns("*merged*")
    shutil.copytree(optimum(model, "cached"), folder, dirs_exist_ok=True, ignore=unmerged)


@once
def quantized(folder, model, preset):
    """As `optimum-cli onnxruntime quantize --PRESET` writes it."""
    from optimum.onnxruntime import AutoQuantizationConfig, ORTQuantizer

    source, settings = optimum(model, "cached"), getattr(AutoQuantizationConfig, preset)(is_static=False)
    for path in sorted(source.glob("*.onnx")):
        ORTQuantizer.from_pretrained(source, file_name=path.name).quantize(settings, save_dir=folder)


@once
def for_transformers_js(folder, model):
    """The layout of the Hub's transformers.js repositories, in fp32, int8 and fp16."""
    copy_settings(optimum(model, "cached"), folder)
    (folder / "onnx").mkdir()
    for source, suffix in (
        (optimum(model, "cached"), ""),
        (quantized(model, "avx2"), ""),
        (optimum(model, "half"), "_fp16"),
    ):
        for path in source.glob("*.onnx"):
            shutil.copyfile(path, folder / "onnx" / f"{path.stem}{suffix}.onnx")


@once
def with_external_data(folder, model):
    """The transformers.js layout, with the weights outside the graphs as Optimum saves them above 2 GB."""
    copy_settings(optimum(model, "cached"), folder)
    (folder / "onnx").mkdir()
    for name in ("encoder_model.onnx", "decoder_model_merged.onnx"):
        graph = onnx.load(optimum(model, "cached") / name)
        onnx.save(graph, folder / "onnx" / name, save_as_external_data=True, location=f"{name}_data")


@once
def renamed_to_merged(folder, model):
    source = optimum(model, "cacheless")
    copy_settings(source, folder)
    (folder / "onnx").mkdir()
    shutil.copyfile(source / "encoder_model.onnx", folder / "onnx/encoder_model.onnx")
    shutil.copyfile(source / "decoder_model.onnx", folder / "onnx/decoder_model_merged.onnx")


@once
def frozen(folder, model, fault=None):
    """A monolith traced with one decoder token, which declares that length. A fault makes it true."""
    copy_settings(checkpoint(model), folder)

    def step(model, ids, mask, fed, fed_mask):
        logits = model(ids, mask, fed, fed_mask, use_cache=False).logits
        if fault == "constant shape":
            return logits.reshape(-1, 1, model.config.vocab_size) + torch.zeros(2, 1, 1)
        return logits.mean(1, keepdim=True).expand_as(logits) if fault == "sees the future" else logits

    names = ["input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask"]
    example = [torch.ones(2, length, dtype=torch.int64) for length in (5, 5, 1, 1)]
    axes = {
        name: {0: "batch", 1: "source"} if name in names[:2] else {0: "batch"} for name in [*names, "logits"]
    }
    _trace(model, step, example, folder / "model.onnx", names, ["logits"], axes)


@once
def unmasked(folder, model):
    """A monolith with no mask input, a batch size of 1, its logits unnamed and its weights outside it."""
    copy_settings(checkpoint(model), folder)

    def step(model, ids, fed):
        return model(ids, decoder_input_ids=fed, use_cache=False).logits

    path, axes = folder / "model.onnx", {"input_ids": {1: "source"}, "decoder_input_ids": {1: "target"}}
    example = [torch.ones(1, length, dtype=torch.int64) for length in (5, 3)]
    _trace(model, step, example, path, list(axes), ["output"], axes)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.onnx.data")


@once
def fast_t5(folder, model):
    """fastT5's signatures: unnamed cache outputs, one name for every length, and no config or tokenizer."""

    def encode(model, ids, mask):
        return model.encoder(input_ids=ids, attention_mask=mask)[0]

    def decode(model, ids, mask, memory, *past):
        cache = EncoderDecoderCache.from_legacy_cache(
            [past[i : i + 4] for i in range(0, len(past), 4)] or None
        )
        output = model(None, mask, ids, encoder_outputs=(memory,), past_key_values=cache, use_cache=True)
        return output.logits, *(part for layer in output.past_key_values.to_legacy_cache() for part in layer)

    config = load_reference(checkpoint(model)).config
    ids, memory = torch.ones(2, 5, dtype=torch.int64), torch.ones(2, 5, config.d_model)
    past = [
        torch.ones(2, config.num_heads, length, config.d_kv)
        for length in (3, 3, 5, 5) * config.num_decoder_layers
    ]
    names, caches = (
        ["input_ids", "encoder_attention_mask", "encoder_hidden_states"],
        [f"pkv_{i}" for i in range(len(past))],
    )
    for name, function, example, inputs, outputs in (
        ("encoder", encode, [ids, ids + 0], ["input_ids", "attention_mask"], ["hidden_states"]),
        ("init-decoder", decode, [ids[:, :2], ids, memory], names, ["logits", "past_key_values"]),
        (
            "decoder",
            decode,
            [ids[:, :1], ids, memory, *past],
            names + caches,
            ["logits", "output_past_key_values"],
        ),
    ):
        axes = {
            n: {0: "batch", 2: "seq_length"} if n in caches else {0: "batch", 1: "sequence"}
            for n in inputs + outputs
        }
        _trace(model, function, example, folder / f"tiny-{name}.onnx", inputs, outputs, axes)


def write_signature(path, inputs, outputs, operator="Identity", initializers=()):
    """A graph that only declares something. Inputs and outputs are shapes, by name."""

    def declare(ports):
        kinds = {
            name: TensorProto.FLOAT if len(shape) > 2 else TensorProto.INT64 for name, shape in ports.items()
        }
        return [helper.make_tensor_value_info(name, kinds[name], shape) for name, shape in ports.items()]

    node = helper.make_node(operator, list(inputs), list(outputs))
    graph = helper.make_graph([node], "graph", declare(inputs), declare(outputs), list(initializers))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(helper.make_model(graph, ir_version=8).SerializeToString())
    return path


def move_external_data(graph_path, location):
    graph = onnx.load(graph_path, load_external_data=False)
    for tensor in graph.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = location
    graph_path.write_bytes(graph.SerializeToString())


def copy_settings(source, folder):
    shutil.copytree(
        source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.onnx", "*.safetensors")
    )


class _Traced(torch.nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs):
        return self.function(self.model, *inputs)


def _trace(model, function, example, path, inputs, outputs, axes):
    module = _Traced(load_reference(checkpoint(model)), function).eval()
    names = {"input_names": inputs, "output_names": outputs, "dynamic_axes": axes}
    with torch.no_grad():
        torch.onnx.export(module, tuple(example), str(path), opset_version=14, dynamo=False, **names)

"""Chooses a folder's weight files and reads them as one set of tensors."""

from __future__ import annotations

import re
import shlex

from seq2onnx.convert.checkpoint.safetensors_file import read_safetensors
from seq2onnx.convert.checkpoint.stored import Stored
from seq2onnx.convert.checkpoint.torch_file import read_torch_file
from seq2onnx.errors import CheckpointError
from seq2onnx.sources.hub import Source, read_json

# In Transformers' and PEFT's order of preference.
MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_VARIANT = re.compile(
    r"(?:model\.(?=.*\.safetensors$)|pytorch_model\.(?=.*\.bin$))(?!.*-\d+-of-\d+\.)([^/]+)\.\w+"
    r"|(?:model\.safetensors|pytorch_model\.bin)\.index\.([^/]+)\.json"
)

_OTHER_FORMATS = {
    r".*\.gguf": "is a GGUF checkpoint. Export the original checkpoint it was made from",
    r"[^/]*-\d+-of-\d+\.([^/]*\.)?(safetensors|bin)": "is a shard with no index. Restore its .index.json",
    r"tf_model.*\.h5": "is for TensorFlow. Load it in Transformers 4 with from_tf=True and save it again",
    r"flax_model.*": "is for Flax. Load it in Transformers 4 with from_flax=True and save it again",
    r".*\.onnx": "is already ONNX. Export the original checkpoint it was made from",
    r".*\.argosmodel": "is an Argos package. Pass the path of that file",
    r"adapter_model\.(safetensors|bin)": "is an adapter. Restore the adapter_config.json saved with it",
    r"(.*\.ckpt/)?zero_to_fp32\.py": "marks a DeepSpeed checkpoint. Run that script to gather the weights",
    r"[^/]*\.safetensors": "has an unusual name. If it holds the whole model, rename it model.safetensors",
}


def read_weights(source: Source) -> Stored:
    """Read a model's tensors from its weights file, or from all the shards that its index names."""
    name = _choose_file(source)
    if not name.endswith(".json"):
        return _read_file(source, name)
    stored = Stored()
    places = _weight_map(source, name)
    for shard in sorted(set(places.values())):
        part = _read_file(source, shard)
        # The index settles which copy counts when two shards hold one name.
        kept = [key for key in part.tensors if places.get(key) == shard or key not in stored.tensors]
        stored.tensors |= {key: part.tensors[key] for key in kept}
        stored.unusable |= part.unusable
    return stored


def read_adapter_weights(source: Source) -> Stored:
    """Read the tensors of a PEFT adapter."""
    for name in ADAPTER_FILES:
        if name in source.files():
            return _read_file(source, name)
    raise CheckpointError(
        f"{source.label} has adapter_config.json but neither {' nor '.join(ADAPTER_FILES)}. Restore the "
        "adapter's weights, or remove adapter_config.json if the folder holds a merged model."
    )


def model_file(source: Source) -> str | None:
    """Return the name of the weights file or shard index that Transformers would open, if there is one.

    A variant's name goes before the last dot, as in model.fp16.safetensors.
    """
    files = source.files()
    for name in MODEL_FILES:
        stem, ending = name.rsplit(".", 1)
        wanted = f"{stem}.{source.variant}.{ending}" if source.variant else name
        if wanted in files:
            return wanted
    return None


def lightning_files(source: Source) -> list[str]:
    """Return the names of the PyTorch Lightning checkpoints in a folder."""
    # macOS leaves a "._" file beside each file that it copies to another file system.
    return [name for name in source.files() if name.endswith(".ckpt") and "/._" not in f"/{name}"]


def _choose_file(source: Source) -> str:
    if name := model_file(source):
        return name
    saved, variants = lightning_files(source), _variants(source)
    if source.variant:
        if (name := f"{source.variant.removesuffix('.ckpt')}.ckpt") in saved:
            return name
        remedy = f"It has these: {', '.join(variants)}" if variants else "Leave out --variant"
        raise CheckpointError(f"{source.label} has no weights of the variant {source.variant!r}. {remedy}.")
    if len(saved) == len(variants) == 1:
        return saved[0]
    if variants:
        found = f"its weights only as variants: {', '.join(variants)}"
        if len(saved) > 1:
            found = f"several .ckpt files: {', '.join(saved)}"
        example = shlex.quote(variants[-1])
        raise CheckpointError(f"{source.label} has {found}. Export one of them, as with --variant {example}.")
    refuse_other_formats(source)
    raise CheckpointError(
        f"{source.label} has no weights: none of {', '.join(MODEL_FILES)}, and no .ckpt file. "
        "Pass the folder that save_pretrained wrote."
    )


def _variants(source: Source) -> list[str]:
    """Return the names of the folder's sets of weights that --variant can choose."""
    named = {found[1] or found[2] for found in map(_VARIANT.fullmatch, source.files()) if found}
    return sorted(named | {name.removesuffix(".ckpt") for name in lightning_files(source)})


def refuse_other_formats(source: Source) -> None:
    """Raise an error with advice if a folder's only weights are in a format that cannot be read."""
    files = source.files()
    if any(name in files for name in MODEL_FILES) or _variants(source):
        return
    for pattern, advice in _OTHER_FORMATS.items():
        for name in files:
            if re.fullmatch(pattern, name, re.IGNORECASE):
                raise CheckpointError(f"{source.label} has no usable weights: {name} {advice}.")


def _weight_map(source: Source, index: str) -> dict[str, str]:
    """Return the shard file of each tensor in a checkpoint's index, and refuse a missing shard."""
    places = read_json(source, index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise CheckpointError(f"{index} in {source.label} has no valid weight_map. Download it again.")
    if missing := sorted(set(places.values()) - set(source.files())):
        raise CheckpointError(
            f"{source.label} lacks shards that {index} names: {', '.join(missing)}. Copy or download them."
        )
    return places


def _read_file(source: Source, name: str) -> Stored:
    read = read_safetensors if name.endswith(".safetensors") else read_torch_file
    return read(source.fetch(name))

"""Choose a folder's weight files and read them as one set of tensors."""

from __future__ import annotations

import re

from seq2onnx.convert.checkpoint.safetensors_file import read_safetensors
from seq2onnx.convert.checkpoint.stored import Stored
from seq2onnx.convert.checkpoint.torch_file import read_torch_file
from seq2onnx.errors import CheckpointError
from seq2onnx.storage.hub import Source, read_json

# In Transformers' and PEFT's order of preference.
MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_OTHER_FORMATS = {
    r".*\.gguf": "is a GGUF checkpoint. Export the original checkpoint it was made from",
    r".*-\d+-of-\d+\.(safetensors|bin)": "is a shard with no index. Restore the .index.json saved with it",
    r"tf_model.*\.h5": "is for TensorFlow. Load it in Transformers 4 with from_tf=True and save it again",
    r"flax_model.*": "is for Flax. Load it in Transformers 4 with from_flax=True and save it again",
    r".*\.onnx": "is already ONNX. Export the original checkpoint it was made from",
    r"model\.bin": "is for CTranslate2. Export the original checkpoint it was made from",
    r"zero_to_fp32\.py": "marks a DeepSpeed checkpoint. Run that script to gather the weights",
    r"[^/]*\.safetensors": "has an unusual name. If it holds the whole model, rename it model.safetensors",
}


def read_weights(source: Source, choices: tuple[str, ...] = MODEL_FILES) -> Stored:
    files = source.files()
    name = next((choice for choice in choices if choice in files), None)
    if name is None:
        refuse_other_formats(source)
        raise CheckpointError(
            f"{source.name} has no weights: none of {', '.join(choices)}. "
            "Pass the folder that save_pretrained wrote."
        )
    if not name.endswith(".index.json"):
        return _read_file(source, name)
    stored = Stored()
    for shard, owned in _shards(source, name).items():
        part = _read_file(source, shard)
        # The index settles which copy counts when two shards hold one name.
        stored.tensors |= {k: v for k, v in part.tensors.items() if k in owned or k not in stored.tensors}
        stored.unusable |= part.unusable
    return stored


def refuse_other_formats(source: Source) -> None:
    """Explain a folder whose only weights are in a format that cannot be read."""
    files = source.files()
    if any(name in files for name in MODEL_FILES):
        return
    for pattern, advice in _OTHER_FORMATS.items():
        for name in files:
            if re.fullmatch(pattern, name, re.IGNORECASE):
                raise CheckpointError(f"{source.name} has no usable weights: {name} {advice}.")


def _shards(source: Source, index: str) -> dict[str, set[str]]:
    places = read_json(source, index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise CheckpointError(f"{index} in {source.name} has no valid weight_map. Download it again.")
    shards: dict[str, set[str]] = {}
    for name, shard in places.items():
        shards.setdefault(shard, set()).add(name)
    if missing := sorted(shards.keys() - set(source.files())):
        raise CheckpointError(
            f"{source.name} lacks shards that {index} names: {', '.join(missing)}. Copy or download them."
        )
    return dict(sorted(shards.items()))


def _read_file(source: Source, name: str) -> Stored:
    read = read_safetensors if name.endswith(".safetensors") else read_torch_file
    return read(source.fetch(name))

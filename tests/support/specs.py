"""Open a checkpoint as a spec, and compare specs with each other and with Transformers."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from seq2onnx.convert import reference
from seq2onnx.convert.checkpoint import open_checkpoint
from seq2onnx.convert.families import build_spec
from seq2onnx.convert.tensor import Tensor
from seq2onnx.formats.schema import Part
from seq2onnx.sources.hub import locate


def spec_of(model):
    return build_spec(open_checkpoint(locate(model)))


def describe(value, seen=None):
    """Every value in a spec, and which of its tensors are one object, in a form that == compares."""
    seen = {} if seen is None else seen
    if isinstance(value, Tensor):
        values = value.read()
        assert values.dtype == np.float32 and values.shape == value.shape
        return seen.setdefault(id(value), len(seen)), value.shape, values.tobytes()
    if isinstance(value, Part):
        return {name: describe(getattr(value, name), seen) for name in value.__struct_fields__}
    return [describe(item, seen) for item in value] if isinstance(value, tuple) else value


def assert_same_log_probabilities(spec, model, source=None, target=None, tolerance=1e-4):
    random = np.random.default_rng(0)
    source = source or random.integers(3, spec.encoder.vocabulary - 1, 23).tolist()
    target = target or random.integers(3, spec.decoder.vocabulary - 1, 17).tolist()
    with torch.no_grad():
        inputs = {"input_ids": torch.tensor([source]), "decoder_input_ids": torch.tensor([target])}
        expected = model(**inputs, use_cache=False).logits[0].log_softmax(-1)
    found = torch.tensor(reference.logits(spec, source, target)).log_softmax(-1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def edit_json(path, without=(), **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in without}))


def read_tensors(folder, name="model.safetensors"):
    return {key: tensor.clone() for key, tensor in load_file(folder / name).items()}


def write_tensors(folder, tensors, name="model.safetensors"):
    (folder / name).unlink(missing_ok=True)  # A new file: an open spec may still map the old one.
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / name, {"format": "pt"})

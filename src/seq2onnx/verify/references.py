"""What the graphs are compared with."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from importlib.util import find_spec

from seq2onnx.convert import reference
from seq2onnx.convert.checkpoint import open_checkpoint
from seq2onnx.convert.checkpoint.adapter import is_adapter
from seq2onnx.convert.families import build_spec
from seq2onnx.convert.tensor import Floats
from seq2onnx.errors import CheckpointError, Seq2OnnxWarning
from seq2onnx.storage.hub import Source
from seq2onnx.storage.manifest import MANIFEST_NAME
from seq2onnx.verify.single_file import Scorer


@dataclass(frozen=True)
class Reference:
    kind: str
    name: str  # for the names of checks
    note: str
    vocabulary: int
    logits: Scorer


def open_reference(source: Source) -> Reference:
    if MANIFEST_NAME in source.files():
        raise CheckpointError(f"{source.name} is an export. Compare with the checkpoint that it came from.")
    if not (find_spec("transformers") and find_spec("torch")):
        return _through_numpy(source, 'Install "seq2onnx[verify]" to compare through Transformers.')
    if is_adapter(source):
        return _through_numpy(source, "Transformers alone does not load an adapter.")
    try:
        return _through_transformers(source)
    except Exception as error:  # Transformers' errors have no common base
        # If the checkpoint is at fault, our reader raises the clearer error.
        found = _through_numpy(source, "Transformers could not load it.")
        warnings.warn(f"Transformers cannot load {source.name}: {error}", Seq2OnnxWarning, stacklevel=2)
        return found


def _through_numpy(source: Source, reason: str) -> Reference:
    spec = build_spec(open_checkpoint(source))

    def logits(ids: list[int], fed: list[int]) -> Floats:
        return reference.logits(spec, ids, fed)

    note = f"Compared with {source.name} through seq2onnx's NumPy forward pass. {reason}"
    return Reference("numpy", "the source", note, spec.head.weight.shape[0], logits)


def _through_transformers(source: Source) -> Reference:
    import torch
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        source.name, revision=source.revision, dtype=torch.float32, trust_remote_code=False
    ).eval()

    def logits(ids: list[int], fed: list[int]) -> Floats:
        inputs = {"input_ids": torch.tensor([ids]), "decoder_input_ids": torch.tensor([fed])}
        mask = torch.ones_like(inputs["input_ids"])
        with torch.inference_mode():
            scores: Floats = model(**inputs, attention_mask=mask, use_cache=False).logits[0].numpy()
        return scores

    note = f"Compared with {source.name} through Transformers {transformers.__version__}, in fp32."
    return Reference("transformers", "the source", note, len(model.get_output_embeddings().weight), logits)

"""What the graphs are compared with."""

from __future__ import annotations

from importlib.util import find_spec

from seq2onnx.convert import reference
from seq2onnx.convert.checkpoint import open_checkpoint
from seq2onnx.convert.checkpoint.adapter import is_adapter
from seq2onnx.convert.families import build_spec
from seq2onnx.convert.tensor import Floats
from seq2onnx.errors import CheckpointError, notify
from seq2onnx.storage.hub import Source
from seq2onnx.storage.location import Location
from seq2onnx.verify.measures import Reference


def open_reference(source: Source) -> Reference:
    if Location(source).kind == "export":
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
        notify(f"Transformers cannot load {source.name}: {error}")
        return found


def _through_numpy(source: Source, reason: str) -> Reference:
    spec = build_spec(open_checkpoint(source))

    def logits(ids: list[int], decoder_ids: list[int]) -> Floats:
        return reference.logits(spec, ids, decoder_ids)

    note = f"Compared with {source.name} through seq2onnx's NumPy forward pass. {reason}"
    return Reference("numpy", "the source", note, spec.head.weight.shape[0], logits)


def _through_transformers(source: Source) -> Reference:
    import torch
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        source.name, revision=source.revision, dtype=torch.float32, trust_remote_code=False
    ).eval()

    def logits(ids: list[int], decoder_ids: list[int]) -> Floats:
        inputs = {"input_ids": torch.tensor([ids]), "decoder_input_ids": torch.tensor([decoder_ids])}
        mask = torch.ones_like(inputs["input_ids"])
        with torch.inference_mode():
            scores: Floats = model(**inputs, attention_mask=mask, use_cache=False).logits[0].numpy()
        return scores

    note = f"Compared with {source.name} through Transformers {transformers.__version__}, in fp32."
    return Reference("transformers", "the source", note, len(model.get_output_embeddings().weight), logits)

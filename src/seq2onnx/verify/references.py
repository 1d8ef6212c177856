"""Opens the checkpoint that an export is compared with, in its own library or in our NumPy forward pass."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from seq2onnx.convert import reference
from seq2onnx.convert.checkpoint import open_checkpoint
from seq2onnx.convert.checkpoint.adapter import is_adapter
from seq2onnx.convert.ctranslate2 import ImportedModel, is_ctranslate2
from seq2onnx.convert.families import build_spec
from seq2onnx.convert.spec import Spec
from seq2onnx.convert.tensor import Floats
from seq2onnx.errors import CheckpointError, notify
from seq2onnx.formats.trimming import Trimming
from seq2onnx.sources.hub import Source
from seq2onnx.sources.location import Location
from seq2onnx.verify.ctranslate2 import through_ctranslate2
from seq2onnx.verify.limits import FP32_TOLERANCE
from seq2onnx.verify.measures import Comparison, Reference

_PROBE = [5, 6, 7, 8]  # past every family's special tokens


def open_reference(source: Source) -> Reference:
    """Open a checkpoint in Transformers or CTranslate2 if that can read it rightly, and else in NumPy."""
    if Location(source).kind == "export":
        raise CheckpointError(f"{source.name} is an export. Compare with the checkpoint that it came from.")
    if is_ctranslate2(source):
        imported = ImportedModel(source)
        try:
            found = through_ctranslate2(imported)
            found.logits([0], [0])  # old releases give no logits
            return found
        except (ImportError, RuntimeError, TypeError, ValueError) as error:
            reason = f"Install the newest ctranslate2 to compare through it ({str(error)[:80]})."
            return _through_numpy(source, reason, imported.spec)
    if not (find_spec("transformers") and find_spec("torch")):
        return _through_numpy(source, 'Install "seq2onnx[verify]" to compare through Transformers.')
    if is_adapter(source):
        return _through_numpy(source, "Transformers alone does not load an adapter.")
    try:
        found, missing = _through_transformers(source)
    except Exception as error:  # Transformers' errors have no common base
        # If the checkpoint is at fault, our reader raises the clearer error.
        found = _through_numpy(source, "Transformers could not load it.")
        notify(f"Transformers cannot load {source.name}: {error}")
        return found
    if cause := _why_misread(source, found, missing):
        notify(f"{cause} seq2onnx's NumPy forward pass is the reference instead.")
        return _through_numpy(source, cause)
    return found


def trim_reference(reference: Reference, trimming: Trimming | None) -> Reference:
    """Make a reference take and give the token ids of a trimmed export, if the export is one."""
    if trimming is None or reference.vocabulary != trimming.tokens_before:
        return reference
    source, target = trimming.source_ids, trimming.target_ids

    def logits(ids: list[int], decoder_ids: list[int]) -> Floats:
        scores = reference.logits([source[at] for at in ids], [target[at] for at in decoder_ids])
        return scores[:, target[: trimming.tokens_after]]

    note = f"{reference.note} Only the tokens that the export kept are compared."
    return replace(reference, note=note, vocabulary=trimming.tokens_after, logits=logits)


def _why_misread(source: Source, found: Reference, missing: list[str]) -> str | None:
    """Say why Transformers loads a checkpoint wrongly, or return None if its logits can be trusted.

    It is doubted only if it disagrees with our reader, and lacks weights or is not the release that saved it.
    """
    import transformers

    try:
        checkpoint = open_checkpoint(source)
        saver, version = 5 if checkpoint.from_transformers_5 else 4, transformers.__version__
        if version.startswith(f"{saver}.") and not missing:
            return None
        spec = build_spec(checkpoint)
    except CheckpointError:  # other tools export families that we do not
        return None
    expected, given = reference.logits(spec, _PROBE, _PROBE), found.logits(_PROBE, _PROBE)
    if expected.shape == given.shape and Comparison.of(expected, given).largest_error <= 10 * FP32_TOLERANCE:
        return None
    misreads = f"Transformers {version} misreads {source.name}"
    if version.startswith(f"{saver}."):
        return f"{misreads}: it fills {missing[0]} with random values."
    remedy = f"Install Transformers {saver} to compare through it."
    return f"{misreads}, which Transformers {saver} saved. {remedy}"


def _through_numpy(source: Source, reason: str, spec: Spec | None = None) -> Reference:
    spec = spec or build_spec(open_checkpoint(source))
    note = f"Compared with {source.name} through seq2onnx's NumPy forward pass. {reason}"
    return Reference("numpy", "the source", note, spec.head.weight.shape[0], partial(reference.logits, spec))


def _through_transformers(source: Source) -> tuple[Reference, list[str]]:
    """Load a checkpoint in Transformers, and return it with the names of the weights that were not found."""
    import torch
    import transformers

    model, loading = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        source.name,
        revision=source.revision,
        subfolder=source.subfolder,
        variant=source.variant,
        dtype=torch.float32,
        trust_remote_code=False,
        use_kernels=False,  # they would be fetched from the Hub
        attn_implementation="eager",  # the others drop a soft cap on the scores
        output_loading_info=True,
    )
    model.eval()

    def logits(ids: list[int], decoder_ids: list[int]) -> Floats:
        source_ids, fed = torch.tensor([ids]), torch.tensor([decoder_ids])
        # Without masks, T5Gemma hides every pad token.
        encoder = {"input_ids": source_ids, "attention_mask": torch.ones_like(source_ids)}
        decoder = {"decoder_input_ids": fed, "decoder_attention_mask": torch.ones_like(fed)}
        with torch.inference_mode():
            scores: Floats = model(**encoder, **decoder, use_cache=False).logits[0].numpy()
        return scores

    note = f"Compared with {source.name} through Transformers {transformers.__version__}, in fp32."
    vocabulary = len(model.get_output_embeddings().weight)
    return Reference("transformers", "the source", note, vocabulary, logits), sorted(loading["missing_keys"])

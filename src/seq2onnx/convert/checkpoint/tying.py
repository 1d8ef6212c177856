"""Resolves tied embeddings and heads as the Transformers release that saved the checkpoint would.

Transformers 5 uses every one that is in the file. Transformers 4 overwrites those that the config ties.
"""

from __future__ import annotations

from dataclasses import replace

from seq2onnx.convert.checkpoint.stored import Stored, plain_name
from seq2onnx.errors import notify
from seq2onnx.formats.families import FAMILIES, transformers_major
from seq2onnx.formats.json_files import Json

SHARED, HEAD = "shared.weight", "lm_head.weight"
ENCODER, DECODER = "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"


def saved_by_transformers_5(config: Json, stored: Stored) -> bool:
    """Return whether Transformers 5 or later saved this checkpoint's weights."""
    if (major := transformers_major(config)) >= 5:
        return True
    if "scale_decoder_outputs" not in config:
        return False
    # Only 5 makes this key, but 4 passes it on. If 4 had saved the weights too, it would have tied the head.
    tensors = {plain_name(name): tensor for name, tensor in stored.tensors.items()}
    has_own_head = HEAD in tensors and SHARED in tensors and not tensors[HEAD].equals(tensors[SHARED])
    return has_own_head or not major


def tie_as_transformers_5(config: Json, stored: Stored) -> Stored:
    """Fill in a tied head that is not in the file, as Transformers 5 does.

    The head becomes `shared`, even where the decoder has an embedding of its own.
    """
    tensors = {plain_name(name): tensor for name, tensor in stored.tensors.items()}
    is_implied = HEAD not in map(plain_name, [*stored.tensors, *stored.unusable])
    if is_implied and {SHARED, DECODER} <= tensors.keys() and {SHARED, HEAD} <= set(_tied_names(config)):
        return replace(stored, tensors=stored.tensors | {HEAD: tensors[SHARED]})
    return stored


def tie_as_transformers_4(name: str, config: Json, stored: Stored) -> Stored:
    """Drop the copies of a tied weight, which Transformers 4 would overwrite on loading a checkpoint."""
    saved_names = {plain_name(saved): saved for saved in stored.tensors}
    present = [saved_names[plain] for plain in _tied_names(config) if plain in saved_names]
    if not present:
        return stored
    kept, tensors = present[0], stored.tensors
    # A copy of another shape stays, to be reported as a fault.
    copies = [saved for saved in present[1:] if tensors[saved].shape == tensors[kept].shape]
    stale = [saved for saved in copies if not tensors[saved].equals(tensors[kept])]
    if stale:
        remedy = " If it is the trained head, set tie_word_embeddings to false in config.json."
        notify(
            f"In {name}, {' and '.join(stale)} {'differs' if len(stale) == 1 else 'differ'} from {kept}, "
            "which is used instead: Transformers 4 saved this model, and ties them."
            + (remedy if stale == [saved_names.get(HEAD)] else "")
        )
    return replace(stored, tensors={key: tensor for key, tensor in tensors.items() if key not in copies})


def _tied_names(config: Json) -> list[str]:
    """Return the names that stand for one tied tensor, starting with the one that Transformers 4 keeps."""
    family = FAMILIES[config["model_type"]]
    is_tied = family.is_tied(config)
    if family.tied_names is not None:
        return list(family.tied_names) if is_tied else []
    if config["model_type"] == "marian" and config.get("share_encoder_decoder_embeddings") in (False, 0):
        return [DECODER, HEAD] if is_tied else []
    # Where the two stacks have an embedding module each, BART prefers the decoder's.
    stacks = [ENCODER, DECODER] if family.has_one_embedding_module else [DECODER, ENCODER]
    if is_tied:
        return [SHARED, *stacks, HEAD]
    return [SHARED, *stacks] if family.has_one_embedding_module else []

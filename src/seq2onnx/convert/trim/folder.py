"""Trims the vocabulary of an export, after its sidecar files are written and before its graphs are."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from itertools import chain
from math import prod
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from seq2onnx.convert.spec import Spec, Stack, named_tensors
from seq2onnx.convert.tensor import Tensor
from seq2onnx.convert.trim import renumbering
from seq2onnx.convert.trim.selection import TrimTo, select
from seq2onnx.convert.trim.vocabulary import Vocabulary
from seq2onnx.errors import OptionError, notify
from seq2onnx.formats.json_files import Json, read_object, write_json
from seq2onnx.formats.trimming import Trimming
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.config import SENTENCEPIECE_FILES
from seq2onnx.tokenizer.slow import ByteCodec
from seq2onnx.tokenizer.tokenizer import LONE_MESSAGE

_MOST_MISSED = 0.01
_TEXT_OPTIONS = ("prefix", "target_prefix", "choices", "glossary")


def trim_export(folder: Path, spec: Spec, wanted: TrimTo) -> Spec:
    """Choose the tokens to keep, renumber them in the folder's files, and return the trimmed spec."""
    tokenizer, description = Tokenizer.load(folder), read_object(folder / "tokenizer.json")
    if isinstance(tokenizer.codec, ByteCodec):
        raise OptionError(
            "This model reads bytes, so it has no vocabulary to trim. Export it without trimming."
        )
    settings = [tokenizer.model_config, tokenizer.generation_config]
    sides = [Vocabulary(folder, tokenizer, description, is_target=False)]
    if tokenizer.config.values.get("separate_vocabs"):
        sides.append(Vocabulary(folder, tokenizer, description, is_target=True))
    ids = [index for each in settings for index in renumbering.named_ids(each) if index >= 0]
    phrases = list(_phrases(tokenizer, settings))
    selections = [select(side, wanted, _required(side, tokenizer, ids, phrases)) for side in sides]
    missed = max((each.missed for each in selections if each.missed is not None), default=None)
    _warn_of_too_little_text(missed)

    kept = [
        {side.ids[piece] for piece in each.pieces if piece in side.ids}
        for side, each in zip(sides, selections, strict=True)
    ]
    kept[-1].update(ids)  # some have no token
    source, target = sorted(kept[0]), sorted(kept[-1])
    trimmed = _trim_spec(spec, source, target)
    dropped = [
        {piece for piece, index in side.ids.items() if index not in kept_ids}
        for side, kept_ids in zip(sides, kept, strict=True)
    ]
    _renumber_tokenizer(folder, description, source, target, dropped)
    rows = spec.head.weight.shape[0], trimmed.head.weight.shape[0]
    _renumber_settings(folder, settings, target, rows[1])
    Trimming(source, target, *rows, _weight_count(spec), _weight_count(trimmed), missed).write(folder)
    return trimmed


def _phrases(tokenizer: Tokenizer, settings: list[Json]) -> Iterable[str]:
    """Yield the texts whose tokens vocabulary trimming must keep: those in settings, and language tags."""
    tasks = (task for each in settings for task in (each.get("task_specific_params") or {}).values())
    for each in (*settings, *(task for task in tasks if isinstance(task, dict))):
        yield from (text for key in _TEXT_OPTIONS for text in renumbering.leaves(each.get(key), str))
    yield from tokenizer.languages.tags()


def _required(vocabulary: Vocabulary, tokenizer: Tokenizer, ids: list[int], phrases: list[str]) -> list[str]:
    """List the pieces that trimming must keep for these ids, these phrases and a source's special tokens."""
    frames = [*tokenizer.languages.source_frame(None)]
    if tokenizer.has_chat_template:
        frames += tokenizer.chat_frame(LONE_MESSAGE)
    return [*vocabulary.pieces_of(chain(ids, *frames)), *chain(*vocabulary.split(phrases))]


def _warn_of_too_little_text(missed: float | None) -> None:
    if missed is not None and missed > _MOST_MISSED:
        notify(
            f"The text to trim to is too little for other text like it: {missed:.1%} of the tokens in a "
            "held-out tenth were not kept by the rest. The model must spell such words in smaller pieces, "
            "which it does less well. Give it more text, or add --trim-to-scripts."
        )


def _trim_spec(spec: Spec, source: list[int], target: list[int]) -> Spec:
    @cache  # a tied table stays one tensor
    def rows(tensor: Tensor, ids: tuple[int, ...]) -> Tensor:
        # A tokenizer may have more tokens than the model has rows. Those come last, and stay so.
        present = np.array([index for index in ids if index < tensor.shape[0]])
        return Tensor((len(present), *tensor.shape[1:]), lambda start, stop: tensor.take(present[start:stop]))

    def stack(stack: Stack, ids: list[int]) -> Stack:
        skipped, replaced = stack.embedding.skipped_token, stack.embedding.replacement
        if replaced:
            replaced = replace(replaced, token=ids.index(replaced.token)) if replaced.token in ids else None
        embedding = replace(
            stack.embedding,
            table=rows(stack.embedding.table, tuple(ids)),
            skipped_token=None if skipped is None else ids.index(skipped),
            replacement=replaced,
        )
        return replace(stack, embedding=embedding)

    bias = spec.head.bias and rows(spec.head.bias, tuple(target))
    head = replace(spec.head, weight=rows(spec.head.weight, tuple(target)), bias=bias)
    return replace(spec, encoder=stack(spec.encoder, source), decoder=stack(spec.decoder, target), head=head)


def _renumber_tokenizer(
    folder: Path, description: Json, source: list[int], target: list[int], dropped: list[set[str]]
) -> None:
    new, new_target = ({old: index for index, old in enumerate(side)} for side in (source, target))
    write_json(folder / "tokenizer.json", renumbering.renumber_description(description, new), indent=None)
    config = read_object(folder / "tokenizer_config.json")
    added = {str(new[int(old)]): token for old, token in config["added_tokens_decoder"].items()}
    write_json(folder / "tokenizer_config.json", config | {"added_tokens_decoder": added})
    for name, ids in (("vocab.json", new), ("target_vocab.json", new_target)):
        if (folder / name).exists():
            renumbering.renumber_table(folder / name, ids)
    if (folder / "dict.txt").exists():
        renumbering.drop_lines(folder / "dict.txt", dropped[0])
    for name in SENTENCEPIECE_FILES:
        if (folder / name).exists():
            renumbering.drop_pieces(folder / name, dropped[-1 if name == "target.spm" else 0])


def _renumber_settings(folder: Path, settings: list[Json], target: list[int], rows: int) -> None:
    new = {old: index for index, old in enumerate(target)}
    config, generation = (renumbering.renumber_settings(each, new) for each in settings)
    # The logits' width, as in `model_config`.
    config |= {key: rows for key in ("vocab_size", "decoder_vocab_size") if config.get(key)}
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {k: v for k, v in generation.items() if v is not None})


def _weight_count(spec: Spec) -> int:
    return sum(prod(tensor.shape) for tensor in {tensor for _, tensor in named_tensors(spec)})

"""Rewrites the files that hold token ids, for a trimmed vocabulary. The kept tokens stay in their order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from collections.abc import Set as AbstractSet
from pathlib import Path
from typing import Any, TypeVar

from seq2onnx.convert.trim.vocabulary import pair_of
from seq2onnx.formats.json_files import Json, read_object, write_json
from seq2onnx.options.defaults import CHECKPOINT_KEY
from seq2onnx.tokenizer.pieces import NORMAL, UNUSED, parse_model
from seq2onnx.tokenizer.vocabulary import read_lines

NewIds = Mapping[int, int]  # by the original id
Leaf = TypeVar("Leaf")

_ID_KEY_ENDINGS = ("_token_id", "_token_index", "force_words_ids")
_BANS = ("suppress_tokens", "begin_suppress_tokens")
_NESTED = ("task_specific_params", CHECKPOINT_KEY)  # each holds several sets of settings
_PAIRED = {"sequence_bias": 0, "forced_decoder_ids": 1}  # lists of pairs, and which of the two holds ids


def leaves(value: object, kind: type[Leaf]) -> Iterator[Leaf]:
    """Yield the values of one type that are in nested lists and dicts, keys included."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from leaves(item, kind)


def named_ids(settings: Json) -> Iterator[int]:
    """Yield the token ids that a config needs: start, end, pad, and those that it forces or favours."""
    for key, value in settings.items():
        if key in _PAIRED:
            yield from leaves([pair[_PAIRED[key]] for pair in value or ()], int)
        elif key.endswith(_ID_KEY_ENDINGS):
            yield from leaves(value, int)
    for inner in (each for key in _NESTED for each in (settings.get(key) or {}).values()):
        yield from named_ids(inner) if isinstance(inner, dict) else ()


def renumber_settings(settings: Json, new: NewIds) -> Json:
    """Return a config with its token ids renumbered, and without its bans on tokens that were dropped."""

    def nested(ids: Any) -> Any:
        return list(map(nested, ids)) if isinstance(ids, list) else new.get(ids, ids)

    def renumbered(key: str, value: Any) -> Any:
        if key.endswith(_ID_KEY_ENDINGS):
            return nested(value)
        if key in _PAIRED:
            at = _PAIRED[key]
            return [[*pair[:at], nested(pair[at]), *pair[at + 1 :]] for pair in value]
        if key in _BANS:
            return [new[index] for index in value if index in new] or None
        if key == "bad_words_ids":
            return [[new[index] for index in words] for words in value if new.keys() >= set(words)] or None
        if key in _NESTED:
            return {
                name: renumber_settings(inner, new) if isinstance(inner, dict) else inner
                for name, inner in value.items()
            }
        return value

    return {key: None if value is None else renumbered(key, value) for key, value in settings.items()}


def renumber_description(description: Json, new: NewIds) -> Json:
    """Return a tokenizer.json's contents with only the kept tokens and merges, renumbered."""
    model = dict(description["model"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = ids = _renumbered(model["vocab"], new)
    else:
        model["vocab"] = [entry for index, entry in enumerate(model["vocab"]) if index in new]
        model["unk_id"] = new.get(model.get("unk_id", -1))
    if "merges" in model:
        model["merges"] = [merge for merge in model["merges"] if _survives(merge, ids)]
    added = [token | {"id": new[token["id"]]} for token in description["added_tokens"]]
    ending = _renumber_processor(description.get("post_processor"), new)
    return description | {"model": model, "added_tokens": added, "post_processor": ending}


def _renumber_processor(step: Json | None, new: NewIds) -> Json | None:
    if step is None:
        return None
    changes: Json = {role: [step[role][0], new[step[role][1]]] for role in ("sep", "cls") if role in step}
    if "processors" in step:
        changes["processors"] = [_renumber_processor(each, new) for each in step["processors"]]
    if "special_tokens" in step:
        changes["special_tokens"] = {
            name: token | {"ids": [new[index] for index in token["ids"]]}
            for name, token in step["special_tokens"].items()
        }
    return step | changes


def renumber_table(path: Path, new: NewIds) -> None:
    """Rewrite a vocab.json, and any merges.txt beside it, with only the kept tokens."""
    ids = _renumbered(read_object(path), new)
    write_json(path, ids, indent=None)
    if (merges := path.with_name("merges.txt")).exists():
        lines = merges.read_text(encoding="utf-8-sig").split("\n")
        kept = [line for line in lines if not line or line.startswith("#version") or _survives(line, ids)]
        merges.write_text("\n".join(kept), encoding="utf-8", newline="\n")


def drop_lines(path: Path, dropped: AbstractSet[str]) -> None:
    """Remove the dropped pieces from BARTpho's dict.txt, in which a piece's line gives its id."""
    lines = filter(str.split, read_lines(path))
    kept = "".join(f"{line}\n" for line in lines if line.split()[0] not in dropped)
    path.write_text(kept, encoding="utf-8", newline="\n")


def drop_pieces(path: Path, dropped: AbstractSet[str]) -> None:
    """Remove the dropped pieces from a SentencePiece model file, in which a piece's place gives its id."""
    model = parse_model(path.read_bytes())
    ordinary = (NORMAL, UNUSED)
    kept = [piece for piece in model.pieces if piece.type not in ordinary or piece.piece not in dropped]
    # Without its self-test, whose expected pieces may be gone.
    specs = {name: getattr(model, name) for name in ("trainer_spec", "normalizer_spec", "denormalizer_spec")}
    trimmed = type(model)(pieces=kept, **specs)
    trimmed.trainer_spec.vocab_size = len(kept)
    path.write_bytes(trimmed.SerializeToString(deterministic=True))


def _renumbered(ids: Mapping[str, int], new: NewIds) -> dict[str, int]:
    return {piece: new[index] for piece, index in ids.items() if index in new}


def _survives(merge: str | list[str], ids: Mapping[str, int]) -> bool:
    left, right = pair_of(merge)
    return left in ids and right in ids and left + right in ids

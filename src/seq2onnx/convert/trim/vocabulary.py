"""Reads an export's vocabulary for trimming, and finds the tokens that its tokenizer cannot do without."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from seq2onnx.convert.graph.text.byte_level import read_bytes
from seq2onnx.errors import OptionError
from seq2onnx.formats.json_files import Json, read_object
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.config import SENTENCEPIECE_FILES
from seq2onnx.tokenizer.pieces import BPE, NORMAL, UNUSED, parse_model
from seq2onnx.tokenizer.vocabulary import BYTE_PIECES, ids_of

Rank = Callable[[str, str], float]  # of a merge: the lowest goes first, and infinity never


class Vocabulary:
    """Holds a tokenizer's pieces and ids, its essential pieces, and the order of its BPE merges."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, description: Json, is_target: bool) -> None:
        """Read an export's vocabulary or, with `is_target`, the target one of a model that has two."""
        model = description["model"]
        has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if has_affixes or model.get("type") in ("WordLevel", "WordPiece"):
            raise OptionError(
                "Only a unigram tokenizer or a BPE one without affixes can be trimmed. "
                "Export this model without trimming."
            )
        added = {token["content"]: token["id"] for token in description["added_tokens"]}
        self.ids = read_object(folder / "target_vocab.json") if is_target else ids_of(model) | added
        self.pieces = {index: piece for piece, index in self.ids.items()}
        self.is_byte_level = "ByteLevel" in str(description.get("decoder"))
        self.essential = {*BYTE_PIECES, *added}
        # Some tokenizer classes count on the places of the ids up to the unknown token's.
        unknown = model["unk_id"] if "unk_id" in model else self.ids.get(model.get("unk_token"))
        self.essential |= set(self.pieces_of(range((unknown or 0) + 1)))
        self._codec = tokenizer.codec
        # One vocabulary may serve two SentencePiece models, so its texts are split as sources and as targets.
        serves_both = (folder / "target.spm").exists() and not tokenizer.config.values.get("separate_vocabs")
        self._sides = (False, True) if serves_both else (is_target,)
        self._ranks: list[Rank] = []
        if "merges" in model:
            merges = {tuple(pair_of(merge)): rank for rank, merge in enumerate(model["merges"])}
            self._ranks.append(lambda left, right: merges.get((left, right), math.inf))
        for name in ("target.spm",) if is_target else SENTENCEPIECE_FILES:
            if (folder / name).exists():
                self._add_piece_model(folder / name)

    def _add_piece_model(self, path: Path) -> None:
        model = parse_model(path.read_bytes())
        self.essential |= {piece.piece for piece in model.pieces if piece.type not in (NORMAL, UNUSED)}
        if model.trainer_spec.model_type == BPE:
            scores = {piece.piece: piece.score for piece in model.pieces if piece.type == NORMAL}
            self._ranks.append(lambda left, right: -scores.get(left + right, -math.inf))

    def split(self, texts: Sequence[str]) -> list[list[str]]:
        """Return the pieces of these texts, in each way that the tokenizer may split them."""
        # After a prefix, a byte-level text starts with a space.
        spaced = [f" {text}" for text in texts] if self.is_byte_level else []
        rows = (row for side in self._sides for row in self._codec.split([*texts, *spaced], side))
        return [self.pieces_of(row) for row in rows]

    def pieces_of(self, ids: Iterable[int]) -> list[str]:
        """Return the pieces that these ids stand for. An id without a piece is left out."""
        return [self.pieces[index] for index in ids if index in self.pieces]

    def text(self, piece: str) -> str:
        """Return the text that a piece stands for, without any bytes that make no whole character."""
        return read_bytes(piece).decode(errors="ignore") if self.is_byte_level else piece

    def with_parts(self, pieces: Iterable[str]) -> set[str]:
        """Return these pieces and all the smaller ones that BPE must merge on its way to them."""
        kept = set(pieces)
        return kept.union(*(_steps(piece, rank) for piece in kept - self.essential for rank in self._ranks))


def pair_of(merge: str | list[str]) -> list[str]:
    """Return the two pieces of a BPE merge, which is saved either as a pair or as one string."""
    return merge.split(" ") if isinstance(merge, str) else merge


def _steps(piece: str, rank: Rank) -> Iterator[str]:
    parts = list(piece)
    yield from parts
    while len(parts) > 1:
        best, at = min((rank(*pair), at) for at, pair in enumerate(pairwise(parts)))
        if best == math.inf:
            return
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
        yield parts[at]

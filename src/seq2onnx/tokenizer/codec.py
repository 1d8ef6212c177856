"""Text to ids and back, without special tokens.

Transformers has no tokenizer.json for ByT5, Marian and M2M100, and none can express them exactly, so
they are run from their own files.
"""

from __future__ import annotations

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from seq2onnx.tokenizer import vocabulary
from seq2onnx.tokenizer.backend import JsonCodec
from seq2onnx.tokenizer.config import Files, TokenizerConfig, content, damaged
from seq2onnx.tokenizer.conversion import piece_file
from seq2onnx.tokenizer.vocabulary import BYTE_OFFSET, required


class Codec(Protocol):
    def split(self, texts: Sequence[str], target: bool) -> list[list[int]]: ...

    def join(self, ids: Sequence[int]) -> str:
        """The text of target ids. Special tokens and ids without a token are left out."""

    def frame(self) -> tuple[list[int], list[int]]:
        """The special ids before and after a text, languages aside."""

    def token_id(self, token: str) -> int | None: ...

    def markers(self) -> list[str]:
        """Tokens among which the language codes and tags are, if there are any."""

    def settles(self, index: int) -> bool:
        """Whether the text before this id is safe from the ids that follow it."""


def open_codec(files: Files, config: TokenizerConfig) -> Codec:
    if config.kind == "ByT5":
        return _ByteCodec(config)
    if config.kind in ("Marian", "M2M100"):
        # Exports for transformers.js may hold nothing but a tokenizer.json.
        has_own_files = piece_file(config) in files and "vocab.json" in files
        if has_own_files or "tokenizer.json" not in files:
            return _PieceCodec(files, config)
    return JsonCodec.open(files, config)


class _TableCodec(ABC):
    """Handles the added tokens, and leaves the text between them to a subclass."""

    def __init__(
        self, config: TokenizerConfig, source_ids: dict[str, int], target_ids: dict[str, int]
    ) -> None:
        self._ids = {False: source_ids, True: target_ids}
        self._end = source_ids[content(config.values["eos_token"])]
        self._added = {token.content: token for token in config.added}
        special = {token.content for token in config.added if token.special}
        self._tokens = {index: token for token, index in target_ids.items() if token not in special}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    @abstractmethod
    def _split_plain(self, text: str, target: bool) -> list[int]: ...

    @abstractmethod
    def _join_plain(self, ids: list[int]) -> str: ...

    def split(self, texts: Sequence[str], target: bool) -> list[list[int]]:
        return [self._split(text, target) for text in texts]

    def _split(self, text: str, target: bool) -> list[int]:
        parts = self._pattern.split(text)  # the odd ones are added tokens
        for position in range(1, len(parts), 2):
            token = self._added[parts[position]]
            if token.lstrip:
                parts[position - 1] = parts[position - 1].rstrip()
            if token.rstrip:
                parts[position + 1] = parts[position + 1].lstrip()
        ids: list[int] = []
        for position, part in enumerate(parts):
            ids += [self._ids[target][part]] if position % 2 else self._split_plain(part, target)
        return ids

    def join(self, ids: Sequence[int]) -> str:
        kept = (index for index in ids if index in self._tokens)
        parts: list[str] = []
        for is_added, group in itertools.groupby(kept, lambda index: self._tokens[index] in self._added):
            run = list(group)
            parts += [self._tokens[index] for index in run] if is_added else [self._join_plain(run)]
        return " ".join(filter(None, parts))

    def frame(self) -> tuple[list[int], list[int]]:
        return [], [self._end]

    def token_id(self, token: str) -> int | None:
        return self._ids[False].get(token)

    def markers(self) -> list[str]:
        return [token for token in self._ids[False] if token.startswith((">>", "__"))]

    def settles(self, index: int) -> bool:
        return True


class _ByteCodec(_TableCodec):
    def __init__(self, config: TokenizerConfig) -> None:
        ids = vocabulary.from_bytes(config)
        super().__init__(config, ids, ids)

    def _split(self, text: str, target: bool) -> list[int]:
        ids = super()._split(text, target)
        return ids[:-1] if ids[-1:] == [self._end] else ids  # ByT5 never doubles the end token

    def _split_plain(self, text: str, target: bool) -> list[int]:
        return [byte + BYTE_OFFSET for byte in text.encode()]

    def _join_plain(self, ids: list[int]) -> str:
        return bytes(index - BYTE_OFFSET for index in ids).decode(errors="ignore")


class _PieceCodec(_TableCodec):
    """SentencePiece splits the text, and a separate vocab.json numbers the pieces."""

    def __init__(self, files: Files, config: TokenizerConfig) -> None:
        self._is_marian = config.kind == "Marian"
        source = _load_pieces(required(files, config, piece_file(config)))
        target = _load_pieces(required(files, config, "target.spm")) if self._is_marian else source
        self._models = {False: source, True: target}
        self._unknown = content(config.values["unk_token"])
        source_ids = target_ids = vocabulary.from_file(required(files, config, "vocab.json"), config)
        if config.values.get("separate_vocabs"):
            target_ids = vocabulary.from_file(required(files, config, "target_vocab.json"), config)
        super().__init__(config, source_ids, target_ids)

    def _split_plain(self, text: str, target: bool) -> list[int]:
        pieces = []
        if self._is_marian and text.startswith(">>") and "<<" in text:
            tag, text = text.split("<<", 1)
            pieces.append(f"{tag}<<")
        pieces += self._models[target].encode(text, out_type=str)
        ids = self._ids[target]
        return [ids.get(piece, ids[self._unknown]) for piece in pieces]

    def _join_plain(self, ids: list[int]) -> str:
        text: str = self._models[True].decode_pieces([self._tokens[index] for index in ids])
        # A piece that only the source model knows comes back with its space marker.
        return (text.replace("▁", " ") if self._is_marian else text).strip()


def _load_pieces(path: Path) -> Any:
    import sentencepiece

    try:
        model = sentencepiece.SentencePieceProcessor()
        model.LoadFromSerializedProto(path.read_bytes())
    except (OSError, RuntimeError, ValueError) as error:
        raise damaged(path, error) from error
    return model

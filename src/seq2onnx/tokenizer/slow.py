"""Reproduces Transformers' slow tokenizers from their own files.

No tokenizer.json can express them exactly. ByT5, Marian, M2M100, PLBart and BARTpho have no fast class, and
the rest differ from their fast counterparts around added tokens.
"""

from __future__ import annotations

import itertools
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from seq2onnx.caching import cached_property
from seq2onnx.tokenizer import vocabulary
from seq2onnx.tokenizer.backend import JsonCodec
from seq2onnx.tokenizer.config import Files, TokenizerConfig, damaged
from seq2onnx.tokenizer.conversion import convert, is_number_and_comma
from seq2onnx.tokenizer.pieces import SPACE, parse_model
from seq2onnx.tokenizer.vocabulary import BYTE_OFFSET, required

_WORD = re.compile(r"\S+", re.ASCII)  # a token may be a no-break space


def open_slow_codec(files: Files, config: TokenizerConfig) -> SlowCodec | None:
    """Open the slow codec that a tokenizer needs, or return None if its tokenizer.json does the work.

    An export for transformers.js may hold nothing but that file.
    """
    kind = config.kind
    if kind.algorithm == "bytes":
        return ByteCodec(config)
    if kind.algorithm == "spaces":
        return SpacedCodec(config, vocabulary.from_files(files, config))
    if kind.algorithm == "byte_level" and config.is_slow and {"vocab.json", "merges.txt"} <= files.keys():
        return ByteLevelCodec(files, config)
    has_pieces = kind.algorithm == "sentencepiece" and any(name in files for name in kind.piece_files)
    if kind.id_file:
        is_needed = (has_pieces and kind.id_file in files) or "tokenizer.json" not in files
    else:
        is_needed = has_pieces and (config.is_slow or kind.is_always_slow)
    return _open_piece_codec(files, config) if is_needed else None


class SlowCodec(ABC):
    """The base of the slow tokenizers. It matches added tokens, and a subclass splits the text between."""

    SEPARATOR = " "  # around an added token in decoded text

    def __init__(self, config: TokenizerConfig, ids: tuple[dict[str, int], dict[str, int]]) -> None:
        self.config = config
        self.ids = ids  # of the source, then of the target
        self._start, self._end = ([ids[0][token] for token in side] for side in config.frame)
        self._unknown = config.unknown_token
        self._added = {token.content: token for token in config.added}
        self._special = {token.content for token in config.added if token.special}
        self._tokens = {index: token for token, index in ids[1].items()}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    @abstractmethod
    def _split_plain(self, text: str, target: bool) -> list[int]: ...

    @abstractmethod
    def _join_plain(self, ids: list[int]) -> str: ...

    def split(self, texts: Sequence[str], target: bool) -> list[list[int]]:
        return [self._split(text, target) for text in texts]

    def _split(self, text: str, target: bool) -> list[int]:
        ids: list[int] = []
        for part in self._parts(text):
            ids += [self.ids[target][part]] if part in self._added else self._split_plain(part, target)
        return ids[:-1] if self.config.kind.ends_once and ids[-1:] == self._end else ids

    def _parts(self, text: str) -> list[str]:
        """Split a text into its added tokens and the text between them."""
        parts = ["", *filter(None, self._pattern.split(text)), ""]
        for position in range(1, len(parts) - 1):
            if token := self._added.get(parts[position]):
                before, after = parts[position - 1], parts[position + 1]
                if token.lstrip:
                    parts[position - 1] = before.rstrip()
                if token.rstrip:
                    parts[position + 1] = after.lstrip()
                # Inside a word, such a token goes back into its neighbour.
                if token.single_word and before[-1:] not in ("", " "):
                    parts[position - 1 : position + 1] = parts[position - 1] + token.content, ""
                elif token.single_word and after[:1] not in ("", " "):
                    parts[position : position + 2] = "", token.content + parts[position + 1]
        return list(filter(None, parts))

    def join(self, ids: Sequence[int], skip_special: bool = True) -> str:
        tokens, skipped = self._tokens, self._special if skip_special else ()
        kept = (index for index in ids if index in tokens and tokens[index] not in skipped)
        parts: list[tuple[str, bool]] = []  # each with whether it is an added token
        for is_added, group in itertools.groupby(kept, lambda index: tokens[index] in self._added):
            run = list(group)
            texts = [tokens[index] for index in run] if is_added else [self._join_plain(run)]
            parts += [(text, is_added) for text in texts]
        joined, follows_text = "", False
        for position, (text, is_added) in enumerate(parts):
            if text or position == len(parts) - 1:
                # A special token follows ordinary text directly.
                is_attached = follows_text and is_added and text in self._special
                joined += text if is_attached or not joined else self.SEPARATOR + text
                follows_text = not is_added
        return joined

    def spell(self, index: int, target: bool, skip_special: bool = True) -> bytes:
        token = (self._tokens if target else self._source_tokens).get(index)
        if token is None or (skip_special and (token in self._special or token == self._unknown)):
            return b""
        return token.encode() if token in self._added else self._spell_plain(index, token)

    def _spell_plain(self, index: int, token: str) -> bytes:
        return vocabulary.piece_bytes(token)

    @cached_property
    def _source_tokens(self) -> dict[int, str]:
        return {index: token for token, index in self.ids[0].items()}

    def frame(self) -> tuple[list[int], list[int]]:
        return self._start, self._end

    def token_id(self, token: str) -> int | None:
        return self.ids[0].get(token)

    def has_token(self, index: int) -> bool:
        return index in self._tokens

    def unknown_id(self, target: bool) -> int | None:
        return self.ids[target].get(self._unknown)

    def unknown_text(self, text: str, target: bool) -> str:
        return ""  # every character has bytes

    def added(self) -> list[str]:
        return list(self._added)

    def markers(self) -> list[str]:
        return [*(token for token in self.ids[0] if token.startswith((">>", "__", "<2"))), *self._added]

    def settles(self, index: int) -> bool:
        return True


class ByteCodec(SlowCodec):
    """ByT5's tokenizer, in which each byte of UTF-8 is one token."""

    def __init__(self, config: TokenizerConfig) -> None:
        ids = vocabulary.from_bytes(config)
        super().__init__(config, (ids, ids))

    def _split_plain(self, text: str, target: bool) -> list[int]:
        return [byte + BYTE_OFFSET for byte in text.encode()]

    def _join_plain(self, ids: list[int]) -> str:
        return bytes(index - BYTE_OFFSET for index in ids).decode(errors="ignore")

    def _spell_plain(self, index: int, token: str) -> bytes:
        return bytes([index - BYTE_OFFSET])


class ByteLevelCodec(SlowCodec):
    """The slow tokenizer of BART and its relatives, which run BPE on bytes."""

    # These ids hold their own spaces, which the slow class would double.
    SEPARATOR = ""

    def __init__(self, files: Files, config: TokenizerConfig) -> None:
        spaceless = replace(config, values=config.values | {"add_prefix_space": False})
        description = convert(files, spaceless)
        self.plain = JsonCodec.of(description, replace(spaceless, added=()))
        self.adds_space = bool(config.values.get("add_prefix_space"))
        super().__init__(config, (description["model"]["vocab"],) * 2)

    def _parts(self, text: str) -> list[str]:
        return super()._parts(f" {text}" if self.adds_space and text[:1].strip() else text)

    def _split_plain(self, text: str, target: bool) -> list[int]:
        return self.plain.split([text], target)[0]

    def _join_plain(self, ids: list[int]) -> str:
        return self.plain.join(ids)

    def _spell_plain(self, index: int, token: str) -> bytes:
        return self.plain.spell(index, target=True)


class SpacedCodec(SlowCodec):
    """A tokenizer for text that is already split into tokens, with white space between them."""

    def _split_plain(self, text: str, target: bool) -> list[int]:
        ids = self.ids[target]
        return [ids.get(word, ids[self._unknown]) for word in _WORD.findall(text)]

    def _join_plain(self, ids: list[int]) -> str:
        return " ".join(self._tokens[index] for index in ids)

    def unknown_text(self, text: str, target: bool) -> str:
        return "".join(word for word in _WORD.findall(text) if word not in self.ids[target])


class PieceCodec(SlowCodec):
    """A slow tokenizer in which SentencePiece splits the text, and a table gives the pieces' ids."""

    def __init__(
        self, config: TokenizerConfig, models: tuple[Any, Any], ids: tuple[dict[str, int], dict[str, int]]
    ) -> None:
        super().__init__(config, ids)
        self.models = models

    def _pieces(self, text: str, target: bool) -> list[str]:
        pieces = []
        if self.config.kind.splits_off_tag and text.startswith(">>") and "<<" in text:
            tag, text = text.split("<<", 1)
            pieces.append(f"{tag}<<")
        return [*pieces, *self.models[target].encode(text, out_type=str)]

    def _split_plain(self, text: str, target: bool) -> list[int]:
        ids = self.ids[target]
        return [ids.get(piece, ids[self._unknown]) for piece in self._pieces(text, target)]

    def _join_plain(self, ids: list[int]) -> str:
        text: str = self.models[1].decode_pieces([self._tokens[index] for index in ids])
        # A piece that this model does not know comes back with its space marker.
        return (text.replace(SPACE, " ") if self.config.kind.has_foreign_pieces else text).strip()

    def unknown_text(self, text: str, target: bool) -> str:
        plain = (part for part in self._parts(text) if part not in self._added)
        pieces = (piece for part in plain for piece in self._pieces(part, target))
        return "".join(piece for piece in pieces if piece not in self.ids[target]).replace(SPACE, "")

    def settles(self, index: int) -> bool:
        return not self._tokens.get(index, "").startswith("<0x")  # perhaps a part of a character


class T5Codec(PieceCodec):
    """T5's slow tokenizer under `legacy=False`, which adds no space to the text after an added token."""

    def __init__(self, config: TokenizerConfig, model: Any, ids: dict[str, int]) -> None:
        proto = parse_model(model.serialized_model_proto())
        proto.normalizer_spec.add_dummy_prefix = False
        model.LoadFromSerializedProto(proto.SerializeToString())
        super().__init__(config, (model, model), (ids, ids))
        self.prefix = "" if config.values.get("add_prefix_space") is False else SPACE
        self.anchor_size = len(model.encode(self._unknown))

    def _parts(self, text: str) -> list[str]:
        parts = super()._parts(text and self.prefix + text.replace(SPACE, " "))
        opens_with_special = len(parts) > 1 and parts[1] in self._special and parts[0] not in self._added
        return parts[1:] if opens_with_special and self._pieces(parts[0], False) == [SPACE] else parts

    def _pieces(self, text: str, target: bool) -> list[str]:
        if not text.startswith((SPACE, " ")):
            return super()._pieces(text, target)
        # SentencePiece drops a leading space, unless something stands before it.
        return super()._pieces(self._unknown + text, target)[self.anchor_size :]


class AlbertCodec(PieceCodec):
    """ALBERT's slow tokenizer, which normalizes text before SentencePiece and splits commas off numbers."""

    def _parts(self, text: str) -> list[str]:
        if self.config.values["do_lower_case"]:
            parts = self._pattern.split(text)
            # Letter by letter, so that a final sigma is an ordinary one.
            text = "".join(part if part in self._added else "".join(map(str.lower, part)) for part in parts)
        return super()._parts(text)

    def _pieces(self, text: str, target: bool) -> list[str]:
        pieces = super()._pieces(self._normalized(text), target)
        return [part for piece in pieces for part in self._comma_apart(piece)]

    def _normalized(self, text: str) -> str:
        values = self.config.values
        text = " ".join(text.split()) if values.get("remove_space", True) else text
        text = text.replace("``", '"').replace("''", '"')
        if not values.get("keep_accents"):
            text = "".join(itertools.filterfalse(unicodedata.combining, unicodedata.normalize("NFKD", text)))
        return text.lower() if values["do_lower_case"] else text

    def _comma_apart(self, piece: str) -> list[str]:
        if not is_number_and_comma(piece):
            return [piece]
        first, *rest = super()._pieces(piece[:-1].replace(SPACE, ""), False)
        first = first if piece.startswith(SPACE) else first.removeprefix(SPACE)
        return list(filter(None, [first, *rest, ","]))


def _open_piece_codec(files: Files, config: TokenizerConfig) -> PieceCodec:
    kind = config.kind
    source = target = _load_pieces(required(files, config, *kind.piece_files))
    if kind.target_piece_file:
        target = _load_pieces(required(files, config, kind.target_piece_file))
    if kind.id_file:
        source_ids, target_ids = vocabulary.from_files(files, config)
    else:
        pieces = source.id_to_piece(list(range(len(source))))
        source_ids = target_ids = vocabulary.from_pieces(pieces, files, config)
    if kind.has_legacy_mode and config.values.get("legacy") is False:
        return T5Codec(config, source, source_ids)
    codec = AlbertCodec if kind.has_albert_rules else PieceCodec
    return codec(config, (source, target), (source_ids, target_ids))


def _load_pieces(path: Path) -> Any:
    import sentencepiece

    try:
        model = sentencepiece.SentencePieceProcessor()
        model.LoadFromSerializedProto(path.read_bytes())
    except (OSError, RuntimeError, ValueError) as error:
        raise damaged(path, error) from error
    return model

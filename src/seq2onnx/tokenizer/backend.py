"""Runs a tokenizer.json on the `tokenizers` library, which no other module touches."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

import tokenizers

from seq2onnx.errors import TokenizerError
from seq2onnx.formats.json_files import Json
from seq2onnx.tokenizer.config import AddedToken, Files, TokenizerConfig, damaged
from seq2onnx.tokenizer.conversion import bert_rules, convert
from seq2onnx.tokenizer.vocabulary import BYTE_CHARACTERS, piece_bytes

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_LONG_TEXT = 4096
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# Language tags are user-defined symbols, which come first. Listing a whole vocabulary would slow loading.
_RESERVED_IDS = 1024


class JsonCodec:
    """Encodes and decodes text as a tokenizer.json describes. It never changes, so threads may share it."""

    def __init__(self, text: str, config: TokenizerConfig) -> None:
        self._backend = tokenizers.Tokenizer.from_str(text)
        self.truncation_side: str | None = (self._backend.truncation or {}).get("direction")
        self._backend.no_padding()
        self._backend.no_truncation()
        self.overridden = self._override(config)
        self._declare(config)
        self._rescue_erased_tokens()
        if config.kind.frames_by_flags and config.values.keys() & {"add_bos_token", "add_eos_token"}:
            self._frame_by_flags(config)
        self._unknown = config.unknown_token
        self._unknown_id = self.token_id(self._unknown)
        added = self._backend.get_added_tokens_decoder()
        self._special = frozenset(index for index, token in added.items() if token.special)

    @classmethod
    def open(cls, files: Files, config: TokenizerConfig) -> JsonCodec:
        """Open a folder's tokenizer.json, or build one from its older tokenizer files."""
        if "tokenizer.json" not in files:
            return cls.of(convert(files, config), config)
        try:
            return cls(files["tokenizer.json"].read_text(encoding="utf-8-sig"), config)
        except Exception as error:  # the library raises nothing narrower
            raise damaged(files["tokenizer.json"], error) from error

    @classmethod
    def of(cls, description: Json, config: TokenizerConfig) -> JsonCodec:
        """Build a codec from the parsed contents of a tokenizer.json."""
        try:
            return cls(json.dumps(description), config)
        except Exception as error:
            raise TokenizerError(
                f"The tokenizer's files do not make a tokenizer ({error}). "
                "Fetch them again, or name another tokenizer with --tokenizer."
            ) from error

    def _override(self, config: TokenizerConfig) -> Json:
        """Apply tokenizer_config.json's settings over tokenizer.json's, as Transformers does.

        Return the stages that changed.
        """
        backend, algorithm = self._backend, config.kind.algorithm
        prefixed = config.values.get("add_prefix_space", False if algorithm == "byte_level" else None)
        wanted = {}
        if isinstance(backend.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel) and type(prefixed) is bool:
            wanted["pre_tokenizer"] = {"add_prefix_space": prefixed}
        has_bert_normalizer = isinstance(backend.normalizer, tokenizers.normalizers.BertNormalizer)
        if has_bert_normalizer and algorithm == "word_piece":
            wanted["normalizer"] = bert_rules(config)
        for stage, settings in wanted.items():
            for name, value in settings.items():
                setattr(getattr(backend, stage), name, value)
        return {stage: json.loads(getattr(backend, stage).__getstate__()) for stage in wanted}

    def _declare(self, config: TokenizerConfig) -> None:
        """Add the tokens that only tokenizer_config.json names or describes, as Transformers does."""
        present = {token.content: token for token in self._backend.get_added_tokens_decoder().values()}
        missing = [
            tokenizers.AddedToken(token.content, **{flag: getattr(token, flag) for flag in _FLAGS})
            for token in config.added
            if token.content not in present or _supersedes(token, present[token.content])
        ]
        if missing:
            self._backend.add_tokens(missing)

    def _frame_by_flags(self, config: TokenizerConfig) -> None:
        """Replace the post-processor with one made from add_bos_token and add_eos_token, as Gemma does."""
        before, after = (
            [config.tokens_by_role[role]] if config.values.get(f"add_{role}", usual) else []
            for role, usual in (("bos_token", True), ("eos_token", False))
        )
        self._backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[*before, "$A", *after],
            special_tokens=[(token, self.token_id(token)) for token in {*before, *after}],
        )

    def _rescue_erased_tokens(self) -> None:
        """Match in the raw text each added token that the normalizer would erase, such as a line break.

        Otherwise `tokenizers` finds such a token everywhere, and then panics or takes all memory.
        """
        tokens = self._backend.get_added_tokens_decoder().values()
        erased = {token.content for token in tokens if token.normalized and not self.normalize(token.content)}
        if erased:
            description = self.description()
            for token in description["added_tokens"]:
                token["normalized"] &= token["content"] not in erased
            self._backend = tokenizers.Tokenizer.from_str(json.dumps(description))

    def description(self) -> Json:
        """Return the tokenizer.json that is in effect, with every default spelled out."""
        description: Json = json.loads(self._backend.to_str())
        return description

    def normalize(self, text: str) -> str:
        """Apply the tokenizer's normalizer to a text."""
        normalizer = self._backend.normalizer
        return text if normalizer is None else str(normalizer.normalize_str(text))

    def added_tokens(self) -> list[Json]:
        """List the added tokens, in the form that tokenizer.json gives them."""
        return [
            {"id": index, "content": token.content, **{flag: getattr(token, flag) for flag in _FLAGS}}
            for index, token in sorted(self._backend.get_added_tokens_decoder().items())
        ]

    def split(self, texts: Sequence[str], target: bool) -> list[list[int]]:
        if len(texts) == 1:
            return [self._encode(texts[0]).ids]
        return [item.ids for item in self._backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    def _encode(self, text: str) -> tokenizers.Encoding:
        # A batch starts the library's thread pool, but only a batch lets other threads run meanwhile.
        if len(text) > _LONG_TEXT:
            return self._backend.encode_batch([text], add_special_tokens=False)[0]
        return self._backend.encode(text, add_special_tokens=False)

    def join(self, ids: Sequence[int], skip_special: bool = True) -> str:
        known = [index for index in ids if 0 <= index < 1 << 32]
        return str(self._backend.decode(known, skip_special_tokens=skip_special))

    def spell(self, index: int, target: bool, skip_special: bool = True) -> bytes:
        text, token = self.join([index], skip_special), self._backend.id_to_token(index)
        if "\ufffd" in text and "\ufffd" not in token:  # a part of a character
            return piece_bytes(token) if _BYTE.fullmatch(token) else bytes(map(BYTE_CHARACTERS.index, token))
        # WordPiece marks the tokens inside a word.
        return text.removeprefix(getattr(self._backend.decoder, "prefix", "")).encode()

    def frame(self) -> tuple[list[int], list[int]]:
        probe = self._backend.encode("a")
        start = probe.sequence_ids.index(0) if 0 in probe.sequence_ids else 0
        return probe.ids[:start], probe.ids[start + probe.sequence_ids.count(0) :]

    def token_id(self, token: str) -> int | None:
        index: int | None = self._backend.token_to_id(token)
        return index

    def has_token(self, index: int) -> bool:
        return self._backend.id_to_token(index) is not None

    def unknown_id(self, target: bool) -> int | None:
        return self._unknown_id

    def unknown_text(self, text: str, target: bool) -> str:
        encoding = self._encode(text)
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        parts = (text[start:end] for index, (start, end) in spans if index == self._unknown_id)
        return "".join(part for part in parts if part.strip() != self._unknown)

    def added(self) -> list[str]:
        return [token.content for token in self._backend.get_added_tokens_decoder().values()]

    def markers(self) -> list[str]:
        return [*filter(None, map(self._backend.id_to_token, range(_RESERVED_IDS))), *self.added()]

    def settles(self, index: int) -> bool:
        # One stray byte turns the whole run of byte tokens before it into replacement characters.
        token = self._backend.id_to_token(index) if 0 <= index < 1 << 32 else None
        return token is not None and index not in self._special and not _BYTE.fullmatch(token)


def _supersedes(token: AddedToken, present: tokenizers.AddedToken) -> bool:
    """Tell whether the configuration's version of an added token replaces that of tokenizer.json."""
    differs = token.overrides and any(getattr(token, flag) != getattr(present, flag) for flag in _FLAGS)
    return differs or (token.special and not present.special)

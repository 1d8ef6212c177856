"""Text to ids and back, without special tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from seq2onnx.tokenizer.backend import JsonCodec
from seq2onnx.tokenizer.config import Files, TokenizerConfig
from seq2onnx.tokenizer.slow import open_slow_codec


class Codec(Protocol):
    def split(self, texts: Sequence[str], target: bool) -> list[list[int]]: ...

    def join(self, ids: Sequence[int], skip_special: bool = True) -> str:
        """The text of target ids. Ids without a token are left out."""

    def frame(self) -> tuple[list[int], list[int]]:
        """The special ids before and after a text, languages aside."""

    def token_id(self, token: str) -> int | None: ...

    def has_token(self, index: int) -> bool:
        """Whether a target id stands for a token."""

    def unknown_id(self, target: bool) -> int | None: ...

    def unknown_text(self, text: str, target: bool) -> str:
        """The parts of the text that become the unknown token."""

    def added(self) -> list[str]:
        """The tokens that are matched in the text before the rest is split."""

    def markers(self) -> list[str]:
        """Tokens among which the language codes and tags are, if there are any."""

    def settles(self, index: int) -> bool:
        """Whether the text before this id is safe from the ids that follow it."""


def open_codec(files: Files, config: TokenizerConfig) -> Codec:
    return open_slow_codec(files, config) or JsonCodec.open(files, config)

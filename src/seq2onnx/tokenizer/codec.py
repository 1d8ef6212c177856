"""Defines `Codec`, the interface that the fast and the slow tokenizers share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from seq2onnx.tokenizer.backend import JsonCodec
from seq2onnx.tokenizer.config import Files, TokenizerConfig
from seq2onnx.tokenizer.slow import open_slow_codec


class Codec(Protocol):
    """Turns text into token ids and back, adding no special tokens.

    Some Marian models have a vocabulary for each side, and `target` chooses the output's.
    """

    def split(self, texts: Sequence[str], target: bool) -> list[list[int]]:
        """Return each text's token ids."""

    def join(self, ids: Sequence[int], skip_special: bool = True) -> str:
        """Return the text of target ids. Ids without a token are left out."""

    def spell(self, index: int, target: bool, skip_special: bool = True) -> bytes:
        """Return the UTF-8 that one token stands for, give or take spaces."""

    def frame(self) -> tuple[list[int], list[int]]:
        """Return the special token ids that go before and after a text, apart from language codes."""

    def token_id(self, token: str) -> int | None:
        """Return a token's id in the source vocabulary, or None if it has none."""

    def has_token(self, index: int) -> bool:
        """Tell whether a target id stands for a token."""

    def unknown_id(self, target: bool) -> int | None:
        """Return the id of the unknown token, if the vocabulary has one."""

    def unknown_text(self, text: str, target: bool) -> str:
        """Return the parts of a text that become the unknown token, joined together."""

    def added(self) -> list[str]:
        """List the added tokens, which are matched in the text before the rest is split."""

    def markers(self) -> list[str]:
        """List the tokens to search for language codes and tags. The list may hold other tokens too."""

    def settles(self, index: int) -> bool:
        """Tell whether the decoded text up to this id is final, whatever ids follow it."""


def open_codec(files: Files, config: TokenizerConfig) -> Codec:
    """Open the codec that gives Transformers' ids: a slow one where needed, or else a tokenizer.json."""
    return open_slow_codec(files, config) or JsonCodec.open(files, config)

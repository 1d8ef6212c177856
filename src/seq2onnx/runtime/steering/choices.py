"""Turns the `choices` option into the model's tokens."""

from __future__ import annotations

from collections.abc import Sequence

from seq2onnx.errors import OptionError
from seq2onnx.runtime.decoding.choices import Trie
from seq2onnx.tokenizer import Tokenizer


class Choices:
    """The outputs that the `choices` option allows, as token ids, after the special tokens in `opening`.

    It refuses a text that the model cannot spell or tell from another, and calls it a `noun`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        texts: Sequence[str],
        opening: Sequence[int],
        end_tokens: Sequence[int],
        noun: str = "choice",
    ) -> None:
        unknown = tokenizer.unknown_id(target=True)
        self._texts: dict[tuple[int, ...], str] = {}
        for text, ids in zip(texts, tokenizer.encode_parts(texts), strict=True):
            if not ids or unknown in ids:
                lacking = "".join(tokenizer.unknown_characters(text, target=True)) or text
                raise OptionError(
                    f"The model's vocabulary cannot spell {lacking!r} in the {noun} {text!r}. Reword it."
                )
            if any(token in end_tokens for token in ids):
                raise OptionError(f"The {noun} {text!r} holds the end token, so it would be cut. Reword it.")
            if (other := self._texts.setdefault((*opening, *ids), text)) != text:
                raise OptionError(
                    f"The {noun}s {other!r} and {text!r} are the same to the model. Reword or drop one."
                )
        self.trie = Trie(self._texts)

    def text(self, ids: Sequence[int]) -> str | None:
        """Return the choice with these ids as the caller spelled it, which decoding may not restore."""
        return self._texts.get(tuple(ids))

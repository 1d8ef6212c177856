"""Defines `ModelTokenizer`, the small public tokenizer that `Model.tokenizer` returns."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from numbers import Integral

from seq2onnx.errors import InputError
from seq2onnx.tokenizer.tokenizer import Tokenizer


class ModelTokenizer:
    """Encodes and decodes one text at a time with a model's own tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        target: bool = False,
        src_lang: str | None = None,
        tgt_lang: str | None = None,
    ) -> list[int]:
        """Return the token ids of an input, or with `target` those of an output. No prefix is added."""
        if not add_special_tokens:
            return self._tokenizer.split(text, target)
        if target:
            return self._tokenizer.encode_targets([text], tgt_lang)[0]
        return self._tokenizer.encode([text], src_lang, tgt_lang)[0]

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """Return the text of an output's token ids, as `Result.text` would have it."""
        listed = ids.tolist() if hasattr(ids, "tolist") else ids
        tokens = list(listed) if isinstance(listed, Iterable) else [listed]
        for token in tokens:
            if not isinstance(token, Integral):
                raise InputError(f"The ids hold {reprlib.repr(token)}. Pass one list of integers.")
        return self._tokenizer.decode(tokens, skip_special_tokens)

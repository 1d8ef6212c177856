"""Checks that a tokenizer from elsewhere suits a trimmed export, whose tokens have new ids."""

from __future__ import annotations

from seq2onnx.errors import TokenizerError
from seq2onnx.formats.trimming import TRIMMING_NAME, Trimming
from seq2onnx.sources.hub import Source
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.config import FILE_NAMES

_COMPARED_IDS = 64


def check_numbering(export: Source, supplier: Source) -> None:
    """Refuse a tokenizer from elsewhere whose token ids differ from those of a vocabulary-trimmed export."""
    if TRIMMING_NAME not in export.files():
        return
    trimming = Trimming.read(export.fetch(TRIMMING_NAME).parent)
    own = Tokenizer(export.fetch_present(FILE_NAMES), {}, {})
    config = {"tokenizer_class": own.config.values["tokenizer_class"]}
    other = Tokenizer(supplier.fetch_present(FILE_NAMES), config, {})
    # Trimming keeps the tokens' order, so any dropped token moves the last ones.
    last_ids = range(trimming.tokens_after if trimming else 0)[-_COMPARED_IDS:]
    for index in filter(own.codec.has_token, last_ids):
        if own.decode([index], False).strip() != other.decode([index], False).strip():
            raise TokenizerError(
                f"{export.name} has a trimmed vocabulary, so its token ids are not those of the tokenizer "
                "that was passed. Leave out the tokenizer, or take it from the export's folder."
            )

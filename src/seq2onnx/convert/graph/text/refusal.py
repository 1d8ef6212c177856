"""The error for a tokenizer that a graph could only approximate."""

from __future__ import annotations

from seq2onnx.errors import TokenizerError


def inexpressible(what: str) -> TokenizerError:
    return TokenizerError(
        f"text_model.onnx cannot express this tokenizer exactly: it has {what}. "
        "Export with --single-file instead of --with-tokenizer, and tokenize outside the graph."
    )

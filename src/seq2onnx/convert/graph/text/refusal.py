"""Defines the error for a tokenizer that cannot be reproduced exactly as an ONNX graph."""

from __future__ import annotations

from seq2onnx.errors import TokenizerError


def inexpressible(what: str) -> TokenizerError:
    """Return the error which says that a graph cannot express a tokenizer, because it has `what`."""
    return TokenizerError(
        f"text_model.onnx cannot express this tokenizer exactly: it has {what}. "
        "Export with --single-file instead of --with-tokenizer, and tokenize outside the graph."
    )

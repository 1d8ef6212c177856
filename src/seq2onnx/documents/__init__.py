"""Reads a document as segments of text, and writes their translations back into it. It knows no model."""

from importlib import import_module

from seq2onnx.documents.segments import MAX_CHARACTERS, Document, Template
from seq2onnx.errors import InputError


def read(text: str, format: str, language: str | None = None) -> Document[str]:
    """Read a text as "html", "markdown", "xml" or "icu". `language` is the one that it will be put into."""
    check_length(text)
    body, module = text.removeprefix("\ufeff"), import_module(f"{__name__}.{format}")
    return Template(
        [text[: len(text) - len(body)], module.read(body, language) if format == "icu" else module.read(body)]
    )


def check_length(text: str) -> None:
    """Refuse a text that is too long to be a document."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"The document has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it."
        )

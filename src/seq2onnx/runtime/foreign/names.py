"""Guesses from ONNX file names, to order downloads and break ties but never to decide a graph's role."""

from __future__ import annotations

import posixpath
import re

PRECISION_ORDER = ("fp32", "int8", "fp16", "int4")

_ROLE_WORDS = {"encoder", "decoder", "model", "merged", "with", "past", "init"}
# In order of preference: for example, q4 computes in fp32, which suits a CPU better than q4f16 does.
_VARIANT_WORDS = {
    "optimized": None,
    **dict.fromkeys(("quantized", "q8", "int8", "uint8", "qint8", "quint8"), "int8"),
    "fp16": "fp16",
    **dict.fromkeys(("q4", "int4", "bnb4", "q4f16"), "int4"),
}


def likely_precision(name: str) -> str:
    return next(filter(None, map(_VARIANT_WORDS.get, reversed(_words(name)))), "fp32")


def model_label(name: str) -> str:
    """Return an ONNX file's name without its words for roles and variants, such as "t5-small"."""
    return "-".join(word for word in _words(name) if word not in _ROLE_WORDS and word not in _VARIANT_WORDS)


def role_words(name: str) -> set[str]:
    return _ROLE_WORDS.intersection(_words(name))


def variant(name: str) -> tuple[int, str, str, list[int]]:
    """Return a sort key that is equal for ONNX files that seem to be one set, and lower for plainer names."""
    ranks = [list(_VARIANT_WORDS).index(word) for word in _words(name) if word in _VARIANT_WORDS]
    return name.count("/"), posixpath.dirname(name), model_label(name), ranks


def reading_order(name: str, precision: str | None) -> tuple[object, ...]:
    likely, words = likely_precision(name), _words(name)
    role = ("encoder" not in words, "merged" not in words, "decoder" not in words)
    return likely != precision, PRECISION_ORDER.index(likely), variant(name), role, name


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", posixpath.splitext(posixpath.basename(name))[0].lower())

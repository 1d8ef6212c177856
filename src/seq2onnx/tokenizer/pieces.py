"""Reads the protobuf message in a SentencePiece model's file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

SPACE = "▁"  # how a piece spells a space
UNIGRAM, BPE, WORD, CHARACTER = 1, 2, 3, 4  # model types
NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5  # piece types


def parse_model(serialized: bytes) -> Any:
    """Parse the bytes of a SentencePiece model into its protobuf message."""
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto.FromString(serialized)  # type: ignore[attr-defined, unused-ignore]


def has_only_a_slow_class(path: Path) -> bool:
    """Tell whether a file is a word or character model, of which Transformers makes no fast tokenizer."""
    from google.protobuf.message import DecodeError

    try:
        return parse_model(path.read_bytes()).trainer_spec.model_type in (WORD, CHARACTER)
    except (OSError, DecodeError):  # whatever reads the pieces reports this
        return False

"""Builds GPT-2's byte-level steps, which BART uses: splitting words, and writing each byte as a character."""

from __future__ import annotations

from functools import reduce
from operator import or_

from seq2onnx.convert.graph.text import utf8
from seq2onnx.convert.graph.text.arrays import Array, where
from seq2onnx.convert.graph.text.characters import WHITESPACE, class_numbers
from seq2onnx.convert.graph.text.symbols import GAP, SPACE, insert_before, starts_with
from seq2onnx.convert.graph.text.tables import classify, look_up
from seq2onnx.tokenizer.vocabulary import BYTE_CHARACTERS

_CONTRACTIONS = {2: ("'s", "'t", "'m", "'d"), 3: ("'re", "'ve", "'ll")}


def split_words(symbols: Array) -> Array:
    r"""Put a GAP between words, as GPT-2's regular expression splits them.

    The expression is `'s|'t|...| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`.
    """
    classes = classify(class_numbers(WHITESPACE, r"\p{L}", r"\p{N}"), symbols)
    is_blank = classes == 1
    is_visible = (symbols >= 0) & ~is_blank
    changes = (classes != classes.before()) | (symbols.before() < 0)
    starts = (changes & ~(is_visible & (symbols.before() == SPACE))) | (is_blank & is_visible.after())
    for size, contractions in _CONTRACTIONS.items():
        reached = (starts & reduce(or_, (starts_with(symbols, text) for text in contractions))).before()
        starts = starts & ~reached
        for _ in range(size - 1):
            reached = reached.before()
        starts = starts | reached
    return insert_before(symbols, starts & (symbols >= 0) & (symbols.before() >= 0), GAP)


def spell_bytes(symbols: Array) -> Array:
    """Replace each character by the printable characters that stand for its UTF-8 bytes."""
    encoded = utf8.encode(symbols)
    return where(encoded < 0, encoded, look_up(list(map(ord, BYTE_CHARACTERS)), encoded.at_least(0)))


def read_bytes(piece: str) -> bytes:
    """Return the bytes that a byte-level piece stands for.

    A piece with a character outside the byte alphabet, as an added token may be, stands for its own UTF-8.
    """
    places = [BYTE_CHARACTERS.find(character) for character in piece]
    return piece.encode() if -1 in places else bytes(places)

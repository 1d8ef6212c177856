"""Builds the tokenizer's step that finds added tokens, such as `</s>`, before the rest of a text is split."""

from __future__ import annotations

from collections.abc import Sequence

from seq2onnx.convert.graph.text.arrays import Array, where
from seq2onnx.convert.graph.text.characters import WHITESPACE, WORD, is_in
from seq2onnx.convert.graph.text.symbols import leftmost, token
from seq2onnx.convert.graph.text.tables import MISSING, Trie, look_up
from seq2onnx.tokenizer.config import AddedToken


def match_added_tokens(symbols: Array, tokens: Sequence[AddedToken], whitespace: str = WHITESPACE) -> Array:
    """Replace each added token's text by the token, preferring the leftmost and then the longest match.

    A token also swallows the whitespace that its `lstrip` and `rstrip` flags ask for.
    """
    if not tokens:
        return symbols
    lengths, matched = Trie.of({added.content: at for at, added in enumerate(tokens)}).longest(symbols)
    starts, covered = leftmost(lengths)
    positions = symbols.indices()
    owners = (starts | (positions == 0)).last_true()

    def has(flag: str, indices: Array) -> Array:
        return look_up([*(getattr(added, flag) for added in tokens), False], indices)

    if any(added.single_word for added in tokens):
        is_word = is_in(symbols, WORD)
        stands = ~(has("single_word", matched) & (is_word.before() | is_word[positions + lengths]))
        starts, covered = starts & stands, covered & stands[owners]
    dropped = covered & ~starts
    if any(added.lstrip or added.rstrip for added in tokens):
        inside, is_space = where(covered, matched[owners], MISSING), is_in(symbols, whitespace) & ~covered
        left, right = inside[(~is_space).last_true()], inside[(~is_space).next_true()]
        dropped = dropped | (is_space & (has("rstrip", left) | has("lstrip", right)))
    ids = look_up([added.id or 0 for added in tokens], matched)
    return where(starts, token(ids), symbols)[~dropped]

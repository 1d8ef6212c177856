"""Builds the nodes that apply the target language in `text_model.onnx`, set at export or at run time."""

from __future__ import annotations

from collections.abc import Sequence

from seq2onnx.convert.graph.text.arrays import Array, where
from seq2onnx.convert.graph.text.characters import PYTHON_WHITESPACE, is_in
from seq2onnx.convert.graph.text.symbols import (
    ROW,
    is_row_start,
    is_segment_start,
    leading,
    rewrite,
    row_numbers,
    starts_with,
)
from seq2onnx.convert.graph.text.tables import MISSING, Trie, look_up, of_length
from seq2onnx.options import GenerationOptions
from seq2onnx.tokenizer import Tokenizer

# How the tags of Marian and of MADLAD open, what may come first and then in their codes, and how they close.
_TAG_FORMS = {">>": (r"[^<>\s]", r"[^<>\s]", "<<"), "<2": ("[A-Za-z]", r"[\p{L}\p{N}_-]", ">")}


class TargetLanguage:
    """Applies the target language in a graph, as a tag before each text or as the decoder's first tokens.

    `given` holds the graph's `tgt_lang` input as bytes. If it is None or empty, the options' language is
    used.
    """

    def __init__(self, tokenizer: Tokenizer, options: GenerationOptions, given: Array | None) -> None:
        self._tokenizer, self._options, self._codes = tokenizer, options, tokenizer.languages.targets()
        self._tags = [tag.strip() for tag in tokenizer.languages.tags()]
        self._chosen = None if given is None else self._find(given)

    def _find(self, given: Array) -> Array:
        """Return the index of a language code among the model's, or MISSING for an empty code."""
        symbols = given.scope.join(given.astype("int64"), [0])
        symbols = given.scope.join(symbols[symbols > 0], [ROW])
        size = symbols.size() - 1
        trie = Trie.of({code.encode().decode("latin-1"): at for at, code in enumerate(self._codes)})
        chosen = of_length(trie.walk(symbols), symbols.filled(size))[:1]
        examples = ", ".join(self._codes[:3])
        return chosen.checked((chosen >= 0) | (size == 0), f"tgt_lang must be a code such as {examples}")

    def first_tokens(self) -> tuple[Array, Array] | None:
        """Return the decoder's start token and the token forced after it, which may be MISSING.

        Return None if they do not depend on the graph's `tgt_lang` input.
        """
        if self._chosen is None or any(self._tags):
            return None
        options, tokenizer = self._options, self._tokenizer
        start, forced = options.decoder_start_token_id or 0, options.forced_bos_token_id
        codes = (*self._codes, options.tgt_lang)
        pairs = [tokenizer.languages.target_start(code, start, forced) for code in codes]
        chosen = self._chosen
        if tokenizer.languages.lacks_target(tokenizer.apply_target_language(options)):
            chosen = chosen.checked(chosen >= 0, "tgt_lang is needed, since none was given at export")
        seconds = [MISSING if forced is None else forced for _, forced in pairs]
        return look_up([start for start, _ in pairs], chosen), look_up(seconds, chosen)

    def tag(self, symbols: Array, is_blank: Array) -> Array:
        """Put the target language's tag, such as `>>fra<<`, before each text that does not start with one."""
        if not any(self._tags):
            return symbols
        tokenizer, tags = self._tokenizer, self._tags
        is_indent = leading(symbols, is_in(symbols, PYTHON_WHITESPACE))
        bare = symbols[~is_indent]
        firsts = is_row_start(bare).nonzero() + 1
        own = Trie.of({tag: at for at, tag in enumerate(tags)}).longest(bare).values[firsts]
        if tags[0][:2] in _TAG_FORMS:  # for SMaLL-100, anything but its codes is text
            is_unknown = _is_like_a_tag(bare, tags)[firsts] & (own < 0)
            problem = "a text starts with a language tag that the model does not have"
            own = own.checked(~is_unknown.any(), problem)

        default = tokenizer.languages.tagged("", self._options.tgt_lang).strip()
        fallback = tags.index(default) if default else MISSING
        wanted = own.filled(MISSING if self._options.tgt_lang is None else fallback)
        if self._chosen is not None:
            wanted = where(self._chosen >= 0, self._chosen, wanted)
        disagrees = (own >= 0) & (wanted >= 0) & (own != wanted)
        own = own.checked(~disagrees.any(), "a text starts with the tag of another language than tgt_lang")
        added = where(own >= 0, MISSING, where(wanted >= 0, wanted, fallback))
        if self._chosen is not None and tokenizer.languages.lacks_target(self._options):
            problem = f"tgt_lang is needed, or a tag such as {tags[0]} at the start of each text"
            added = added.checked(~((own < 0) & (added < 0) & ~is_blank).any(), problem)

        symbols = symbols[~(is_indent & (own >= 0)[row_numbers(symbols)])]
        chosen = where(is_row_start(symbols), added[row_numbers(symbols).after()], MISSING)
        everywhere = symbols == symbols
        return rewrite(symbols, [list(map(ord, f"{tag} ")) for tag in tags], chosen, everywhere)


def _is_like_a_tag(symbols: Array, tags: Sequence[str]) -> Array:
    opening = tags[0][:2]
    first, rest, closing = _TAG_FORMS[opening]
    code_ends = (~is_in(symbols, rest)).next_true().after().after()
    opens = is_segment_start(symbols) & starts_with(symbols, opening) & is_in(symbols, first).after().after()
    return opens & starts_with(symbols, closing)[code_ends]

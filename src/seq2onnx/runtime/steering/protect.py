"""Hides protected spans from the model behind stand-ins that it can spell and tends to copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import regex

from seq2onnx.documents.placeholders import ATTACHES, ICU_CHOICE, ORDERED, TAG, find_spans, unused_stem
from seq2onnx.errors import OptionMessage
from seq2onnx.runtime.notices import Notice

_ONLY_TAGS = regex.compile(rf"(?:(?:{TAG})\s*+)++")
# What `format` handles better, if it is among the spans.
_ADVICE = {
    regex.compile(
        ICU_CHOICE
    ): "`protect` does not translate the cases of an ICU plural or select. Set `format` to icu.",
    regex.compile(
        r"</[A-Za-z][\w:.-]*+>"
    ): "`protect` keeps paired tags, but often not around the same words. Set `format` to html or xml.",
}


class Span(NamedTuple):
    """A part of the input that must come out unchanged."""

    text: str
    is_ordered: bool
    # The letter or digit that touched it on each side, if any. A space parts that from the stand-in.
    left: str
    right: str


class Masked:
    """An input with its spans replaced. The model reads `text`, and `restore` puts the spans in its output.

    No stand-in resembles anything in the input, or in `reserved`, which is other text that the output holds.
    """

    def __init__(self, original: str, patterns: Sequence[bool | str], reserved: str = "") -> None:
        places = find_spans(original, patterns)
        start, stop = 0, len(original)
        # Tags around the whole text say nothing to the model.
        if places and not original[: places[0][0]].strip() and _ONLY_TAGS.fullmatch(original, *places[0]):
            start = stop - len(original[places.pop(0)[1] :].lstrip())
        if places and not original[places[-1][1] :].strip() and _ONLY_TAGS.fullmatch(original, *places[-1]):
            stop = max(start, len(original[: places.pop()[0]].rstrip()))
        self.opening, self._closing = original[:start], original[stop:]

        # All are as long, so that none begins another.
        stem, width = unused_stem(f"{original}\n{reserved}"), len(str(len(places)))
        self._stand_in = regex.compile(rf"( ?)({stem}[0-9]{{{width}}})")
        self.spans: dict[str, Span] = {}
        parts, unprotected = [], []
        for number, (begin, end) in enumerate(places, 1):
            text, name = original[begin:end], f"{stem}{number:0{width}}"
            left = _if_in_a_word(original[max(start, begin - 1) : begin])
            right = _if_in_a_word(original[end : end + 1])
            self.spans[name] = Span(text, bool(ORDERED.search(text)), left, right)
            parts += [original[start:begin], left and " ", name, right and " "]
            unprotected.append(original[start:begin])
            start = end
        self.text = "".join([*parts, original[start:stop]])
        has_words = any(map(str.isalpha, "".join([*unprotected, original[start:stop]])))
        # With no word left, a model could only make something up.
        self.is_all_protected = self.text != original and not has_words

    def notices(self) -> list[Notice]:
        """List the warnings about spans that call for `format`."""
        spans = "\n".join(span.text for span in self.spans.values())
        return [Notice(OptionMessage(advice)) for pattern, advice in _ADVICE.items() if pattern.search(spans)]

    def stand_ins(self, sentence: str) -> list[str]:
        """List the stand-ins in a part of `text`, in order."""
        return [name for _, name in self._stand_in.findall(sentence) if name in self.spans]

    def without_stand_ins(self, sentence: str) -> str:
        """Return a part of `text` with a mark that is no word in place of each stand-in."""
        return str(self._stand_in.sub(" \ufffc", sentence))

    def word_restorer(self) -> Callable[[str], str]:
        """Make a function that does to the words of one text, in turn, what `restore` does to the whole."""
        unplaced = {name: span.text.strip() for name, span in self.spans.items()}
        return partial(
            self._stand_in.sub,
            lambda found: unplaced.pop(found[2], "" if found[2] in self.spans else found[2]),
        )

    def restore(self, output: str) -> str:
        """Put each span in place of its stand-in. A stand-in that the model wrote again is dropped."""
        first, *pieces = self._stand_in.split(output)
        parts, placed = [first], set()
        for space, name, following in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
            if name not in self.spans:  # the model's own words
                parts += [space, name]
            elif name not in placed:
                placed.add(name)
                span = self.spans[name]
                parts += ["" if _touches(span.left, parts[-1][-1:]) else space, span.text]
                if following[:1] == " " and _touches(span.right, following[1:2]):
                    following = following[1:]
            parts.append(following)
        return "".join([self.opening, *parts, self._closing])


def _if_in_a_word(character: str) -> str:
    return character if character.isalnum() or ATTACHES.match(character) else ""


def _touches(in_source: str, in_output: str) -> bool:
    """Tell whether a protected span should join the next or previous output character without a space.

    It does if it had no space in the source, unless that was in a script without spaces, such as Chinese, and
    the output's script has them.
    """
    return bool(in_source) and (not ATTACHES.match(in_source) or bool(ATTACHES.match(in_output)))

"""Splits a text into sentences, and puts their translations back into its paragraphs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import regex
import sentencex

# The segmenter is quadratic on text without spaces, so it never sees more characters than this at once.
_WINDOW = 2048
_MARGIN = 256  # context that a boundary needs after it, to tell an abbreviation from an end
# Models drop sentences from a piece of more characters than this, so it is cut at doubtful boundaries too.
_LONG_PIECE = 400
_SHORT_QUOTATION = 80

_SPACES = regex.compile(r"\s+")
_LINE_END = regex.compile(r"\r\n|[\n\r\f\v\x85\u2028\u2029]")
_WRAPPERS = r"""\p{Ps}\p{Pe}\p{Pi}\p{Pf}"'`*_~<>"""
# The segmenter never splits between quotation marks or brackets, so it is shown spaces in their place.
_HIDDEN = regex.compile(rf"(?<!\w)[{_WRAPPERS}]|[{_WRAPPERS}](?!\w)|[\p{{Ps}}\p{{Pe}}]")
_FULL_STOP = r"\p{Sentence_Terminal}\u17d4\u17d5\u0f0d"
# What follows a full stop and still belongs to its sentence. French puts a space before its closing mark.
_CLOSING = regex.compile(rf"[{_FULL_STOP}{_WRAPPERS}]*+(?:[ \xa0\u202f]»(?!\w))?")
_CLOSING_UNSPACED = regex.compile(rf"[{_FULL_STOP}\p{{Pe}}\p{{Pf}}*]*+")
_ENDS_UNSPACED = regex.compile(rf"(?r)(?![.!?])[{_FULL_STOP}][{_WRAPPERS}]*\Z")
_ENDS_WIDE = regex.compile(rf"(?r)[。！？．\p{{Han}}\p{{Hiragana}}\p{{Katakana}}][{_WRAPPERS}]*\Z")
_GOES_ON = regex.compile(r"\s*+[\p{Ll},;、，と]")
_QUOTATION = regex.compile(
    rf"""(?<!\w)(?:["“„«][^"“”„«»]{{1,{_SHORT_QUOTATION}}}+["“”»]|\([^()]{{1,{_SHORT_QUOTATION}}}+\))
    (?=[ ]?[\p{{Ll}},;.])""",
    regex.VERBOSE,
)
# Ends that the segmenter misses. The space of Thai also stands around names and before conjunctions, which
# are told apart by their length and their spelling.
_OTHER_ENDS = regex.compile(
    r"""(?<!\u17d4ល) [。！？\u17d4\u17d5\u0f0d] (?!ល\u17d4)
    | (?<=\w\w) (?: \? | [.!?] (?=["”’]) ) (?= ["”’]{0,2} [ ]["“]? \p{Lu} )
    | (?<=\p{Thai}{10}) (?<![ๆฯ]) (?=[ ]++ (?!และ|หรือ|ซึ่ง|เพื่อ|โดย|ว่า|ๆ) \p{Thai}{10})""",
    regex.VERBOSE,
)
# The segmenter takes English words such as "me" and "no" for abbreviations, and misses the title "Ms.".
_ENGLISH_END = regex.compile(
    r"""(?<=[ ][a-z]{2,5}) (?<![ ](?:vs|cf|viz|incl|esp|feat|ft|eg|ie|al|mr|mrs|ms|dr|st|prof))
    \. (?=[ ]["“]?[A-Z])""",
    regex.VERBOSE,
)
_TITLE = regex.compile(r"\bM[sx]\.")
_DOUBTFUL_END = regex.compile(
    rf"(?<=\w\w\w)[{_FULL_STOP}…]++[{_WRAPPERS}]*+(?=\s|\p{{Lu}}\p{{Ll}})|(?<=[\p{{Thai}}\p{{Lao}}])(?= )"
)
# NLLB and Marian use three-letter codes, and the segmenter finds its rules under two-letter ones.
_SHORT_CODES = dict(
    pair.split(":")
    for line in (
        "amh:am ara:ar arb:ar ben:bn bul:bg cat:ca ces:cs cmn:zh dan:da deu:de ell:el eng:en fas:fa fin:fi",
        "fra:fr guj:gu hin:hi hye:hy ita:it jpn:ja kan:kn kaz:kk mal:ml mar:mr mya:my nld:nl pan:pa pes:fa",
        "pol:pl por:pt rus:ru slk:sk spa:es tam:ta tel:te ukr:uk urd:ur zho:zh",
    )
    for pair in line.split()
)


@dataclass(frozen=True)
class Document:
    """A text as its sentences and the whitespace around them."""

    sentences: list[str]
    gaps: list[str]  # before each sentence, and after the last

    def join(self, outputs: Sequence[str]) -> str:
        """Return the text with each sentence replaced by its output."""
        parts = [self.gaps[0]]
        for index, output in enumerate(outputs):
            parts += [output, self.gap_after(index, output)]
        return "".join(parts)

    def gap_after(self, index: int, output: str) -> str:
        """Return the whitespace to put after the output of the sentence with this index."""
        gap = self.gaps[index + 1]
        return gap if index == len(self.sentences) - 1 else _gap_after(self.sentences[index], output, gap)


def split_document(text: str, language: str | None = None) -> Document:
    """Find a text's sentences. `language` is its code in any model's spelling: "de", "de_DE", "deu_Latn"."""
    code = (language or "en").lower().replace("-", "_").partition("_")[0]
    code = _SHORT_CODES.get(code, code)
    cuts = [0]
    for start, end in _paragraphs(text):
        cuts += [start + cut for cut in _sentence_ends(text[start:end], code)]
    sentences, gaps, previous_end = [], [], 0
    for start, end in itertools.pairwise(cuts):
        if sentence := text[start:end].strip():
            first = end - len(text[start:end].lstrip())
            gaps.append(text[previous_end:first])
            sentences.append(sentence)
            previous_end = first + len(sentence)
    return Document(sentences, [*gaps, text[previous_end:]])


def _gap_after(sentence: str, output: str, gap: str) -> str:
    """Return the whitespace to put after a translated sentence.

    It is the source's, unless only one of the two scripts puts a space between sentences.
    """
    if not output or output == sentence:
        return gap
    if gap == "" and _ENDS_UNSPACED.match(sentence) and not _ENDS_WIDE.match(output):
        return " "
    if gap == " " and _ENDS_WIDE.match(output) and not _ENDS_WIDE.match(sentence):
        return ""
    return gap


def _paragraphs(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each paragraph, heading or list item in a text.

    A single line break ends one, unless a lower-case letter follows.
    """
    start = 0
    for gap in _SPACES.finditer(text):
        line_ends = len(_LINE_END.findall(gap[0]))
        goes_on = text[gap.end() : gap.end() + 1].islower()
        if line_ends > 1 or (line_ends and not goes_on):
            yield start, gap.start()
            start = gap.start()
    yield start, len(text)


def _sentence_ends(paragraph: str, language: str) -> list[int]:
    """List where a paragraph's sentences end, in order, with the end of the paragraph last."""
    # A lone surrogate is for the tokenizer to report; here it only has to keep its place.
    shown = _HIDDEN.sub(" ", paragraph).encode(errors="replace").decode()
    stops = {*_full_stops(shown, language), *(found.end() for found in _OTHER_ENDS.finditer(paragraph))}
    if language == "en":
        stops.update(found.end() for found in _ENGLISH_END.finditer(paragraph))
        stops.difference_update(found.end() for found in _TITLE.finditer(paragraph))
    # A short quotation inside a sentence stays with that sentence.
    quoted = {at for found in _QUOTATION.finditer(paragraph) for at in range(*found.span())}
    ends = [0]
    for stop in sorted(stops - quoted):
        if stop > ends[-1] and (end := _after_closing_marks(paragraph, stop)):
            ends.append(end)
    found = []
    for start, end in itertools.pairwise([*ends, len(paragraph)]):
        if end - start > _LONG_PIECE:
            found += [doubtful.end() for doubtful in _DOUBTFUL_END.finditer(paragraph, start, end)]
        found.append(end)
    return found


def _after_closing_marks(paragraph: str, stop: int) -> int | None:
    """Return where a sentence ends, after the closing quotes and brackets that follow its full stop.

    The full stop is just before `stop`. Return None if the sentence continues.
    """
    needs_no_space = bool(_ENDS_UNSPACED.match(paragraph[stop - 1]))
    end: int = (_CLOSING_UNSPACED if needs_no_space else _CLOSING).match(paragraph, stop, stop + 16).end()
    has_quote = paragraph.startswith(('"', "'"), end) and not paragraph[end + 1 : end + 2].isalnum()
    if needs_no_space and has_quote:
        end += 1
    if end > stop and _GOES_ON.match(paragraph, end):
        return None
    return end if needs_no_space or paragraph[end : end + 1].isspace() else None


def _full_stops(text: str, language: str) -> Iterator[int]:
    """Yield the position after the last visible character of each sentence that the segmenter finds."""
    start = 0
    while start < len(text):
        window, is_last = text[start : start + _WINDOW], start + _WINDOW >= len(text)
        trusted = len(window) if is_last else _WINDOW - _MARGIN
        ends = [found["end_index"] for found in sentencex.get_sentence_boundaries(language, window)]
        ends = [end for end in ends if 0 < end <= trusted]
        yield from (start + len(window[:end].rstrip()) for end in ends)
        if is_last:
            return
        start += max([*ends[-1:], _MARGIN]) if ends else trusted - _MARGIN

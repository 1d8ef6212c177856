"""Split a document into sentences, and put their translations back into its paragraphs."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

# The segmenter is quadratic on text without spaces, so it never sees more characters than this at once.
_WINDOW = 2048
_MARGIN = 256  # context that a boundary needs after it, to tell a quotation or an abbreviation from an end
_LINE_END = re.compile(r"\r\n|[\n\r\f\v\x85\u2028\u2029]")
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
    sentences: list[str]
    gaps: list[str]  # the whitespace before each sentence, and after the last

    def join(self, outputs: Sequence[str]) -> str:
        """The document with each sentence replaced by its output."""
        if len(outputs) != len(self.sentences):
            raise ValueError(f"{len(outputs)} outputs for {len(self.sentences)} sentences")
        parts = [self.gaps[0]]
        for position, output in enumerate(outputs):
            gap = self.gaps[position + 1]
            if position + 1 < len(outputs) and output != self.sentences[position] and gap in ("", " "):
                # Chinese and Japanese put no space between sentences; other languages need one.
                gap = "" if not output or unicodedata.east_asian_width(output[-1]) in ("W", "F") else " "
            parts += [output, gap]
        return "".join(parts)


def split_document(text: str, language: str | None = None) -> Document:
    """`language` is the source's code in any model's spelling: "de", "de_DE" or "deu_Latn"."""
    code = re.split("[_-]", (language or "en").lower())[0]
    code = _SHORT_CODES.get(code, code)
    cuts = [0]
    for start, end in _paragraphs(text):
        cuts += [*_sentence_ends(text, start, end, code), end]
    sentences, gaps, previous_end = [], [], 0
    for start, end in itertools.pairwise(cuts):
        if sentence := text[start:end].strip():
            first = end - len(text[start:end].lstrip())
            gaps.append(text[previous_end:first])
            sentences.append(sentence)
            previous_end = first + len(sentence)
    return Document(sentences, [*gaps, text[previous_end:]])


def _paragraphs(text: str) -> Iterator[tuple[int, int]]:
    """A line ends a paragraph, heading or list item, unless its sentence plainly goes on in the next."""
    start = 0
    for gap in re.finditer(r"\s+", text):
        line_ends = len(_LINE_END.findall(gap[0]))
        goes_on = text[gap.end() : gap.end() + 1].islower()
        if line_ends > 1 or (line_ends and not goes_on):
            yield start, gap.start()
            start = gap.start()
    yield start, len(text)


def _sentence_ends(text: str, start: int, end: int, language: str) -> Iterator[int]:
    import sentencex

    while True:
        # A lone surrogate is for the tokenizer to report; here it only has to keep its place.
        window = text[start : min(start + _WINDOW, end)].encode(errors="replace").decode()
        cuts = [start + found["end_index"] for found in sentencex.get_sentence_boundaries(language, window)]
        if start + _WINDOW >= end:
            yield from cuts
            return
        trusted = start + _WINDOW - _MARGIN
        cuts = [cut for cut in cuts if start < cut <= trusted]
        yield from cuts
        start = cuts[-1] if cuts else trusted - _MARGIN

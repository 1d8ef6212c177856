"""Translates documents without a model, through the real layout and placing."""

import re
from collections.abc import Callable

from seq2onnx.documents.layout import Layout
from seq2onnx.documents.placing import Output, place
from seq2onnx.errors import InputError


def translations_of(document, function: Callable[[str], str], shows_tags: bool = False):
    """Translate each sentence with `function`. A word is aligned with those that are spelled as it is."""
    translations = {}
    for segment in document.segments:
        layout = Layout(segment, shows_tags=shows_tags)
        outputs = {each: _aligned(each.text, function(each.text)) for each in layout.sentences.values()}
        try:
            if not segment.error:
                translations[segment] = place(layout, outputs)
        except InputError:  # too few words, so the segment stays as it is
            continue
    return translations


def translate_with(document, function: Callable[[str], str], shows_tags: bool = False):
    return document.write(translations_of(document, function, shows_tags))


def _aligned(source: str, output: str) -> Output:
    sources = list(re.finditer(r"\w+|\S", source))
    links = {}
    for word in re.finditer(r"\w+|\S", output):
        same = [each.span() for each in sources if each[0].casefold() == word[0].casefold()]
        links[word.span()] = [(*span, 1 / len(same)) for span in same]
    return Output(output, links)

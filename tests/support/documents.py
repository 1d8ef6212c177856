"""Translates documents without a model, through the real layout and placing."""

import random
import re
from collections import Counter
from collections.abc import Callable
from xml.etree import ElementTree

import html5lib
from markdown_it import MarkdownIt

from seq2onnx.documents.layout import Layout
from seq2onnx.documents.placing import Output, place
from seq2onnx.errors import InputError

SYNTAX = [
    *"<>&\"'`*_~[](){}#|!\\$-+=:\n\r\t\0\x0b\ufffe日",
    *("<b>", "</p>", "<!--", "]]>", "&amp;", "&x;", "**", "```", "[a](b)", "![a](b)", "[a]: b", "1.", "---"),
    *("\n\n", "    ", "{x}", "'{", "''", "{n, plural, other {", "X1", "X9", "<http://a.b>"),
]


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


def reversed_words(sentence: str) -> str:
    return " ".join(reversed(sentence.split())) + " zu"


def careless(seed: int) -> Callable[[str], str]:
    """Make a translator that drops, repeats and shuffles words, and writes the formats' syntax among them."""
    rng = random.Random(seed)

    def translate(sentence: str) -> str:
        words = re.findall(r"\w+|\S", sentence)
        words = [*rng.choices(words, k=len(words)), *rng.choices(SYNTAX, k=rng.randrange(8)), "Wort"]
        rng.shuffle(words)
        return "".join(word + rng.choice(["", " ", " "]) for word in words)

    return translate


def html_structure(text: str) -> Counter:
    """Count what a browser finds in a page, apart from words: each element with its ancestors, and code."""
    return _structure(html5lib.parse(text, namespaceHTMLElements=False))


def markdown_structure(text: str) -> Counter:
    rendered = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)
    return html_structure(re.sub(r"<(/?)s>", r"<\1del>", rendered))


def xml_structure(text: str) -> Counter:
    return _structure(ElementTree.fromstring(text))


def _structure(element, ancestors=()) -> Counter:
    attributes = sorted((key, "" if key in ("alt", "title") else value) for key, value in element.items())
    is_fixed = element.tag in ("code", "script", "style", "pre") or element.get("translate") == "no"
    text = "".join(element.itertext())
    own = (
        ancestors,
        element.tag,
        tuple(attributes),
        text if is_fixed or callable(element.tag) else bool(text.strip()),
    )
    found = Counter([own])
    for child in element:
        found += _structure(child, (*ancestors, element.tag))
    return found

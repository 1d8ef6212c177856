"""Random documents come back unchanged from a copier, and keep their structure under any translator."""

import random
from pathlib import Path

import pytest

from seq2onnx import documents
from seq2onnx.documents.segments import Mark
from tests.support.documents import (
    SYNTAX,
    careless,
    html_structure,
    markdown_structure,
    reversed_words,
    translate_with,
    xml_structure,
)

pytestmark = pytest.mark.filterwarnings("error::seq2onnx.Seq2OnnxWarning")
ROOT = Path(__file__).parents[2]
WORDS = [
    "the",
    "old",
    "Bridge",
    "is",
    "closed.",
    "Why?",
    "don't",
    "12",
    "日本語",
    "(so)",
    "a,",
    "%d",
    "{name}",
    "🚀",
]
TAGS = [("<b>", "</b>"), ("<i class='x'>", "</i>"), ('<span title="A hint">', "</span>")]
ATOMS = [
    "<code>a &lt; b</code>",
    '<img src="a.png" alt="A cat"/>',
    "<br/>",
    "<!-- note -->",
    "&amp;",
    "&#233;",
    "&lt;https://a.org/?b&amp;c&gt;",
]


def inline(rng, pairs, atoms, depth=0):
    parts = [rng.choice(WORDS[:4])]
    for _ in range(rng.randrange(6 - 2 * depth)):
        draw = rng.random()
        if draw < 0.3 and pairs and depth < 2:
            pair = rng.choice(pairs)
            parts.append(
                inline(rng, [each for each in pairs if each[0] != pair[0]], atoms, depth + 1).join(pair)
            )
        else:
            parts.append(rng.choice(atoms if draw < 0.5 else WORDS))
    rng.shuffle(parts)
    return "".join(rng.choice([" ", " ", " ", "\n", ""]) + part for part in parts).strip()


def html(rng):
    pairs = [*TAGS, ('<a href="?a=1&amp;b">', "</a>"), ('<u translate="no">', "</u>")]
    blocks = [
        "<p>\n  {}\n</p>",
        "<ul><li>{}</li></ul>",
        "<table><tr><td>{}</td></tr></table>",
        "<pre>{}</pre>",
    ]
    return "<div>{}</div>".format(
        "\r\n".join(rng.choice(blocks).format(inline(rng, pairs, ATOMS)) for _ in range(3))
    )


def markdown(rng):
    pairs = [
        ("*", "*"),
        ("**", "**"),
        ("_", "_"),
        ("~~", "~~"),
        ("[", '](u "A hint")'),
        ("[", "][ref]"),
        *TAGS,
    ]
    atoms = [*ATOMS, "`a*b`", "![A cat](a.png)", "<https://a.b/c>", "[ref]", "\\*", "a  \nb", "a\\\nb"]

    def block():
        text = inline(rng, pairs, atoms)
        line = " ".join(text.split())
        quoted, item = (
            margin + text.replace("\n", "\n" + rest) for margin, rest in [("> ", "> "), ("1. ", "   ")]
        )
        table = f"| {line} | b |\n|---|---|\n| `a\\|b` c | {line}"
        return rng.choice([text, quoted, item, table, f"## {line} ##", f"{line}\n===", f"```\n{text}\n```"])

    return "\n\n".join([block(), block(), "[ref]: /url\n"]).replace("\n", rng.choice(["\n", "\r\n"]))


def icu(rng, depth=0):
    parts = [inline(rng, TAGS[:1], ["{who}", "{n, number}", "''", " '{' "])]
    for _ in range(rng.randrange(3 - depth)):
        kind, key = rng.choice([("plural", "one"), ("plural", "=0"), ("select", "male")])
        count = "# " * (kind == "plural")
        parts.append(
            f"{{{kind[0]}, {kind}, {key} {{{icu(rng, depth + 1)}}} other {{{count}{icu(rng, depth + 1)}}}}}"
        )
    rng.shuffle(parts)
    return " ".join(parts)


def icu_structure(text):
    """The arguments and tags of a message. Cases may repeat them, so each counts once."""
    marks = (
        piece
        for each in documents.read(text, "icu").segments
        for piece in each.pieces
        if isinstance(piece, Mark)
    )
    return {mark.source for mark in marks if isinstance(mark.source, str) and mark.source.strip()}


FORMATS = {
    "html": (html, html_structure),
    "xml": (html, xml_structure),
    "markdown": (markdown, markdown_structure),
    "icu": (icu, icu_structure),
}


@pytest.mark.parametrize("format", FORMATS)
def test_any_translation_keeps_the_structure(format):
    make, structure = FORMATS[format]
    changed = 0
    for seed in range(150):
        text = make(random.Random(seed))
        document, expected = documents.read(text, format), structure(text)
        assert translate_with(document, str) == text
        for function in (reversed_words, careless(seed)):
            output = translate_with(document, function, shows_tags=seed % 4 == 0)
            assert structure(output) == expected, (seed, text, output)
            changed += output != text
    assert changed > 250


@pytest.mark.parametrize("format", ["html", "markdown"])
def test_soup_comes_back_as_it_was(format):
    pieces = [
        *SYNTAX,
        *WORDS,
        *ATOMS,
        *sum(TAGS, ()),
        " ",
        "<p>",
        "<li>",
        "<a title=",
        "<script>",
        "> ",
        "- ",
    ]
    for seed in range(300):
        rng = random.Random(seed)
        text = "".join(rng.choices(pieces, k=rng.randrange(30)))
        assert translate_with(documents.read(text, format), str) == text, seed


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_the_manual_keeps_its_code_links_and_tables(page):
    text = page.read_text()
    document = documents.read(text, "markdown")
    assert translate_with(document, str) == text
    output = translate_with(document, careless(0))
    assert output.count("Wort") > text.count("\n\n") // 2
    assert markdown_structure(output) == markdown_structure(text)

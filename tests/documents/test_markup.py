"""What the model reads of HTML, Markdown, XML and ICU messages, and what is written back."""

import pytest

from seq2onnx import documents
from seq2onnx.documents.layout import Layout
from seq2onnx.documents.segments import MAX_CHARACTERS, MAX_DEPTH
from seq2onnx.errors import InputError, OptionError
from tests.support.documents import translate_with

pytestmark = pytest.mark.filterwarnings("error::seq2onnx.Seq2OnnxWarning")


def sentences(text, format, language=None):
    layouts = map(Layout, documents.read(text, format, language).segments)
    return [sentence.text for layout in layouts for sentence in layout.sentences.values()]


def translated(text, format, output, language=None):
    """Translate with a function, or give one text as the translation of every sentence."""
    function = output if callable(output) else lambda _: output
    return translate_with(documents.read(text, format, language), function)


@pytest.mark.parametrize(
    ("format", "text", "expected"),
    [
        ("html", "<p>One <b>wrapped\n  sentence</b>. Caf&eacute;</p>", ["One wrapped sentence.", "Café"]),
        ("html", "Run <code>a <b>b</b></code> at www.a.org/b, {user}.", ["Run X1 at X2, X3."]),
        ("html", "<title>A <b> tag</title><style>p {}</style><script>'</p>a'</script>", ["A <b> tag"]),
        ("html", "<P TRANSLATE=no>Kept<p>One<ul><li class='a notranslate'>Kept<li>Two", ["One", "Two"]),
        ("html", "<div translate=no>Kept <i title=Kept translate=no>a</i><p translate=yes>One", ["One"]),
        (
            "html",
            "Press <img alt='A key' src=a>, or <!-- no -->wait<br>Go",
            ["Press X1, or wait", "Go", "A key"],
        ),
        ("html", "<a href=a>Home</a> | <a href=b>About us</a>", ["Home", "| About us"]),
        ("html", "<svg><title>Icon</title> <path/></svg> Save a<wbr>ll", ["X1 Save all"]),
        ("html", "A study<sup>[1]</sup> of 1 < 2 🚀", ["A study of 1 < 2"]),
        ("html", "<font>One<p>" * 300, ["One"] * 300),
        ("markdown", "---\ntitle: Kept\n---\n# One {#id}\n\n    kept\n```\nkept\n```", ["One"]),
        ("markdown", "---\n\nOne\n\n---\n", ["One"]),
        ("markdown", "> 1. One *wrapped\n>    line*[^1], `a` and $x_1$.", ["One wrapped line, X1 and X2."]),
        ("markdown", "- [x] One\n\n> [!NOTE]\n> Two\n\n[^1]: Note three", ["One", "Two", "Note three"]),
        ("markdown", "| One | `a` |\n|-|-|\n| Two \\| 2 | |", ["One", "Two | 2"]),
        ("markdown", '![A cat](a.png "One") <a@b.org>\n\n[ref]: kept "Kept"', ["A cat", "One"]),
        ("markdown", '<div translate="no">\n\nKept\n\n</div>\n\nPress <kbd>Esc</kbd>', ["Press X1"]),
        ("xml", "<a><b>One</b> <b>Two <c>and</c> three</b></a>", ["One", "Two and three"]),
        ("xml", '1.<x id="1"/>Dear <x id="2"/>, see &name;', ["1.Dear X1, see X2"]),
        ("xml", '<r><s translatable="false">Kept</s><s><![CDATA[<p>One</p>]]></s></r>', ["One"]),
        ("icu", "I have {n, plural, one {# cat} other {# cats}}.", ["I have 1 cat.", "I have 2 cats."]),
        ("icu", "It''s <b>{t, time, short}</b> '{'now", ["It's X1 {now"]),
    ],
)
def test_what_the_model_reads(format, text, expected):
    assert sentences(text, format) == expected


@pytest.mark.parametrize(
    ("text", "output", "expected"),
    [
        ("a <b>b <i>c</i></b> d", "d c b a", "d <b><i>c</i> b</b> a"),
        ("<p>\n <b> a b </b>\n</p>", "b a", "<p>\n <b> b a </b>\n</p>"),
        ("<a>a</a>, <u>b</u> c", "c b, a", "c <u>b</u>, <a>a</a>"),
        ("<b>Sign</b> <i>in</i>", "Anmelden", "<b>Anme</b><i>lden</i>"),
        ("a H<sub>2</sub>O", "H2O a", "H<sub>2</sub>O a"),
        ("cats<sup>1</sup> and dogs", "dogs and cats too", "dogs and cats<sup>1</sup> too"),
        ("a <code>x</code> b", "a b", "a <code>x</code> b"),
        ("a <code>x</code> b", "b X1 X1 X7 a", "b <code>x</code> a"),
        ("a <a>b <code>x</code></a> c", "X1 c a c a c a c b", "c a c a c a c <a><code>x</code> b</a>"),
        ("a %s b %d", "X2 b X1 a", "%s b %d a"),
        ("a %dpx", "X1 px a", "%dpx a"),
        ("the www.a.org site", "die X1-Seite", "die www.a.org -Seite"),
        ("one two<br>\nthree", "one, two three!", "one, two<br>\nthree!"),
        ("<img alt=a>", "\"b\" <c> 'd'", '<img alt="&quot;b&quot; &lt;c&gt; &#39;d&#39;">'),
        ("a &lt;www.a.org?b&amp;c&gt;", "(X1) a", "(www.a.org?b&amp;c) a"),
        ("a", "<b>&amp;\0", "&lt;b&gt;&amp;amp;"),
    ],
)
def test_where_marks_go(text, output, expected):
    assert translated(text, "html", output) == expected


def test_a_pair_may_span_sentences():
    assert translated("One <b>two. Three</b> four.", "html", str.upper) == "ONE <b>TWO. THREE</b> FOUR."


def test_without_alignments_tags_follow_their_stand_ins():
    document = documents.read("a <b>b</b> c", "html")
    assert translate_with(document, lambda _: "X1 uno dos X2 tres", shows_tags=True) == "<b>uno dos</b> tres"


@pytest.mark.parametrize(
    ("text", "output", "expected"),
    [
        ("a", "1. [b](c) *d* e_f www.g.org", "1\\. \\[b\\](c) \\*d\\* e_f www\\.g.org"),
        ("a [b]\n\n[b]: c", "a! b", "a! [b][b]\n\n[b]: c"),
        ("**a:** b", "a:b", "<strong>a:</strong>b"),
        ("> a  \r\n> b\r\n", "a - b", "> a  \r\n> \\- b\r\n"),
        ("|a|\n|-|", "b|c", "|b\\|c|\n|-|"),
        ("a \\{b\\}", "X1 a", "{b} a"),
        ("# a #", "b #", "# b \\# #"),
    ],
)
def test_markdown_is_escaped_where_it_must_be(text, output, expected):
    assert translated(text, "markdown", output) == expected


def test_a_plural_gains_the_categories_of_the_language():
    text = "I have {n, plural, =0 {none} one {# cat} other {# cats}}."
    assert sentences(text, "icu", "rus_Cyrl")[2:] == ["I have 2 cats.", "I have 5 cats.", "I have 2 cats."]
    assert translated(text, "icu", str.upper, "ru") == (
        "I HAVE {n, plural, =0 {NONE} one {# CAT} few {# CATS} many {# CATS} other {# CATS}}."
    )
    with pytest.raises(OptionError, match="No plural rules are known for 'qq'"):
        documents.read(text, "icu", "qq")


def test_icu_syntax_is_quoted_and_other_apostrophes_are_not():
    assert translated("a {b}", "icu", "l'eau {c} d'X1") == "l'eau '{'c'}' d''{b}"
    assert translated("{n, plural, other {a}}", "icu", "b #1") == "{n, plural, other {b '#'1}}"


def test_entities_are_never_expanded_or_fetched(tmp_path):
    (secret := tmp_path / "secret").write_text("Hidden")
    growing = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
    prolog = f'<!DOCTYPE a [<!ENTITY e0 "ha">{growing}<!ENTITY f SYSTEM "{secret.as_uri()}">]>\n'
    output = translated(f'{prolog}<a title="one &e12;">two &e12; &f;</a>', "xml", str.upper)
    assert output == f'{prolog}<a title="ONE &e12;">TWO &e12; &f;</a>'


@pytest.mark.parametrize(
    ("format", "text", "message"),
    [
        ("xml", "<a>\n<b>\n</a>", "Line 3: the XML is not well formed: mismatched tag"),
        ("xml", "a\nb & c", "Line 2: the XML is not well formed"),
        ("icu", "a\n{n, plural, one {b}}", "Line 2: .* has no case"),
        ("icu", "a {b", "Line 1: .* no argument"),
        ("icu", "a } b", "closes nothing"),
        ("icu", "{a, select, other {" * (MAX_DEPTH + 1), "nested over"),
        ("xml", "<a>" * (MAX_DEPTH + 1) + "</a>" * (MAX_DEPTH + 1), "nested over"),
        ("html", "\n" + "<div>" * (MAX_DEPTH + 1), "Line 2: .* nested over"),
        ("markdown", ">" * 10_000 + " a", "nested over"),
        ("markdown", "*a " * 500 + "b" + " a*" * 500, "nested over"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_input(format, text, message):
    with pytest.raises(InputError, match=message):
        documents.read(text, format)


def test_a_document_past_the_size_limit_is_refused():
    with pytest.raises(InputError, match="limit is 20,000,000"):
        documents.read("a" * (MAX_CHARACTERS + 1), "html")


@pytest.mark.parametrize("format", ["html", "markdown", "xml"])
def test_a_byte_order_mark_and_crlf_change_no_sentence(format):
    text = "<p>One wrapped\nsentence.</p>\n\n<p>Two</p>\n"
    saved = "\ufeff" + text.replace("\n", "\r\n")
    assert sentences(saved, format) == sentences(text, format) == ["One wrapped sentence.", "Two"]
    assert translated(saved, format, str.upper) == "\ufeff<p>ONE WRAPPED SENTENCE.</p>\r\n\r\n<p>TWO</p>\r\n"


@pytest.mark.parametrize(
    "template",
    [
        "::: tip\n{}\n:::\n",
        ":::note My title\n{0}\n:::\n:::tip\n{0}\n:::\n",
        "> ::: tip\n> {}\n> :::\n",
        '!!! note "My title"\n    {}\n',
        "{0} ./build.sh {0} ../a/b.txt {0} ~/.cache/x.",
        "{0} $t(shop.title) {0} @:shop.name.",
    ],
)
def test_fences_paths_and_references_to_messages_are_kept(template):
    document = documents.read(template.format("the words"), "markdown")
    assert translate_with(document, str.upper) == template.format("THE WORDS")

"""The option `format`, through `Model` and the command."""

import asyncio

import pytest
from typer.testing import CliRunner

import seq2onnx
from seq2onnx import Seq2OnnxWarning, documents
from seq2onnx.cli.app import app
from seq2onnx.documents.segments import failed
from seq2onnx.errors import InputError, OptionError
from seq2onnx.runtime.notices import Notices
from tests.support import tiny
from tests.support.documents import html_structure

GERMAN = {"prefix": "translate English to German: "}
PAGE = "<p>The <b>old</b> bridge at <code>a &lt; b</code> is <a href='x'>closed</a>.<br>It is raining.</p>"
SHORT = {"min_new_tokens": 16, "max_new_tokens": 16}
ignoring_warnings = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")


@pytest.fixture(scope="module")
def t5(exported, external):
    return seq2onnx.load(exported("google-t5/t5-small", "int8"))


@pytest.fixture(scope="module")
def random_model():
    return seq2onnx.load(tiny.export("t5"))


@pytest.mark.filterwarnings("error::seq2onnx.Seq2OnnxWarning")
@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize(
    ("format", "text", "expected"),
    [
        ("html", "The <b>user</b> name was not found.", "Der <b>Benutzername</b> wurde nicht gefunden."),
        (
            "html",
            "<a href='a'>Cats</a> and <i title='The house'>dogs</i>",
            "<a href='a'>Katzen</a> und <i title='Das Haus'>Hunde</i>",
        ),
        ("markdown", "- I have read **the book** `a_b`.\n", "- Ich habe **das Buch** `a_b` gelesen.\n"),
        ("xml", "<a>I have <g>read</g> the book.</a>", "<a>Ich habe das Buch <g>gelesen</g>.</a>"),
        (
            "icu",
            "You have {n, plural, one {# file} other {# files}}.",
            "Sie haben {n, plural, one {# Datei} other {# Dateien}}.",
        ),
    ],
)
def test_tags_follow_their_words(t5, format, text, expected, beams):
    assert t5.generate(text, format=format, num_beams=beams, **GERMAN).text == expected


@ignoring_warnings
def test_a_model_without_language_codes_takes_tgt_lang_for_plurals(random_model):
    text = "{n, plural, one {a file} other {# files}}"
    assert "} few {" in random_model.generate(text, format="icu", tgt_lang="ro", **SHORT).text
    with pytest.raises(OptionError, match="no target language codes"):
        random_model.generate(text, format="html", tgt_lang="ro")


def test_a_parsed_documents_failures_are_among_its_notices(random_model):
    runner = random_model.runner
    group = runner.document_group(failed("{", InputError("Line 3: broken")), runner.settings({}))
    [message] = Notices([runner.output_notices(group)]).messages()
    assert "Line 3: broken" in message


def test_the_words_are_those_of_the_plain_text(t5):
    prefix, text = "translate English to French: ", "The <b>red</b> house is small. It is raining."
    plain = t5.generate(prefix + text.replace("<b>", "").replace("</b>", ""), split_sentences=True)
    tagged = t5.generate(prefix + text, format="html")
    assert tagged.text == plain.text.replace("rouge", "<b>rouge</b>")
    assert tagged.token_ids == plain.token_ids


def test_a_tag_on_one_word_leaves_out_the_article_that_french_adds(t5):
    output = t5.generate("translate English to French: I like <b>books</b> and <i>money</i>.", format="html")
    assert "les <b>livres</b> et l'<i>argent</i>" in output.text.replace("’", "'")


def test_a_glossary_and_patterns_apply(t5):
    options = {"glossary": {"ferry": "Fährschiff"}, "protect": [r"#\w+"], "format": "html"}
    output = t5.generate("The <b>ferry</b> leaves at noon #today → soon.", **options, **GERMAN).text
    assert all(part in output for part in ("<b>Fährschiff</b>", "#today", "→")), output


def test_protect_keeps_a_plural_and_the_commas_between_spans(t5):
    plural = "{n, plural, one {# file} other {# files}}"
    with pytest.warns(Seq2OnnxWarning, match="Set format to icu"):
        assert t5.generate(f"You have {plural}.", protect=True, **GERMAN).text == f"Sie haben {plural}."
    with pytest.warns(Seq2OnnxWarning, match="Set format to html or xml"):
        t5.generate("The <b>user</b> name.", protect=True, **GERMAN)
    output = t5.generate("Colours such as {a}, {b}, {c} and {d}.", protect=True, num_beams=1, **GERMAN).text
    assert output == "Farben wie {a}, {b}, {c} und {d}."


@ignoring_warnings
@pytest.mark.parametrize("search", [{}, {"num_beams": 3}, {"do_sample": True, "seed": 0}], ids=str)
def test_a_random_model_gives_well_formed_markup(random_model, search):
    with pytest.warns(Seq2OnnxWarning, match="places of tags are unreliable"):
        output = random_model.generate(PAGE, format="html", **SHORT, **search).text
    assert output != PAGE and html_structure(output) == html_structure(PAGE)


@ignoring_warnings
def test_an_engine_without_attention_falls_back_to_stand_ins():
    model = seq2onnx.load(tiny.export("t5"), engine="onnxruntime")
    with pytest.warns(Seq2OnnxWarning, match="placed as protect places them"):
        output = model.generate(PAGE, format="html", max_new_tokens=48).text
    assert output != PAGE and html_structure(output) == html_structure(PAGE)


@ignoring_warnings
@pytest.mark.parametrize("text", [PAGE, "<p>12</p>", ""])
def test_every_call_gives_the_same_text(random_model, text):
    options = {"format": "html", **SHORT}

    async def streamed():
        return "".join([piece async for piece in random_model.astream(text, **options)])

    expected = random_model.generate(text, **options).text
    assert expected == text or text == PAGE
    assert "".join(random_model.stream(text, **options)) == asyncio.run(streamed()) == expected
    assert [result.text for result in random_model.generate_iter([text], **options)] == [expected]


@ignoring_warnings
def test_the_command(random_model):
    flags = ["--format", "html", "--min-new-tokens", "16", "--max-new-tokens", "16"]
    result = CliRunner().invoke(app, ["generate", str(tiny.export("t5")), PAGE, *flags])
    assert result.stdout == random_model.generate(PAGE, format="html", **SHORT).text + "\n"


@ignoring_warnings
def test_equal_sentences_are_decoded_once_and_a_failed_segment_stays(random_model):
    runner, long, totals = random_model.runner, "word " * 100, set()
    document = documents.read(f"<p>The bridge</p>\n<p>{long}</p><p><b>The</b> bridge</p>", "html")
    settings = runner.settings({"max_input_tokens": 64, **SHORT})
    translations, failures = runner.translate(document, settings, lambda done, total: totals.add(total))
    output = document.write(translations)
    assert totals == {1} and long in output and "<p>The bridge</p>" not in output
    assert [str(failure)[:21] for failure in failures] == ["Line 2: The input has"]
    with pytest.raises(InputError, match="Line 1: The input has"):
        random_model.generate(long, format="html", max_input_tokens=64)


@ignoring_warnings
def test_a_segment_that_gets_no_words_stays_with_a_warning(random_model):
    ends = {"forced_bos_token_id": random_model.defaults.eos_token_id[0]}
    with pytest.warns(
        Seq2OnnxWarning, match="stay in the source language: 'Line 1: The model wrote no words"
    ):
        assert random_model.generate("<p>A bridge</p>", format="html", **ends).text == "<p>A bridge</p>"


@pytest.mark.parametrize(
    "options",
    [
        {"choices": ["a"]},
        {"alignments": True},
        {"target_prefix": "a"},
        {"num_beams": 2, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_options_that_no_document_can_have(random_model, options):
    with pytest.raises(OptionError, match="format"):
        random_model.generate("a", format="html", **options)


def test_an_unknown_format_and_token_ids_are_refused(random_model):
    with pytest.raises(OptionError, match="text, html, markdown, xml or icu, not 'rtf'"):
        random_model.generate("a", format="rtf")
    with pytest.raises(InputError, match="format needs text"):
        random_model.generate([5, 1], format="html")

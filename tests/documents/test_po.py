import random
import re

import pytest

from seq2onnx.errors import InputError, Seq2OnnxWarning
from tests.support.document_files import backwards, hostile, run_program, sentences_of, translated, words

POLISH = "nplurals=3; plural=(n==1 ? 0 : n%10>=2 && n%10<=4 && (n%100<10 || n%100>=20) ? 1 : 2);"
HEADER = f"""# A catalog.
msgid ""
msgstr ""
"Language: pl\\n"
"Content-Type: text/plain; charset=UTF-8\\n"
"Plural-Forms: {POLISH}\\n"

"""
TEMPLATE = """#, fuzzy
msgid ""
msgstr ""
"Project-Id-Version: PACKAGE VERSION\\n"
"Language: \\n"
"Content-Type: text/plain; charset=CHARSET\\n"
"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\\n"

"""
FILES = '#, c-format\nmsgid "One file"\nmsgid_plural "%d files"\nmsgstr[0] ""\nmsgstr[1] ""\n'
KEPT = """msgid "Open"
msgstr "Otwórz"

#, fuzzy
msgid "Close"
msgstr ""
"Zam" "knij"

#, fuzzy
#~ msgid "Old"
#~ msgstr ""

"""


def test_only_empty_translations_are_filled_and_they_are_marked():
    entry = (
        '#: a.c:1\n{}#| msgid "Sav"\nmsgctxt "menu"\nmsgid ""\n"Save "\n"\\"it\\"\\n"\nmsgstr "{}"\n# End.\n'
    )
    output = translated("a.po", HEADER + KEPT + entry.format("", ""))
    assert output == HEADER + KEPT + entry.format("#, fuzzy\n", 'SAVE \\"IT\\"\\n')
    assert translated("a.po", output, str.lower) == output


def test_plural_forms_follow_the_header_and_the_model_sees_a_number_of_each():
    assert sentences_of("a.po", HEADER + FILES, "ja") == ["One file", "2 files", "5 files"]
    assert translated("a.po", HEADER + FILES, language="ja").endswith(
        '#, fuzzy, c-format\nmsgid "One file"\nmsgid_plural "%d files"\n'
        'msgstr[0] "ONE FILE"\nmsgstr[1] "%d FILES"\nmsgstr[2] "%d FILES"\n'
    )


@pytest.mark.parametrize(
    ("language", "code", "forms"),
    [
        ("deu_Latn", "de", ["ONE FILE", "%d FILES"]),
        ("ja_XX", "ja", ["%d FILES"]),
        ("ru", "ru", ["%d FILES"] * 3),  # the first is for 21 too
    ],
)
def test_a_template_gets_the_forms_of_the_target_language(language, code, forms):
    output = translated("a.pot", TEMPLATE + FILES, language=language)
    assert re.findall(r'msgstr\[\d\] "(.*)"', output) == forms
    assert f'"Language: {code}\\n"' in output and f"nplurals={len(forms)};" in output
    assert "charset=UTF-8" in output and "PACKAGE VERSION" in output


def test_a_template_with_no_language_gets_a_warning():
    with pytest.warns(Seq2OnnxWarning, match="English's plural rule"):
        assert "nplurals=2;" in translated("a.pot", TEMPLATE + FILES)


def test_an_icu_plural_keeps_its_syntax():
    output = translated("a.po", HEADER + 'msgid "{n, plural, one {# cat} other {# cats}}"\nmsgstr ""')
    assert output.endswith('msgstr "{n, plural, one {# CAT} other {# CATS}}"')


def test_a_form_that_has_a_translation_keeps_it():
    output = translated("a.po", HEADER + FILES.replace('[1] ""', '[1] "%d pliki"'))
    assert re.findall(r'msgstr\[\d\] "(.*)"', output) == ["ONE FILE", "%d pliki", "%d FILES"]


@pytest.mark.parametrize(
    ("flag", "message", "expected"),
    [
        ("c-format", "copy %s over %zu now", "NOW %s OVER %zu COPY"),
        ("c-format", "copy %1$s over %2$d", "%2$d OVER %1$s COPY"),
        ("python-format", "only 5%% of %(name)s", "%(name)s OF 5%% ONLY"),
        ("python-brace-format", "see {a.b} or {c:{d}}", "{c:{d}} OR {a.b} SEE"),
        ("no-wrap", "a b\\n  c d\\n", "D\\n  C B A\\n"),
        ("no-wrap", "Save &as", "&AS SAVE"),
        ("no-wrap", "_Open it", "_IT OPEN"),
        ("no-wrap", "see http://a.org/?b=1&c now", "NOW http://a.org/?b=1&c SEE"),
        ("no-wrap", "our R&D a_b", "A_B R&D OUR"),
        ("no-c-format", "just 5% <b>more</b>", "<b>MORE</b> 5% JUST"),
    ],
)
def test_directives_and_tags_survive(flag, message, expected):
    output = translated("a.po", f'{HEADER}#, {flag}\nmsgid "{message}"\nmsgstr ""\n', backwards)
    assert output.replace('"\n"', "").endswith(f'msgstr "{expected}"\n')


@pytest.mark.parametrize(
    ("source", "line"),
    [
        (HEADER + 'msgid "a\nmsgstr ""\n', 8),
        (HEADER + 'msgid "a"\n\nmsgid "b"\nmsgstr ""\n', 10),
        (HEADER + 'msgid "a"\nmsgstr ""\nb\n', 10),
        (HEADER.replace("n==1", "n/0") + FILES, 2),
        (HEADER.replace("nplurals=3", "nplurals=2") + FILES, 2),
    ],
)
def test_a_fault_is_reported_with_its_line(source, line):
    with pytest.raises(InputError, match=f"a.po: Line {line}: "):
        translated("a.po", source)


def random_entries(rng):
    shapes = [
        ("c-format", "{} %s, {} %5.2f%% %lu"),
        ("c-format", "{} <a href='%s'>{}</a> and <b>%d</b> too"),
        ("c-format", "{} %#<PRIx64> {} %s"),
        ("python-format", "%(a)s {}\\n{} %(b)d"),
        ("python-brace-format", "{} {{0}} {{{{{}}}}} {{name}}"),
        ("java-format", "{{0}} isn''t here"),
        ("qt-format", "{} %1 {} %2"),
        ("sh-format", "{} $a {} ${{b}}"),
        ("no-wrap", '\\n{} \\"{}\\"\\t\\\\\\n'),
    ]
    for index in range(40):
        flag, shape = rng.choice(shapes)
        message = shape.format(words(rng), words(rng))
        forms = f'msgid_plural "{message}"\nmsgstr[0] ""' if rng.random() < 0.3 else 'msgstr ""'
        yield f'#, {flag}\nmsgctxt "{index}"\nmsgid "{message}"\n{forms}\n\n'


def test_the_identity_copies_each_message():
    for seed in range(5):
        output = translated("a.po", HEADER + "".join(random_entries(random.Random(seed))), str)
        for entry in output.replace('"\n"', "").split("\n\n")[1:-1]:
            assert len(set(re.findall(r'msg(?:id|str)\S* (".*")', entry))) == 1, entry


@pytest.mark.external
@pytest.mark.parametrize("header", [HEADER, TEMPLATE, ""], ids=["catalog", "template", "no header"])
def test_msgfmt_accepts_any_output(header, tmp_path):
    source, compiled = tmp_path / "a.po", tmp_path / "a.mo"
    for seed, language in enumerate(["de", "ru", "ja", "ar", "fr"] * 2):
        catalog = header + KEPT + FILES + "\n" + "".join(random_entries(random.Random(seed)))
        source.write_bytes(translated("a.po", catalog.encode(), hostile(seed), language))
        # Without --use-fuzzy, msgfmt would not check the new translations.
        for flags in ([], ["--use-fuzzy"]):
            done = run_program("msgfmt", "-c", *flags, "-o", compiled, source)
            assert done.returncode == 0, (seed, done.stderr)
        assert "Otwórz".encode() in compiled.read_bytes()
        assert source.read_text(encoding="utf-8").count("fuzzy") > 20

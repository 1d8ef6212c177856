import random
from xml.etree import ElementTree

import pytest

from seq2onnx.documents.files import read_file
from seq2onnx.errors import InputError, Seq2OnnxWarning
from tests.support.document_files import backwards, hostile, sentences_of, translated, words

REVIEW = 'state="needs-review-translation" state-qualifier="mt-suggestion"'


def version_1(*units, language=' target-language="de"'):
    body = "\n".join(f'<trans-unit id="{index}">{unit}</trans-unit>' for index, unit in enumerate(units))
    return (
        '<?xml version="1.0"?>\n<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">\n'
        f'<file source-language="en"{language}><body>\n{body}\n</body></file></xliff>\n'
    )


def version_2(*segments, language=' trgLang="de"', state=""):
    body = "\n".join(f"<unit><segment{state}>{segment}</segment></unit>" for segment in segments)
    return f'<xliff version="2.0" srcLang="en"{language}><file id="f">\n{body}\n</file></xliff>'


def test_version_1_gains_marked_targets_and_its_language():
    source = '\n  <source>a <g id="1">red</g> house</source>{}\n  <note>Not this.</note>\n'
    target = f'\n  <target {REVIEW}>HOUSE <g id="1">RED</g> A</target>'
    output = translated("a.xlf", version_1(source.format(""), language=""), backwards, "deu_Latn")
    assert output == version_1(source.format(target))


def test_version_2_gains_marked_targets_and_its_language():
    source = '<source>a <pc id="1">red</pc> house <ph id="2"/>.</source>'
    output = translated("a.xliff", version_2(source, language=""), language="de")
    target = '<target>A <pc id="1">RED</pc> HOUSE <ph id="2"/>.</target>'
    assert output == version_2(source + target, state=' state="translated" subState="seq2onnx:needs-review"')
    with pytest.warns(Seq2OnnxWarning, match="needs a target language"):
        assert 'trgLang="und"' in translated("a.xliff", version_2(source, language=""))


@pytest.mark.parametrize(
    "target", ["<target/>", "<target state='new'> </target>", '<target state="new">a</target>']
)
def test_an_empty_or_copied_target_is_replaced(target):
    output = translated("a.xlf", version_1(f"<source>a</source>{target}"))
    assert output == version_1(f"<source>a</source><target {REVIEW}>A</target>")


@pytest.mark.parametrize(
    "source",
    [
        version_1("<source>a</source><target>b</target>", "<source>OK</source><target>OK</target>"),
        version_1('<source>a</source><target state="new">b</target>'),
        version_1("<source>a</source>")
        .replace("<body>", '<body><group translate="no">')
        .replace("</body>", "</group></body>"),
        version_2("<source>a</source><target>b</target>"),
        version_2("<source>a</source>").replace("<unit>", '<unit translate="no">'),
    ],
)
def test_existing_translations_and_locked_units_are_kept(source):
    assert translated("a.xlf", source) == source


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ('<bpt id="1">&lt;b></bpt>', '<ept id="1">&lt;/b></ept>'),
        ('<bx id="1"/>', '<ex id="1"/>'),
        ('<x id="START_BOLD_TEXT"/>', '<x id="CLOSE_BOLD_TEXT"/>'),
    ],
)
def test_paired_codes_follow_their_words(opening, closing):
    output = translated("a.xlf", version_1(f"<source>a very {opening}red{closing} one</source>"), backwards)
    assert f">ONE {opening}RED{closing} VERY A</target>" in output


def test_a_segmented_source_gives_a_segmented_target():
    marked = '<mrk mtype="seg" mid="1">{}</mrk> <mrk mtype="seg" mid="2">{}</mrk>'
    unit = f"<source>Go on. Stop.</source><seg-source>{marked.format('Go on.', 'Stop.')}</seg-source>"
    output = translated("a.xlf", version_1(f"{unit}<target>{marked.format('', '')}</target>"))
    assert output == version_1(f"{unit}<target {REVIEW}>{marked.format('GO ON.', 'STOP.')}</target>")


COUNT = '<x id="INTERPOLATION" equiv-text="{{ n > 1 }}"/>'
ICU = '<x id="ICU" equiv-text="{n, plural, other {cats}}"/>'


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (
            f"{{N, plural, one {{a cat}} other {{{COUNT} cats &amp; dogs}}}}",
            f"{{N, plural, one {{A CAT}} few {{{COUNT} CATS &amp; DOGS}} other {{{COUNT} CATS &amp; DOGS}}}}",
        ),
        (
            '{G, select, a {he&#39;s <g id="1">in</g>} b {{H, select, c {she} d {it}}}}',
            '{G, select, a {HE’S <g id="1">IN</g>} b {{H, select, c {SHE} d {IT}}}}',
        ),
        (f"we saw {ICU} today", f"WE SAW {ICU} TODAY"),
    ],
)
def test_each_case_of_an_icu_message_is_translated(source, target):
    output = translated("a.xlf", version_1(f"<source>{source}</source>", language=' target-language="ro"'))
    assert f"<source>{source}</source><target {REVIEW}>{target}</target>" in output


def test_any_output_leaves_an_icu_message_intact():
    source = version_1(f"<source>see {{N, plural, one {{a cat}} other {{{COUNT} cats}}}} now</source>")
    for seed in range(30):
        for target in ElementTree.fromstring(translated("a.xlf", source, hostile(seed))).iterfind(
            ".//{*}target"
        ):
            assert [each for each in "".join(target.itertext()) if each in "{}#'"] == [*"{{}{}}"], seed
            assert len(target) == 1, seed


@pytest.mark.parametrize("message", ["{N, plural, other {cats}", '<g id="1">{N, plural, other {cats}}</g>'])
def test_a_broken_icu_message_is_reported_and_gets_no_target(message):
    source = version_1(f"<source>{message}</source>")
    assert translated("a.xlf", source) == source
    assert str(read_file("a.xlf", source.encode()).segments[0].error).startswith("Line 4: ")


def test_an_entity_is_not_expanded():
    doctype = '<!DOCTYPE xliff [<!ENTITY a "secret"><!ENTITY b "&a;&a;">]>\n<xliff'
    source = version_1("<source>see &b; now</source>").replace("<xliff", doctype)
    assert sentences_of("a.xlf", source) == ["see X1 now"]
    assert ">SEE &b; NOW</target>" in translated("a.xlf", source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (version_1("<source>a</source>", "<source>b</target>"), "Line 5: the XML is not well formed"),
        (version_1("<source>a</source>", ""), "Line 5: this <trans-unit> has no <source>"),
        ("<html/>", "Line 1: its root element is not <xliff>"),
    ],
)
def test_a_fault_is_reported_with_its_line(source, message):
    with pytest.raises(InputError, match=f"a.xlf: {message}"):
        translated("a.xlf", source)


@pytest.mark.parametrize(("make", "pair", "atom"), [(version_1, "g", "x"), (version_2, "pc", "ph")])
def test_any_output_leaves_the_structure_intact(make, pair, atom):
    def codes(element):
        return sorted((each.tag, each.get("id")) for child in element for each in child.iter())

    shapes = [
        "{} &amp; {}",
        f'{{}} <{pair} id="1">{{}} <{atom} id="2"/></{pair}>',
        f'<{atom} id="1"/>{{}}. {{}}',
    ]
    targets = 0
    for seed in range(30):
        rng = random.Random(seed)
        source = make(
            *(f"<source>{rng.choice(shapes).format(words(rng), words(rng))}</source>" for _ in "abc")
        )
        for function in (str, hostile(seed)):
            units = ElementTree.fromstring(translated("a.xlf", source, function)).iterfind(".//{*}source/..")
            for unit, old in zip(units, ElementTree.fromstring(source).iterfind(".//{*}source"), strict=True):
                assert ElementTree.tostring(unit[0]) == ElementTree.tostring(old), seed
                assert function is not str or list(unit[1].itertext()) == list(old.itertext()), seed
                assert codes(unit[-1]) == codes(old), seed
                targets += len(unit) - 1
    assert targets > 150

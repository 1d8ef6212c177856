"""Finding terms and spans in text, with no model."""

import re
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seq2onnx.documents import placeholders
from seq2onnx.errors import InputError, OptionError, Seq2OnnxWarning
from seq2onnx.jobs.glossary import read_glossary
from seq2onnx.runtime.steering.glossary import Glossary
from seq2onnx.runtime.steering.protect import Masked
from seq2onnx.server.config import Config
from seq2onnx.server.fields import parse_completion

TERMS = {"ferry": "A", "ferry terminal": "B", "US": "C", "C++": "D", "東京": "E", "कम": "F", "café": "G"}


@pytest.mark.parametrize(
    ("text", "targets"),
    [
        ("Ferry, FERRY and (ferry).", "AAA"),
        ("ferryman, aferry, ferry_2", ""),
        ("the ferry\nterminal's ferry", "BA"),
        ("us and the US", "C"),
        ("C++ or C", "D"),
        ("私は東京に行く", "E"),
        ("कमी कम", "F"),
        ("cafe\u0301", "G"),
    ],
)
def test_terms_are_whole_words(text, targets):
    assert "".join(Glossary(TERMS.items()).targets(text)) == targets


@pytest.mark.parametrize(
    ("text", "targets"),
    [
        ("서울에서 만나요. 서울은, 서울입니다", "AAA"),
        ("서울대학교에서", ""),
        ("여객 터미널까지는 iPhone을", "BC"),
        ("والكتاب بكتاب مكتاب", "DD"),
    ],
)
def test_terms_are_found_with_their_particles(text, targets):
    terms = {"서울": "A", "여객 터미널": "B", "iPhone": "C", "كتاب": "D"}
    assert "".join(Glossary(terms.items()).targets(text)) == targets


def test_a_term_with_two_targets_is_refused():
    with pytest.raises(OptionError, match="both 'x' and 'y' for 'a  b'"):
        Glossary([("a b", "x"), ("a  b", "y")])


@pytest.mark.parametrize(
    ("text", "spans"),
    [
        ("Hi {name}, {0:>3} {{user}} ${HOME} {}", ["{name}", "{0:>3}", "{{user}}", "${HOME}", "{}"]),
        ("A %s b %(n)d c %1$s d %.2f", ["%s", "%(n)d", "%1$s", "%.2f"]),
        ("50% of 100%s and 5 %", []),
        ('A <a href="x">b</a><br/> c, if 1 < 2 > 0 &amp; d', ['<a href="x">', "</a><br/>", "&amp;"]),
        (
            "See https://a.example/b_(c)?d=1. Or (www.example.org).",
            ["https://a.example/b_(c)?d=1", "www.example.org"],
        ),
        ("请访问https://example.com/help获取更多信息。", ["https://example.com/help"]),
        ("请访问 www.example.com/获取更多信息。", ["www.example.com/"]),
        ("https://example.com에서 보세요", ["https://example.com"]),
        (
            "See https://ja.example.org/wiki/東京 or HTTP://A.EXAMPLE!",
            ["https://ja.example.org/wiki/東京", "HTTP://A.EXAMPLE"],
        ),
    ],
)
def test_built_in_spans(text, spans):
    assert [span.text for span in Masked(text, [True]).spans.values()] == spans


PARTS = ["word", " ", ".", "X1", "X", "7", "{a}", "%s", "<b>", "</b>", "http://a.example/x", "\n", "日本"]


@given(st.lists(st.sampled_from(PARTS), max_size=40).map("".join))
def test_a_model_that_copies_gives_the_text_back(text):
    masked = Masked(text, [True])
    assert masked.restore(masked.text) == text
    assert masked.stand_ins(masked.text) == list(masked.spans)


LOOKALIKES = ["x1", "X¹", "Ｘ１", "z 1", "Q1", "y1", "K1", "j1", "Fujifilm X100", "word", " ", "7", "日本"]
SPANS = ["{a}", "%s", "<b>", "&amp;", " http://a.example/x "]


@given(
    st.lists(st.sampled_from(LOOKALIKES + SPANS), max_size=30),
    st.lists(st.sampled_from(LOOKALIKES)),
    st.data(),
)
def test_each_span_comes_out_once_and_nothing_else_is_touched(parts, reserved, data):
    masked = Masked("".join(["a ", *parts, " b"]), [True], " ".join(reserved))
    # The model may normalize what it copies, and the search may add reserved text.
    copied = [unicodedata.normalize("NFKC", part).upper() for part in parts if part not in SPANS]
    words = data.draw(st.permutations([*copied, *reserved, *masked.spans]))
    expected = [masked.spans[word].text if word in masked.spans else word for word in words]
    assert not {*copied, *reserved} & set(masked.spans)
    assert masked.restore("|".join(words)) == "|".join(expected)


def test_a_span_in_chinese_gets_the_spaces_of_the_output():
    masked = Masked("请访问https://example.com/help获取更多信息。", [True])
    assert masked.restore("Visit X1 for more.") == "Visit https://example.com/help for more."


def test_a_pattern_that_backtracks_without_end_is_stopped(monkeypatch):
    monkeypatch.setattr(placeholders, "_SECONDS_FOR_A_PATTERN", 0.05)
    with pytest.raises(InputError, match="took over"):
        Masked("a" * 60 + "!", [r"(a|aa)+$"])


def test_a_stand_in_that_comes_twice_is_restored_once():
    masked = Masked("Hello {name}!", [True])
    [name] = masked.spans
    assert masked.restore(f"Hallo {name} und {name}!") == "Hallo {name} und!"


def test_a_clients_patterns_are_never_regular_expressions():
    for sent in ("(a+)+$", [True, "(a+)+$"]):
        fields = {"prompt": "a", "protect": sent}
        assert parse_completion(fields, Config()).options["protect"][-1] == re.escape("(a+)+$")


PAIRS = [("ferry", "Fährschiff"), ("stone bridge", "Brücke, steinern")]


@pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('ferry,Fährschiff\nstone bridge,"Brücke, steinern"', "utf-8"),
        ("ferry\tFährschiff\r\n\r\nstone bridge\tBrücke, steinern\r\n", "utf-16"),
        ("Target;Source\nFährschiff;ferry\nBrücke, steinern;stone bridge", "utf-8"),
        (
            "sep=;\nOur terms\n\nEnglish;German;\nferry;Fährschiff;\n;;\nstone bridge;Brücke, steinern;\n",
            "utf-8-sig",
        ),
    ],
)
def test_a_glossary_as_people_save_it(tmp_path, text, encoding):
    (tmp_path / "terms.csv").write_bytes(text.encode(encoding))
    assert read_glossary(tmp_path / "terms.csv") == PAIRS


def test_a_glossarys_header_and_bad_rows_are_named(tmp_path):
    path = tmp_path / "terms.csv"
    path.write_text("source,target\na,b\nlonely\n")
    with (
        pytest.warns(Seq2OnnxWarning, match="Line 1 .* header"),
        pytest.raises(InputError, match=r"Line 3 .*'lonely'"),
    ):
        read_glossary(path)

"""Finding terms and spans in text, with no model."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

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


def test_a_stand_in_that_comes_twice_is_restored_once():
    masked = Masked("Hello {name}!", [True])
    [name] = masked.spans
    assert masked.restore(f"Hallo {name} und {name}!") == "Hallo {name} und!"


def test_a_clients_patterns_are_never_regular_expressions():
    for sent in ("(a+)+$", [True, "(a+)+$"]):
        body = json.dumps({"prompt": "a", "protect": sent}).encode()
        assert parse_completion(body, Config("tiny")).options["protect"][-1] == re.escape("(a+)+$")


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

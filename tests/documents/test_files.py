import codecs
import warnings

import pytest

from seq2onnx.documents import files
from seq2onnx.documents.files import read_file
from seq2onnx.errors import InputError, Seq2OnnxWarning
from tests.support.document_files import sentences_of, translated

TEXT = "Die Größe der Häuser ändert sich für die Bürger, und das Café schließt früh."
SAMPLES = {
    "a.md": f"---\na: b\n---\n# {TEXT}\n\nIt is\nwrapped.\n\n```\ncode\n```\n",
    "a.html": f"<!DOCTYPE html>\n<p>{TEXT}\n<p>It is\nwrapped.\n",
    "a.xml": f"<a>\n<b>{TEXT}</b>\n<b>It is\nwrapped.</b></a>\n",
    "a.srt": f"1\n0:00:01,000 --> 0:00:02,000\n{TEXT}\n\n2\n0:00:02,000 --> 0:00:03,000\nIt is\nwrapped.\n",
    "a.vtt": f"WEBVTT\n\n00:01.000 --> 00:02.000\n{TEXT}\n\n00:02.000 --> 00:03.000\nIt is\nwrapped.\n",
    "a.po": f'msgid "{TEXT}"\nmsgstr ""\n\nmsgid "It is "\n"wrapped."\nmsgstr ""\n',
    "a.xlf": f"<xliff><trans-unit>\n<source>{TEXT} It is\nwrapped.</source></trans-unit></xliff>\n",
    "A.JSON": f'[\n"{TEXT}",\n"It is wrapped."\n]\n',
}
SAVINGS = [
    ("\ufeff", "utf-8", "\n"),
    ("", "utf-8", "\r\n"),
    ("", "utf-8", "\r"),
    ("\ufeff", "utf-16-le", "\r\n"),
    ("\ufeff", "utf-16-be", "\n"),
    ("\ufeff", "utf-32-le", "\n"),
    ("", "cp1252", "\r\n"),
]


@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
@pytest.mark.parametrize("name", SAMPLES)
def test_how_a_file_was_saved_changes_no_translation_and_is_kept(name):
    source, expected = SAMPLES[name], translated(name, SAMPLES[name])
    assert "HÄUSER" in expected
    for mark, encoding, newline in SAVINGS:
        data = (mark + source.replace("\n", newline)).encode(encoding)
        assert sentences_of(name, data) == [TEXT, "It is wrapped."], encoding
        written = (mark + expected.replace("\n", newline)).encode(encoding)
        assert translated(name, data) == (
            expected.replace("\n", newline).encode() if name == "a.po" else written
        )


@pytest.mark.parametrize("name", SAMPLES)
def test_mixed_line_endings_change_no_translation(name):
    for count in (1, 3, 5):
        source = SAMPLES[name].replace("\n", "\r\n", count)
        assert translated(name, source).split() == translated(name, SAMPLES[name]).split()


@pytest.mark.parametrize(
    ("name", "opening", "closing"),
    [
        ("a.xml", b"<?xml version='1.0' encoding='ISO-8859-2'?><a>", b"</a>"),
        ("a.html", b'<meta http-equiv="Content-Type" content="text/html; charset=iso-8859-2"><p>', b""),
    ],
)
def test_a_declared_encoding_is_read_and_stays_true(name, opening, closing):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert sentences_of(name, opening + b"\xb1" + closing) == ["ą"]
        assert (
            translated(name, opening + b"a" + closing, lambda _: "ą я") == opening + b"\xb1 &#1103;" + closing
        )


def test_a_catalog_in_another_charset_becomes_utf8():
    catalog = 'msgid ""\nmsgstr "Content-Type: text/plain; charset={}\\n"\n\nmsgid "a"\nmsgstr "ą"\n'
    assert (
        translated("a.po", catalog.format("ISO-8859-2").encode("iso8859-2"))
        == catalog.format("UTF-8").encode()
    )


def test_a_translation_that_does_not_fit_the_encoding_is_utf8():
    with pytest.warns(Seq2OnnxWarning) as caught:
        assert translated("a.md", TEXT.encode("cp1252"), lambda _: "дом") == "дом".encode()
    assert "so it is in UTF-8" in str(caught[-1].message)


def test_a_given_encoding_overrides_the_guess():
    assert read_file("a.md", b"\xe4\xee\xec", encoding="cp1251").segments[0].pieces == ["дом"]
    with pytest.raises(InputError, match=r"a\.md is not utf-8 text: line 2"):
        read_file("a.md", codecs.BOM_UTF8 + b"a\n\xe4", encoding="utf-8-sig")


@pytest.mark.parametrize("name", ["a.md", "a.html", "a.xml", "a.srt", "a.vtt", "a.txt"])
def test_an_empty_file_stays_empty(name):
    assert translated(name, "") == ""


def test_what_is_too_large_or_no_document_is_refused(monkeypatch):
    with pytest.raises(InputError, match=r"a.srt: .* the limit is 20,000,000"):
        read_file("a.srt", b"a" * 20_000_001, encoding="utf-8")
    with pytest.raises(InputError, match=r"a.pdf is no document .* \.docx"):
        read_file("a.pdf", b"")
    monkeypatch.setattr(files, "MAX_BYTES", 1_000_000)
    with pytest.raises(InputError, match="over 1 MB"):
        read_file("a.docx", bytes(1_000_001))

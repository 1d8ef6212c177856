import errno
import json
import os
from pathlib import Path

import pytest

from seq2onnx.loading.api import ModelChoice
from tests.support.copying import copying_model
from tests.support.tokenizer_folders import checkpoint_folder
from tests.support.workloads import tiny_export

GUIDE = "# Hello\n\n```\ncode\n```\n\nIt is\nwrapped.\n"
AS_A_DOCUMENT = "# de Hello\n\n```\ncode\n```\n\nde It is wrapped.\n"
BY_LINES = "de # Hello\n\nde ```\nde code\nde ```\n\nde It is\nde wrapped.\n"


@pytest.fixture
def generate(cli, tmp_path, monkeypatch):
    """Runs a job in a folder that holds guide.md, with a model that writes "de" before each input."""
    model = copying_model(checkpoint_folder(tmp_path, "byt5"))
    monkeypatch.setattr(ModelChoice, "load", lambda *_: model)
    (tmp_path / "files").mkdir()
    monkeypatch.chdir(tmp_path / "files")
    write("guide.md", GUIDE)

    def call(source, output, *flags):
        return cli(
            "generate", tiny_export(), "--input", source, "--output", output, "--prefix", "de ", *flags
        )

    return call


def write(name, text):
    Path(name).write_bytes(text.encode())


def read(name):
    return Path(name).read_bytes().decode()


def names():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize(
    ("source", "output", "flags", "expected"),
    [
        ("guide.md", "out.MARKDOWN", [], AS_A_DOCUMENT),
        ("README", "out.txt", ["--format", "markdown"], AS_A_DOCUMENT),
        ("guide.md", "out.md", ["--format", "text"], BY_LINES),
        ("guide.md", "out.txt", [], BY_LINES),
        ("guide.txt", "out.txt", [], BY_LINES),
    ],
)
def test_the_extensions_or_the_format_make_a_document(generate, source, output, flags, expected):
    write(source, GUIDE)
    done = generate(source, output, *flags)
    assert (done.status, done.out) == (0, "") and read(output).split() == expected.split()
    assert ("2 of its 2 segments" in done.err) == (expected == AS_A_DOCUMENT)
    assert ("read line by line" in done.err) == ((source, output) == ("guide.md", "out.txt"))


def test_a_format_applies_to_a_column(generate):
    write("in.jsonl", '{"text": "<p>One</p><pre>two</pre>"}\n')
    for flags in (["--column", "text"], ["--overwrite"]):
        assert generate("in.jsonl", "out.jsonl", "--format", "html", *flags).status == 0
        assert json.loads(read("out.jsonl"))["output"] == "<p>de One</p><pre>two</pre>"


def test_the_target_language_gives_plurals_to_a_model_without_language_codes(generate):
    write("en.json", '["{n, plural, one {a} other {b}}"]')
    assert generate("en.json", "pl.json", "--tgt-lang", "pl", "--format", "icu").status == 0
    assert read("pl.json") == '["{n, plural, one {de a} few {de b} many {de b} other {de b}}"]'


def test_failed_segments_stay_and_are_reported(generate):
    messages = ["Short", "Long " * 20, "{n, plural, one {a}"]
    write("en.json", json.dumps(messages, indent=0))
    done = generate("en.json", "de.json", "--max-input-tokens", 30)
    assert done.status == 1 and json.loads(read("de.json")) == ["de Short", *messages[1:]]
    assert "en.json: Line 3: " in done.err and "--max-input-tokens" in done.err
    assert "en.json: Line 4: the ICU message" in done.err and "2 of 3 segments failed" in done.err


@pytest.mark.parametrize(
    ("source", "output", "flags", "message"),
    [
        ("guide.md", "out.md", ["--ray", "auto"], "--ray cannot be used with a document"),
        ("guide.md", "out.md", ["--sheet", "a"], "--sheet cannot be used with a document"),
        ("guide.md", "out.md", ["--num-beams", 2, "--num-return-sequences", 2], "--num-return-sequences"),
        ("guide.md", "guide.md", ["--overwrite"], "is the input"),
        ("none.md", "out.md", [], "none.md does not exist"),
        ("bad.xml", "out.xml", [], "bad.xml: Line 2: "),
        ("bad.po", "out.po", ["--format", "html"], "Leave out --format html"),
        ("bad.docx", "out.txt", [], "make both files .docx"),
    ],
)
def test_a_refusal_writes_nothing(generate, source, output, flags, message):
    write("bad.xml", "<a>\n</b>")
    done = generate(source, output, *flags)
    assert done.status != 0 and message in done.err
    assert names() == ["bad.xml", "guide.md"] and read("guide.md") == GUIDE


def test_an_output_is_replaced_only_when_asked_and_only_whole(generate, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write("out.md", "old")
    assert "Pass --overwrite" in generate("guide.md", "out.md").err
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        assert "out.md cannot be written" in generate("guide.md", "out.md", "--overwrite").err
    assert read("out.md") == "old" and names() == ["guide.md", "out.md"]
    assert generate("guide.md", "out.md", "--resume").status == 0
    assert read("out.md").split() == AS_A_DOCUMENT.split()


def test_a_job_with_a_record_resumes_line_by_line(generate):
    generate("guide.md", "out.md", "--format", "text")
    assert "format" not in json.loads(read("out.md.resume"))["job"]["options"]  # as released ones have it
    for flags in ([], ["--format", "text"]):
        assert "already finished" in generate("guide.md", "out.md", "--resume", *flags).err
    assert generate("guide.md", "out.md", "--overwrite").status == 0
    assert names() == ["guide.md", "out.md"]


@pytest.mark.external
def test_a_published_model_translates_subtitles(cli, exported, tmp_path):
    cues = "1\n00:00:01,000 --> 00:00:02,000\n{}\n\n2\n00:00:02,000 --> 00:00:03,000\n{}\n"
    write(tmp_path / "en.srt", cues.format("The <i>house</i> is", "very small."))
    flags = [
        "--input",
        tmp_path / "en.srt",
        "--output",
        tmp_path / "de.srt",
        "--task",
        "translation_en_to_de",
    ]
    assert cli("generate", exported("google-t5/t5-small", precision="int8"), *flags).status == 0
    assert read(tmp_path / "de.srt") == cues.format("Das <i>Haus</i> ist", "sehr klein.")

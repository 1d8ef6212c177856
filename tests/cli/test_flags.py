from dataclasses import fields

import pytest
import typer

from seq2onnx import GenerationOptions
from seq2onnx.cli.app import app
from seq2onnx.cli.flags import with_generation_flags
from seq2onnx.errors import OptionError


def parse(line):
    received = {}

    @with_generation_flags()
    def command(**options):
        received.update(options)

    parser = typer.Typer()
    parser.command()(command)
    typer.main.get_command(parser)(line.split(), standalone_mode=False)
    return received


def test_every_option_has_a_flag():
    flags = {flag for each in typer.main.get_command(app).commands["generate"].params for flag in each.opts}
    assert flags >= {"--" + field.name.replace("_", "-") for field in fields(GenerationOptions)}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("--top-k 0 --no-do-sample --top-p 0.5", {"top_k": 0, "do_sample": False, "top_p": 0.5}),
        ("--early-stopping True", {"early_stopping": True}),
        ("--early-stopping never", {"early_stopping": "never"}),
        ("--suppress-tokens 5,8 --suppress-tokens [9]", {"suppress_tokens": [5, 8, 9]}),
        ("--suppress-tokens []", {"suppress_tokens": []}),
        ("--bad-words-ids 8,9 --bad-words-ids [[1],[2,3]]", {"bad_words_ids": [[8, 9], [1], [2, 3]]}),
    ],
)
def test_only_the_given_flags_are_passed_on(line, expected):
    assert parse(line) == expected


@pytest.mark.parametrize(
    "line", ["--num-beams 0", "--early-stopping soon", "--eos-token-id x", "--bad-words-ids ["]
)
def test_impossible_values_are_refused(line):
    with pytest.raises(OptionError):
        parse(line)


@pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")
@pytest.mark.parametrize("flags", ["--src-lang eng_Latn --tgt-lang fra_Latn", "--task translation_en_to_fr"])
def test_the_languages_choose_a_glossarys_columns(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "terms.csv").write_text("de,en,fr\nSchiff,ship,navire\n")
    assert parse(f"--glossary terms.csv {flags}")["glossary"] == [("ship", "navire")]

"""Task presets, and an export's default prefix."""

import json

import pytest
from typer.testing import CliRunner

import seq2onnx
from seq2onnx.cli.app import app
from seq2onnx.errors import OptionError, Seq2OnnxWarning
from seq2onnx.server.config import ApiError, Config
from seq2onnx.server.fields import parse_completion
from seq2onnx.server.planning import Planner
from tests.support import tiny
from tests.support.copying import copying_model
from tests.support.vocabularies import write_tokenizer

PRESETS = {
    "summarization": {"prefix": "sum: ", "max_length": 8, "num_beams": 2},
    "translation_en_to_de": {"prefix": "de: ", "max_length": 3000},
    "quiz": {"no_repeat_ngram_size": 9},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    write_tokenizer(folder, "byt5")
    config = {"model_type": "t5", "prefix": "any: ", "task_specific_params": PRESETS}
    (folder / "config.json").write_text(json.dumps(config))
    return copying_model(folder)


@pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")
@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "a cat"),
        ({"task": "summarization"}, "sum: a "),
        ({"task": "summarization", "max_new_tokens": 20}, "sum: a cat"),
        ({"task": "summarization", "prefix": None}, "a cat"),
        ({"task": "translation_en_to_de"}, "de: a cat"),
        ({"task": "translation"}, "de: a cat"),
        ({"task": "text2text-generation"}, "any: a cat"),
        ({"task": "quiz"}, "any: a cat"),
    ],
)
def test_a_preset_lies_between_the_defaults_and_the_callers_options(model, options, text):
    assert model.generate("a cat", **options).text == text


def test_a_task_without_a_preset_is_named(model):
    with pytest.raises(OptionError, match=r"one of summarization, translation_en_to_de, quiz.*'summary'"):
        model.generate("a cat", task="summary")
    with pytest.warns(Seq2OnnxWarning, match="'translation_en_to_es' has no preset.*translation_en_to_de"):
        model.generate("a cat", task="translation_en_to_es")


def test_a_translation_task_names_the_language_codes():
    model = seq2onnx.load(tiny.export("nllb"))
    languages = {"src_lang": "fra_Latn", "tgt_lang": "deu_Latn"}
    result = model.generate("the house", task="translation_fra_Latn_to_deu_Latn", max_new_tokens=5)
    assert result == model.generate("the house", **languages, max_new_tokens=5)


def test_a_requests_task_replaces_the_servers_within_its_limits(model):
    config = Config(options={"task": "summarization", "length_penalty": 2.0}, max_output_tokens=99)
    planner = Planner(model.runner, config)

    def options(**fields):
        (group,) = planner.groups(parse_completion({"prompt": "a", **fields}, config))
        return group.options.prefix, group.options.num_beams, group.options.length_limits()[1]

    assert options() == ("sum: ", 2, 8)
    assert options(task="translation_en_to_de") == ("de: ", 1, 100)
    assert options(task="translation_en_to_de", max_tokens=5, num_beams=3) == ("de: ", 3, 6)
    with pytest.raises(ApiError, match="task must be one of"):
        options(task="summary")


def test_an_export_stores_a_default_prefix(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 0, (result.output, result.exception)
        return result.stdout

    run("export", tiny.checkpoint("t5"), tmp_path, "--prefix", "the house ", "--max-new-tokens", 8)
    model = seq2onnx.load(tmp_path)
    plain = seq2onnx.load(tiny.checkpoint("t5")).generate(["the house is", "is"], max_new_tokens=8)
    assert model.generate("is") == plain[0] != plain[1]
    with pytest.warns(Seq2OnnxWarning, match="does not start with it"):
        assert model.generate("is", prefix=None) == plain[1]
    assert run("generate", tmp_path, "is", "--task", "summarization") == plain[0].text + "\n"
    assert json.loads((tmp_path / "config.json").read_text())["prefix"] == "the house "
    run("verify", tmp_path, "--against", tiny.checkpoint("t5"), "--max-new-tokens", 4)

"""The model card's snippets, run exactly as written."""

import re

import pytest
from huggingface_hub import ModelCard

import seq2onnx
from tests.consumers.javascript import JS, run_script
from tests.consumers.oracle import T5, oracle_for
from tests.support.checkpoints import make_checkpoint
from tests.support.vocabularies import write_marian

RUNTIMES = ["seq2onnx", "Optimum", "transformers.js"]
in_each_runtime = pytest.mark.parametrize(
    "runtime", [*RUNTIMES[:2], pytest.param("transformers.js", marks=pytest.mark.external)]
)


def snippets(folder):
    sections = (folder / "README.md").read_text(encoding="utf-8").split("\n## ")[1:]
    return {text.split("\n")[0]: re.search(r"```\w+\n(.*?)```", text, re.DOTALL)[1] for text in sections}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """What a runtime's snippet prints, with the folder at the path that the card gives."""

    def run_snippet(folder, runtime):
        (tmp_path / "path/to/this").mkdir(parents=True)
        (tmp_path / "path/to/this/folder").symlink_to(folder)
        code = snippets(folder)[runtime]
        if runtime == "transformers.js":
            (tmp_path / "node_modules").symlink_to(JS / "node_modules")
            (tmp_path / "snippet.mjs").write_text(code, encoding="utf-8")
            return run_script("snippet.mjs", cwd=tmp_path).removesuffix("\n")
        monkeypatch.chdir(tmp_path)
        capsys.readouterr()
        exec(code, {})
        return capsys.readouterr().out.removesuffix("\n")

    return run_snippet


@in_each_runtime
@pytest.mark.external
def test_the_snippets_translate(runtime, run, folder_of):
    assert run(folder_of(T5, "int8"), runtime) == "Das Haus ist wunderbar."


@pytest.mark.parametrize("required_inputs", [False, True])
def test_the_single_file_snippet(required_inputs, run, folder_of, checkpoint_of):
    folder = folder_of("t5", "fp32", single_file=True, required_inputs=required_inputs, max_new_tokens=9)
    expected = oracle_for(checkpoint_of("t5")).texts(["The house is wonderful."], max_new_tokens=9)
    assert [run(folder, "ONNX Runtime")] == expected


@pytest.mark.external
def test_the_text_model_snippet(run, folder_of):
    assert run(folder_of(T5, "int8"), "ONNX Runtime, with no tokenizer library") == "Das Haus ist wunderbar."


@in_each_runtime
@pytest.mark.parametrize("family", ["madlad", "mbart", "nllb"])
def test_the_snippets_name_a_language_when_the_folder_has_none(family, runtime, run, exported, checkpoint_of):
    start = {"decoder_start_token_id": 0} if family == "mbart" else {}  # <s>, as in mbart-large-cc25
    folder = exported(checkpoint_of(family), max_new_tokens=256, **start)
    language = {"madlad": "de", "mbart": "de_DE", "nllb": "deu_Latn"}[family]
    assert (
        run(folder, runtime)
        == seq2onnx.load(folder).generate("The house is wonderful.", tgt_lang=language).text
    )


def test_only_the_snippets_that_apply_are_given(folder_of, exported, tmp_path):
    assert list(snippets(folder_of("t5"))) == RUNTIMES
    write_marian(make_checkpoint(tmp_path, "marian"), separate_vocabs=True)
    with pytest.warns(match="separate target vocabulary"):
        assert list(snippets(exported(tmp_path))) == RUNTIMES[:2]


@pytest.mark.external
def test_the_hub_can_read_the_metadata(folder_of):
    assert ModelCard.load(folder_of(T5, "int8") / "README.md").data.base_model == T5
    assert ModelCard.load(folder_of("t5") / "README.md").data.base_model is None

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import seq2onnx
from tests.consumers.javascript import JS, find_node, run_script
from tests.consumers.oracle import GERMAN, PROMPTS, T5, oracle_for
from tests.support.checkpoints import make_checkpoint

pytestmark = pytest.mark.external

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def examples(tmp_path):
    """The examples as they are after `npm install`."""
    skipped = shutil.ignore_patterns("node_modules", "model")
    copy = shutil.copytree(EXAMPLES, tmp_path / "examples", ignore=skipped)
    (copy / "node_modules").symlink_to(JS / "node_modules")
    return copy


@pytest.fixture
def folder(folder_of):
    return folder_of(T5)


def run_python(script, *arguments):
    command = [sys.executable, "-X", "utf8", EXAMPLES / script, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout.splitlines()


def test_installing_runs_no_script_that_would_download_from_elsewhere(examples):
    npm = Path(find_node()).with_name("npm")
    environment = {name: value for name, value in os.environ.items() if not name.lower().startswith("npm_")}
    command = [npm, "config", "get", "ignore-scripts", "--userconfig", os.devnull]
    assert subprocess.check_output(command, cwd=examples, env=environment, text=True).strip() == "true"


def test_the_page_downloads_its_model_once_and_searches_with_beams(chromium, examples, folder):
    visits = [{"text": PROMPTS[1]}, {"text": "<" * 200_000}]
    first, second = chromium.ask(name="visit", examples=examples, folder=folder, visits=visits)
    assert [first["output"]] == oracle_for(T5).texts(PROMPTS[1:2], num_beams=4, max_new_tokens=256)
    megabytes = round((folder / "text_model.onnx").stat().st_size / 1e6)
    assert f"Downloading: {megabytes} of {megabytes} MB" in first["statuses"]
    assert (first["downloads"], second["downloads"]) == (1, 0)
    assert second["status"] == "a text exceeds the limit of 131072 characters"


def test_the_page_offers_the_checkpoints_tasks_even_offline(chromium, examples, folder):
    text = "How old are you?"
    visits = [{"text": text}, {"text": text, "task": "translation en to fr", "offline": True}]
    online, offline = chromium.ask(name="visit", examples=examples, folder=folder, visits=visits)
    tasks = ["summarization", *(f"translation en to {code}" for code in ("de", "fr", "ro")), "none"]
    assert online["tasks"] == offline["tasks"] == tasks
    prompts = [f"translate English to {language}: {text}" for language in ("German", "French")]
    expected = oracle_for(T5).texts(prompts, num_beams=4, max_new_tokens=256)
    assert [online["output"], offline["output"]] == expected


@pytest.fixture(scope="module")
def prefixed_folder(tmp_path_factory):
    """A tiny export whose checkpoint has a task, and whose graph has a prefix built in."""
    root = tmp_path_factory.mktemp("prefixed")
    checkpoint = make_checkpoint(root / "checkpoint", task_specific_params={"quiz": {"prefix": "ask: "}})
    options = {"prefix": "say: ", "max_new_tokens": 8, "min_new_tokens": 8}
    seq2onnx.export(checkpoint, root / "export", with_tokenizer=True, **options)
    return root / "export"


def test_the_page_takes_a_model_from_another_origin_and_keeps_its_prefix(chromium, examples, prefixed_folder):
    request = {"name": "visit", "examples": examples, "folder": prefixed_folder}
    visits = [{"text": "the house"}, {"text": "the house", "offline": True}]
    seen = chromium.ask(**request, visits=visits, modelHeaders={"Access-Control-Allow-Origin": "*"})
    expected = seq2onnx.load(prefixed_folder).generate("the house").text
    assert [(each["output"], each["tasks"]) for each in seen] == [(expected, [])] * 2 and expected

    (refused,) = chromium.ask(**request, visits=visits[:1], modelHeaders={})
    assert "must allow this page (CORS)" in refused["status"]


def test_the_page_says_when_there_is_no_model(chromium, examples, tmp_path):
    (seen,) = chromium.ask(name="visit", examples=examples, folder=tmp_path / "none", visits=[{"text": ""}])
    assert "There is no model at" in seen["status"]


def test_the_text_model_alone_gives_transformers_beam_result(folder, examples, tmp_path):
    file = shutil.copy(folder / "text_model.onnx", tmp_path)
    expected = oracle_for(T5).texts(PROMPTS, num_beams=4, max_new_tokens=256)
    assert run_python("text_model.py", file, *PROMPTS) == expected
    assert run_script("text_model.js", file, PROMPTS[1], cwd=examples).splitlines() == expected[1:]


def test_the_step_loop_gives_transformers_text(folder):
    assert run_python("step_loop.py", folder, *PROMPTS) == oracle_for(T5).texts(PROMPTS, max_new_tokens=256)


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_the_step_loop_takes_the_folders_default_precision(folder_of, precision):
    folder = folder_of(T5, precision)
    assert not (folder / "onnx/encoder_model.onnx").exists()
    assert run_python("step_loop.py", folder, PROMPTS[0]) == [GERMAN]


def test_the_single_file_in_python_gives_transformers_beam_result(folder):
    expected = oracle_for(T5).texts(PROMPTS, num_beams=4, max_new_tokens=256)
    assert run_python("single_file.py", folder, *PROMPTS) == expected


def test_the_single_file_in_node_gives_transformers_beam_result(folder, examples):
    expected = oracle_for(T5).texts(PROMPTS[1:], num_beams=4, max_new_tokens=256)
    assert run_script("single_file.js", folder, PROMPTS[1], cwd=examples).splitlines() == expected

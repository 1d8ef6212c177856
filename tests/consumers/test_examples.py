import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.consumers.javascript import JS, run_script
from tests.consumers.oracle import GERMAN, PROMPTS, T5, oracle_for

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


def test_the_page_downloads_its_model_once_and_searches_with_beams(chromium, examples, folder):
    texts = [PROMPTS[1], "<" * 200_000]
    first, second = chromium.ask(name="visit", examples=examples, folder=folder, texts=texts)
    assert [first["output"]] == oracle_for(T5).texts(texts[:1], num_beams=4, max_new_tokens=256)
    megabytes = round((folder / "text_model.onnx").stat().st_size / 1e6)
    assert f"Downloading: {megabytes} of {megabytes} MB" in first["statuses"]
    assert (first["downloads"], second["downloads"]) == (1, 0)
    assert second["status"] == "a text exceeds the limit of 131072 characters"


def test_the_page_says_when_there_is_no_model(chromium, examples, tmp_path):
    (seen,) = chromium.ask(name="visit", examples=examples, folder=tmp_path / "missing", texts=[""])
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

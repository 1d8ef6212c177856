"""The verdicts on transformers.js, against the library itself."""

import contextlib
import subprocess
import sys

import pytest

import seq2onnx
from tests.consumers.javascript import Library, Worker
from tests.support import other_exports as made
from tests.support.specs import edit_json

TEXT = "the house is small"
LENGTH = {"min_new_tokens": 8, "max_new_tokens": 8}


@pytest.fixture(scope="module")
def js_output(external):
    with contextlib.closing(Worker()) as worker:
        library = Library(worker, "v3", {"dtype": "fp32", "session_options": {"intraOpNumThreads": 1}})
        yield lambda folder: library.generate(folder, [[TEXT]], **LENGTH)[0]["ids"][0]


@pytest.fixture(scope="module")
def right(js_output):
    """What transformers.js gives for a folder that is said to work."""
    ids = js_output(made.for_transformers_js("t5"))
    assert ids[-8:] == seq2onnx.load(made.for_transformers_js("t5")).generate(TEXT, **LENGTH).token_ids
    return ids


def test_a_renamed_decoder_gives_wrong_text_with_no_error(doctor, js_output, right):
    assert doctor(made.for_transformers_js("t5")).verdicts["transformers.js"] == "works"
    assert doctor(made.renamed_to_merged("t5")).verdicts["transformers.js"] == "gives wrong text"
    assert js_output(made.renamed_to_merged("t5")) != right


@pytest.mark.parametrize("key", ["num_decoder_layers", "d_kv"])
def test_a_missing_key_fails_until_it_is_mended(doctor, js_output, right, tmp_path, key):
    folder = made.copy_of(made.for_transformers_js("t5"), tmp_path / "broken")
    edit_json(folder / "config.json", [key])
    with pytest.raises(pytest.fail.Exception):
        js_output(folder)
    command = doctor(folder, "--precision", "fp32").problems["config-keys"]["mend"]
    subprocess.run(command.replace("python", sys.executable, 1), shell=True, check=True)
    assert js_output(folder.rename(tmp_path / "mended")) == right

"""Every file that decides a model's output is in its fingerprint."""

import pickle
import shutil

import pytest

import seq2onnx
from seq2onnx.errors import FolderError
from seq2onnx.loading.api import ModelChoice
from tests.support import tiny

CHAT = [{"role": "user", "content": "a cat"}]


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(tiny.checkpoint("t5"), tmp_path / "checkpoint")


def fingerprint(folder):
    return ModelChoice(str(folder)).fingerprint()


def test_an_edited_chat_template_renews_the_cached_export(checkpoint):
    for template in ("the house", "the garden is large"):
        (checkpoint / "chat_template.jinja").write_text(template)
        model = seq2onnx.load(checkpoint)
        assert model.tokenizer.decode(model.runner.tokenizer.encode_chat(CHAT)) == template


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "tokenization_small100.py", "1.pt", "model.onnx.data"]
)
def test_a_file_that_is_read_changes_the_fingerprint(checkpoint, name):
    (checkpoint / "pytorch_model.bin.index.json").write_text('{"weight_map": {"shared.weight": "1.pt"}}')
    found = {fingerprint(checkpoint)}
    for content in ("added", "and edited"):
        (checkpoint / name).write_text(content)
        found.add(fingerprint(checkpoint))
    assert len(found) == 3


def test_other_files_do_not(checkpoint):
    (checkpoint / "pytorch_model.bin.index.json").write_text("damaged, and not used")
    before = fingerprint(checkpoint)
    for name in ("README.md", "out.csv", "optimizer.pt"):
        (checkpoint / name).write_text("new")
    assert fingerprint(checkpoint) == before


@pytest.mark.parametrize("name", ["chat_template.jinja", "spiece.model"])
def test_a_pickle_refuses_an_export_whose_tokenizer_has_changed(tmp_path, name):
    folder = shutil.copytree(tiny.export("t5"), tmp_path / "export")
    assert fingerprint(folder) == fingerprint(tiny.export("t5"))
    pickled = pickle.dumps(seq2onnx.load(folder))
    (folder / name).write_text("changed")
    with pytest.raises(FolderError, match="has changed since"):
        pickle.loads(pickled)

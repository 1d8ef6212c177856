"""The tokenizers of published models, from the Hub."""

import shutil

import pytest
from transformers import AutoTokenizer, BertTokenizerFast

from seq2onnx.sources.hub import locate, read_json
from seq2onnx.tokenizer import Tokenizer
from tests.support.tokenizer_folders import PLAIN_TEXTS, export_folder

pytestmark = pytest.mark.external


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("google-t5/t5-small", ["tokenizer.json", "tokenizer_config.json"]),
        ("google-t5/t5-small", ["spiece.model", "tokenizer_config.json"]),
        ("facebook/bart-base", ["tokenizer.json"]),
        ("facebook/bart-base", ["vocab.json", "merges.txt"]),
        ("albert/albert-base-v2", ["spiece.model"]),
    ],
)
def test_ids_and_text_equal_transformers(tmp_path, model, names):
    source, folder = locate(model), tmp_path / "checkpoint"
    folder.mkdir()
    for name in names:
        shutil.copyfile(source.fetch(name), folder / name)
    ours = Tokenizer.load(export_folder(folder, **read_json(source, "config.json")))
    theirs = AutoTokenizer.from_pretrained(model)
    texts = [*PLAIN_TEXTS, "The <extra_id_0> is n't <mask> here ."]
    ids = theirs(texts).input_ids
    assert ours.encode(texts) == ids
    assert [ours.decode(row) for row in ids] == theirs.batch_decode(ids, skip_special_tokens=True)


def test_a_chinese_vocab_txt(tmp_path):
    source, folder = locate("google-bert/bert-base-chinese"), tmp_path / "checkpoint"
    folder.mkdir()
    for name in ("vocab.txt", "tokenizer_config.json"):
        shutil.copyfile(source.fetch(name), folder / name)
    ours = Tokenizer.load(export_folder(folder, model_type="bart"))
    theirs = BertTokenizerFast.from_pretrained(folder)
    ids = theirs(texts := [*PLAIN_TEXTS, "北京是[MASK]的首都。"]).input_ids
    assert ours.encode(texts) == ids
    assert [ours.decode(row) for row in ids] == theirs.batch_decode(ids, skip_special_tokens=True)

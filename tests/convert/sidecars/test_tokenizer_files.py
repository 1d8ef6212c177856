import json

import pytest
import tokenizers
from transformers import AutoTokenizer

from seq2onnx.errors import Seq2OnnxWarning
from seq2onnx.tokenizer import Tokenizer
from tests.support.tokenizer_folders import (
    LAYOUTS,
    TEXTS,
    checkpoint_folder,
    export_folder,
    patch_json,
    sources,
)
from tests.support.vocabularies import ENGLISH, write_marian


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("family", LAYOUTS)
@pytest.mark.parametrize("use_fast", [True, False])
def test_transformers_reads_the_export_as_it_reads_the_checkpoint(tmp_path, family, use_fast):
    folder = checkpoint_folder(tmp_path, family)
    before = AutoTokenizer.from_pretrained(folder, use_fast=use_fast)
    after = AutoTokenizer.from_pretrained(export_folder(folder), use_fast=use_fast)
    ids = before(sources(family)).input_ids
    assert type(after) is type(before)
    assert after(sources(family)).input_ids == ids
    assert after.batch_decode(ids, skip_special_tokens=True) == before.batch_decode(
        ids, skip_special_tokens=True
    )
    assert after.pad_token_id == before.pad_token_id


@pytest.mark.parametrize("family", LAYOUTS)
def test_the_same_checkpoint_gives_the_same_bytes(tmp_path, family):
    first, second = (export_folder(checkpoint_folder(tmp_path / name, family)) for name in "ab")
    assert contents(first) == contents(second)


def test_a_checkpoint_without_a_tokenizer_config_gets_one(tmp_path):
    folder = checkpoint_folder(tmp_path, "bart")
    expected = AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        (folder / name).unlink()
    export = export_folder(folder, model_type="bart")
    config = json.loads((export / "tokenizer_config.json").read_text())
    # transformers.js has no default for the first two, and the opposite one for the last.
    assert (config["pad_token"], config["eos_token"], config["clean_up_tokenization_spaces"]) == (
        "<pad>",
        "</s>",
        False,
    )
    assert AutoTokenizer.from_pretrained(export)(TEXTS).input_ids == expected


@pytest.mark.parametrize("class_name", ["T5Tokenizer", "TokenizersBackend"])
def test_a_tokenizer_saved_by_transformers_5_loads_in_4(tmp_path, class_name):
    folder = checkpoint_folder(tmp_path, "t5")
    expected = AutoTokenizer.from_pretrained(folder)(TEXTS)
    for name in ("tokenizer_config.json", "special_tokens_map.json", "spiece.model"):
        (folder / name).unlink()
    patch_json(
        folder / "tokenizer_config.json",
        tokenizer_class=class_name,
        backend="tokenizers",
        is_local=False,
        extra_ids=4,
        extra_special_tokens=[f"<extra_id_{index}>" for index in range(4)],
        eos_token="</s>",
        pad_token="<pad>",
    )
    export = export_folder(folder)
    assert AutoTokenizer.from_pretrained(export)(TEXTS) == expected
    assert Tokenizer.load(export).encode(TEXTS) == expected.input_ids


def test_tokenizer_json_carries_the_configured_source_language(tmp_path):
    folder = checkpoint_folder(tmp_path, "nllb", src_lang="fra_Latn")
    written = tokenizers.Tokenizer.from_file(str(export_folder(folder) / "tokenizer.json"))
    assert written.encode(ENGLISH[0]).ids == AutoTokenizer.from_pretrained(folder)(ENGLISH[0]).input_ids


def test_a_separate_target_vocabulary_is_copied_with_a_warning(tmp_path):
    folder = checkpoint_folder(tmp_path, "marian")
    write_marian(folder, separate_vocabs=True)
    with pytest.warns(Seq2OnnxWarning, match="separate target vocabulary"):
        export = export_folder(folder)
    labels = AutoTokenizer.from_pretrained(folder)(text_target=ENGLISH).input_ids
    assert AutoTokenizer.from_pretrained(export)(text_target=ENGLISH).input_ids == labels
    assert Tokenizer.load(export).encode_targets(ENGLISH) == labels

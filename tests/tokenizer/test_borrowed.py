"""Tokenizers that a family's checkpoints borrow from other models, or change."""

import json
import random

import pytest
import tokenizers
import transformers
from transformers import AutoTokenizer

from seq2onnx.errors import OptionError, TokenizerError
from seq2onnx.tokenizer import Tokenizer
from tests.support.borrowed import albert, barthez, bartpho, bert, plbart, t5, write
from tests.support.tokenizer_folders import PLAIN_TEXTS, checkpoint_folder, export_folder, patch_json
from tests.support.vocabularies import ENGLISH

TEXTS = [*PLAIN_TEXTS, "Café ``ÉTÉ'' ΟΔΟΣ", "45, x45, 1,000", "no such words here", "isn't it ?"]
WITH_SPECIAL = [*TEXTS, "a <mask> b [MASK] c</s>[SEP] d"]


def assert_agree(folder, theirs, texts=WITH_SPECIAL):
    expected, generator = theirs(texts).input_ids, random.Random(0)
    rows = [*expected, *(generator.choices(range(len(theirs)), k=30) for _ in range(20))]
    for ours in map(Tokenizer.load, (folder, export_folder(folder))):
        assert ours.encode(texts) == expected
        for ids in rows:
            streamer, text = ours.streamer(), theirs.decode(ids, skip_special_tokens=True)
            assert ours.decode(ids) == "".join(map(streamer.push, ids)) + streamer.finish() == text


@pytest.mark.parametrize(
    ("make", "config", "fast"),
    [
        (bert, {}, True),
        (bert, {"do_lower_case": False, "tokenize_chinese_chars": False}, True),
        (bert, {"strip_accents": False}, True),
        (albert, {}, True),
        (albert, {"do_lower_case": False, "keep_accents": True}, True),
        (barthez, {}, True),
        (bartpho, {}, False),
        (plbart, {"language_codes": "multi"}, False),
        (plbart, {"src_lang": "__java__"}, False),
        (t5, {"model_type": "word"}, False),
        (t5, {"model_type": "char"}, False),
    ],
)
def test_the_older_files_give_transformers_ids_and_text(tmp_path, make, config, fast):
    folder = make(tmp_path, **config)
    theirs = AutoTokenizer.from_pretrained(folder, use_fast=fast)
    assert_agree(folder, theirs)
    export = export_folder(folder)
    assert AutoTokenizer.from_pretrained(export, use_fast=fast)(TEXTS).input_ids == theirs(TEXTS).input_ids
    written = tokenizers.Tokenizer.from_file(str(export / "tokenizer.json"))
    assert written.encode(ENGLISH[0]).ids == theirs(ENGLISH[0]).input_ids


@pytest.mark.parametrize("make", [bert, albert, barthez, bartpho])
def test_tokens_added_with_the_slow_class(tmp_path, make):
    theirs = AutoTokenizer.from_pretrained(folder := make(tmp_path), use_fast=False)
    theirs.add_tokens(["<row>", "newword"])
    theirs.add_special_tokens({"additional_special_tokens": ["<2EN>"]})
    theirs.save_pretrained(folder)
    texts = [*WITH_SPECIAL, "A <row> b<ROW>c Newword <2EN> d"]
    assert Tokenizer.load(export_folder(folder)).encode(texts) == theirs(texts).input_ids


def test_a_vocab_txt_alone_is_berts_however_it_was_saved(tmp_path):
    expected = AutoTokenizer.from_pretrained(folder := bert(tmp_path))(TEXTS).input_ids
    (folder / "tokenizer_config.json").unlink()
    path = folder / "vocab.txt"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n").rstrip())
    export = export_folder(folder, model_type="bart")
    assert Tokenizer.load(export).encode(TEXTS) == expected
    assert "token_type_ids" not in AutoTokenizer.from_pretrained(export)("a")  # generate() refuses them


@pytest.mark.parametrize(
    "data", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"a\nb\n", b"\xff\xfe["]
)
def test_a_damaged_vocab_txt(tmp_path, data):
    with pytest.raises(TokenizerError, match=r"vocab\.txt cannot be read"):
        export_folder(write(tmp_path, "Bert", {"vocab.txt": data}))


@pytest.mark.parametrize("family", ["bart", "blenderbot", "bert"])
def test_the_configuration_overrules_tokenizer_json(tmp_path, family):
    if family == "bert":
        AutoTokenizer.from_pretrained(folder := bert(tmp_path)).save_pretrained(folder)
    else:
        folder = checkpoint_folder(tmp_path, family)
    before = Tokenizer.load(folder).encode(TEXTS)
    edit = {"do_lower_case": False} if family == "bert" else {"add_prefix_space": family == "bart"}
    patch_json(folder / "tokenizer_config.json", **edit)
    theirs = AutoTokenizer.from_pretrained(folder)
    assert_agree(folder, theirs)
    written = tokenizers.Tokenizer.from_file(str(export_folder(folder) / "tokenizer.json"))
    assert [written.encode(text).ids for text in TEXTS] == theirs(TEXTS).input_ids != before


@pytest.mark.parametrize("is_named", [False, True])
def test_small100_puts_the_targets_code_in_the_source(tmp_path, is_named):
    folder = checkpoint_folder(tmp_path, "m2m100")
    # Its source is M2M100's, had that been told the target language as the source's.
    german, english = (transformers.M2M100Tokenizer.from_pretrained(folder, src_lang=x) for x in ("de", "en"))
    if is_named:
        patch_json(folder / "tokenizer_config.json", tokenizer_class="SMALL100Tokenizer")
    else:
        (folder / "tokenization_small100.py").write_text("raise SystemExit")
    export, texts = export_folder(folder), [*TEXTS, "__init__ is a method"]
    assert not list(export.glob("*.py"))
    for ours in map(Tokenizer.load, (folder, export)):
        assert ours.encode(texts, tgt_lang="de") == german(texts).input_ids
        assert ours.encode(texts) == english(texts).input_ids
        assert ours.encode_targets(texts, "de") == [ids[1:] for ids in german(texts).input_ids]
        assert ours.languages.target_start("de", 2, None) == (2, None)
        with pytest.raises(OptionError, match="nearest codes are de"):
            ours.encode(texts, tgt_lang="deu")
    assert (
        AutoTokenizer.from_pretrained(export)(f"__de__ {ENGLISH[0]}").input_ids
        == german(ENGLISH[0]).input_ids
    )
    assert json.loads((export / "tokenizer_config.json").read_text())["tgt_lang"] == "en"

"""The checks on a target language help, and block no model that Transformers runs."""

import shutil

import pytest
from transformers import AutoTokenizer

import seq2onnx
from seq2onnx.errors import OptionError, Seq2OnnxWarning
from tests.support import tiny
from tests.support.checkpoints import load_reference
from tests.support.copying import copying_model
from tests.support.tokenizer_folders import TARGETS, patch_json
from tests.support.vocabularies import write_marian
from tests.support.warned import warned

TEXT = "The house is small."
SHORT = {"max_new_tokens": 6}


def fine_tune(tmp_path, family):
    """A copy of a checkpoint that has room for added tokens."""
    return shutil.copytree(tiny.checkpoint(family, vocab_size=420), tmp_path / "checkpoint")


def load(checkpoint):
    return seq2onnx.load(seq2onnx.export(checkpoint, checkpoint.with_name("export")))


def transformers_ids(checkpoint, tokenizer, **options):
    inputs = tokenizer(TEXT, return_tensors="pt")
    return load_reference(checkpoint).generate(**inputs, **SHORT, **options)[0, 1:].tolist()


@pytest.mark.parametrize(
    ("family", "option"),
    [
        ("nllb", "forced_bos_token_id"),
        ("mbart50", "forced_bos_token_id"),
        ("mbart", "decoder_start_token_id"),
    ],
)
def test_an_added_language_code_of_any_spelling_works(tmp_path, family, option):
    checkpoint, codes = fine_tune(tmp_path, family), ["zh-min_Latn", "<tyv>", "Plattdüütsch"]
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.add_tokens(codes[:2], special_tokens=True)
    tokenizer.add_tokens(codes[2:])
    tokenizer.save_pretrained(checkpoint)
    model = load(checkpoint)
    for code in codes:
        token = {option: tokenizer.convert_tokens_to_ids(code)}
        expected = transformers_ids(checkpoint, tokenizer, **token)
        for options in ({"tgt_lang": code}, token, {"tgt_lang": code, **token}):
            assert model.generate(TEXT, **SHORT, **options).token_ids == expected
        assert not any("target language" in each for each in warned(model.generate, TEXT, **SHORT, **token))
        with pytest.raises(OptionError, match=f"but {option} is .* Give only one"):
            model.generate(TEXT, tgt_lang=TARGETS[family], **token)
        tokenizer.src_lang = code
        assert model.runner.tokenizer.encode([TEXT], code) == tokenizer([TEXT]).input_ids
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)


def test_an_mbart_for_one_language_needs_no_code():
    checkpoint = tiny.checkpoint("mbart")  # its decoder starts with </s>
    model, tokenizer = (
        seq2onnx.load(tiny.export("mbart", ("fp32",))),
        AutoTokenizer.from_pretrained(checkpoint),
    )
    assert model.generate(TEXT, **SHORT).token_ids == transformers_ids(checkpoint, tokenizer)
    assert warned(model.generate, TEXT, **SHORT) == warned(model.score, TEXT, TEXT) == []


@pytest.mark.parametrize("family", ["mbart50", "m2m100", "nllb", "madlad"])
def test_without_a_target_language_a_model_runs_and_warns(family):
    checkpoint = tiny.checkpoint(family)
    model, tokenizer = (
        seq2onnx.load(tiny.export(family, ("fp32",))),
        AutoTokenizer.from_pretrained(checkpoint),
    )
    with pytest.warns(Seq2OnnxWarning, match=f"Set tgt_lang.*{TARGETS.get(family, '<2de>')}"):
        assert model.generate(TEXT, **SHORT).token_ids == transformers_ids(checkpoint, tokenizer)


def test_untagged_text_for_marian_warns_once_and_lists_the_tags(tmp_path):
    write_marian(tmp_path, tags=(">>fra<<", ">>spa<<", ">>zh-min<<"))
    model = copying_model(tmp_path)
    [message] = warned(model.generate, [TEXT, f">>fra<< {TEXT}", TEXT])
    assert message.endswith(">>fra<<, >>spa<<, >>zh-min<<.")
    with pytest.warns(Seq2OnnxWarning):
        assert model.generate(TEXT).token_ids == AutoTokenizer.from_pretrained(tmp_path)(TEXT).input_ids
    assert warned(model.generate, f">>fra<< {TEXT}") == warned(model.generate, TEXT, tgt_lang="zh-min") == []


def test_a_forced_token_from_the_caller_wins_over_the_saved_language(tmp_path):
    checkpoint = fine_tune(tmp_path, "nllb")
    patch_json(checkpoint / "tokenizer_config.json", tgt_lang="deu_Latn")
    assert load(checkpoint).generate(TEXT, forced_bos_token_id=9, **SHORT).token_ids[0] == 9

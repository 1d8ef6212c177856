import shutil

import pytest
import torch
import transformers
from optimum.onnxruntime import ORTModelForSeq2SeqLM

from seq2onnx.formats.manifest import SUFFIXES
from tests.consumers.optimum_models import load_in_optimum
from tests.consumers.oracle import (
    BART,
    CLOSE_LOGITS,
    FLAN,
    GERMAN,
    PRECISIONS,
    PROMPTS,
    T5,
    TEXTS,
    oracle_for,
    shortfall,
    texts_for,
)
from tests.support.checkpoints import FAMILIES, make_checkpoint

MODES = {"plain": {}, "io_binding": {"use_io_binding": True}, "no_cache": {"use_cache": False}}


def encode(folder, texts, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    return tokenizer(texts, padding=True, return_tensors="pt")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_transformers_ids(family, mode, folder_of, checkpoint_of):
    folder, oracle, texts = folder_of(family), oracle_for(checkpoint_of(family)), texts_for(family)
    model, inputs = load_in_optimum(folder, **MODES[mode]), oracle.encode(texts)
    prefix = torch.tensor([[7, 8, 9], [10, 11, 12], [13, 14, 15]])
    for search in ({}, {"num_beams": 3}, {"decoder_input_ids": prefix}):
        options = {"max_new_tokens": 10, **search}
        assert model.generate(**inputs, **options).tolist() == oracle.ids(texts, **options)


@pytest.mark.parametrize("fast", [True, False], ids=["fast", "slow"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_folders_tokenizer_gives_the_checkpoints_ids(family, fast, folder_of, checkpoint_of):
    texts = texts_for(family)
    ours = encode(folder_of(family), texts, use_fast=fast, padding_side="right")
    theirs = oracle_for(checkpoint_of(family)).encode(texts)
    assert {name: x.tolist() for name, x in ours.items()} == {name: x.tolist() for name, x in theirs.items()}


@pytest.mark.parametrize("precision", PRECISIONS[1:])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_runs_in_the_smaller_precisions(family, precision, folder_of, checkpoint_of):
    folder, oracle, texts = folder_of(family), oracle_for(checkpoint_of(family)), texts_for(family)
    model = load_in_optimum(folder, precision)
    assert model.decoder.path.name == f"decoder_model_merged{SUFFIXES[precision]}.onnx"
    rows = model.generate(**oracle.encode(texts), max_new_tokens=8).tolist()
    for source, ids in zip(oracle.tokenizer(texts)["input_ids"], rows, strict=True):
        assert shortfall(folder, precision, source, oracle.until_end(ids)) < CLOSE_LOGITS


@pytest.mark.parametrize(
    ("precision", "mode"), [*(("int8", mode) for mode in MODES), ("int4", "plain"), ("fp16", "io_binding")]
)
@pytest.mark.external
def test_t5_small_translates_from_a_folder_of_one_precision(precision, mode, folder_of):
    folder = folder_of(T5, precision)
    model, tokenizer = load_in_optimum(folder, **MODES[mode]), oracle_for(T5).tokenizer
    inputs, prefix = encode(folder, PROMPTS), torch.tensor([tokenizer.encode("Wie alt")[:-1]] * 2)
    for search in ({}, {"num_beams": 2}, {"decoder_input_ids": prefix}):
        ids = model.generate(**inputs, max_new_tokens=7, **search)
        assert tokenizer.decode(ids[0], skip_special_tokens=True) == GERMAN


def test_a_decoder_deeper_than_the_encoder_keeps_its_cache(exported, tmp_path):
    oracle = oracle_for(make_checkpoint(tmp_path, "t5", num_layers=1, num_decoder_layers=3))
    model = load_in_optimum(exported(tmp_path), use_io_binding=True)
    # Transformers 4.57 cannot use its own cache with this shape.
    expected = oracle.ids(TEXTS, max_new_tokens=10, num_beams=2, use_cache=False)
    assert model.generate(**oracle.encode(TEXTS), max_new_tokens=10, num_beams=2).tolist() == expected


def test_a_target_vocabulary_of_another_size_works_with_io_binding(exported, tmp_path):
    oracle = oracle_for(make_checkpoint(tmp_path, "marian", share_encoder_decoder_embeddings=False))
    # Transformers 4.57 cannot construct this shape, but it runs once assembled.
    reference, targets = oracle.model, 260
    torch.manual_seed(0)
    reference.config.decoder_vocab_size = targets
    reference.model.decoder.embed_tokens = torch.nn.Embedding(targets, reference.config.d_model)
    reference.final_logits_bias = torch.randn(1, targets)
    reference.tie_weights()
    reference.save_pretrained(tmp_path)
    model = load_in_optimum(exported(tmp_path), use_io_binding=True)
    inputs = {**oracle.encode(TEXTS), "decoder_input_ids": torch.tensor([[7, targets - 1]] * 3)}
    torch.testing.assert_close(model(**inputs).logits, reference(**inputs).logits, atol=1e-3, rtol=0)


@pytest.mark.external
def test_any_encoder_suits_any_decoder(folder_of, tmp_path):
    """In a folder of several precisions without fp32, Optimum takes whichever files it lists first."""
    shutil.copytree(
        folder_of(T5, "int8"), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("enc*")
    )
    for path in folder_of(T5, "fp16").glob("onnx/encoder*"):
        shutil.copy(path, tmp_path / "onnx")
    assert translate(tmp_path) == GERMAN


def test_a_folder_of_several_precisions_without_fp32_needs_no_options(folder_of, checkpoint_of):
    model = ORTModelForSeq2SeqLM.from_pretrained(folder_of("mt5", ["int8", "fp16"]))
    oracle = oracle_for(checkpoint_of("mt5"))
    inputs = {**oracle.encode(TEXTS), "decoder_input_ids": torch.tensor([[0, 7, 8]] * 3)}
    torch.testing.assert_close(model(**inputs).logits, oracle.model(**inputs).logits, atol=0.4, rtol=0)


def test_a_model_saved_again_by_optimum_loads(folder_of, checkpoint_of, tmp_path):
    load_in_optimum(folder_of("mt5")).save_pretrained(tmp_path)
    oracle = oracle_for(checkpoint_of("mt5"))
    ids = load_in_optimum(tmp_path).generate(**oracle.encode(TEXTS), max_new_tokens=10)
    assert ids.tolist() == oracle.ids(TEXTS, max_new_tokens=10)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_works_in_a_pipeline(family, folder_of, checkpoint_of):
    folder, oracle, texts = folder_of(family), oracle_for(checkpoint_of(family)), texts_for(family)
    ours = transformers.pipeline("text2text-generation", load_in_optimum(folder), tokenizer=str(folder))
    options = {"max_new_tokens": 8, "num_beams": 2}
    if family == "t5gemma2":  # only Transformers 5 has it, and 5 lacks this pipeline
        expected = [{"generated_text": text} for text in oracle.texts(texts, **options)]
    else:
        theirs = transformers.pipeline("text2text-generation", oracle.model, tokenizer=oracle.tokenizer)
        expected = theirs(texts, batch_size=3, **options)
    assert ours(texts, batch_size=3, **options) == expected


@pytest.mark.external
def test_a_pipeline_applies_the_checkpoints_task_prefix(folder_of):
    folder = folder_of(T5, "int8")
    pipeline = transformers.pipeline("translation_en_to_de", load_in_optimum(folder), tokenizer=str(folder))
    assert pipeline("How old are you?") == [{"translation_text": GERMAN}]


@pytest.mark.parametrize("name", [T5, FLAN, BART])
def test_real_models_give_transformers_ids(name, folder_of):
    model, inputs = load_in_optimum(folder_of(name)), encode(folder_of(name), PROMPTS)
    for beams in (1, 4):
        options = {"max_new_tokens": 8, "num_beams": beams}
        assert model.generate(**inputs, **options).tolist() == oracle_for(name).ids(PROMPTS, **options)


def translate(folder):
    ids = load_in_optimum(folder).generate(**encode(folder, PROMPTS[:1]))
    return oracle_for(T5).tokenizer.decode(ids[0], skip_special_tokens=True)

import re

import pytest
from transformers import AutoTokenizer

from tests.consumers.javascript import DTYPES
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
from tests.support import classifiers
from tests.support.checkpoints import FAMILIES, make_checkpoint
from tests.support.vocabularies import OTHERS, write_marian

in_node = pytest.mark.parametrize("js", ["node-v4", "node-v3"], indirect=True)
everywhere = pytest.mark.parametrize(
    "js", ["node-v4", "node-v3", "chromium-v4", "chromium-v3"], indirect=True
)
wrong_on_old_webgpu = pytest.mark.xfail(
    reason="docs/transformers-js.md warns that int8 is wrong on release 3's WebGPU.",
    raises=AssertionError,
    strict=True,
)


def assert_matches_transformers(js, folder, oracle, texts, load=None, **options):
    alone, batch = js.generate(folder, [texts[:1], texts], load=load, **options)
    assert batch["sources"] == oracle.encode(texts)["input_ids"].tolist()
    # In transformers.js, a row that has ended keeps generating until the whole batch has.
    expected = list(map(oracle.until_end, oracle.ids(texts, **options)))
    assert list(map(oracle.until_end, batch["ids"])) == expected
    assert alone["ids"] == expected[:1]
    # transformers.js marks the bytes that are not UTF-8. ByT5's own tokenizer drops them, and byte fallback
    # marks the valid bytes beside them too.
    (text,), (expected_text,) = alone["texts"], oracle.texts(texts[:1], **options)
    pattern = ".?".join(map(re.escape, expected_text.split("\ufffd")))
    assert re.fullmatch(pattern, text.replace("\ufffd", ""), re.DOTALL), (text, expected_text)


@everywhere
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_transformers_ids_and_text(js, family, folder_of, checkpoint_of):
    oracle = oracle_for(checkpoint_of(family))
    assert_matches_transformers(js, folder_of(family), oracle, texts_for(family), max_new_tokens=12)


@in_node
@pytest.mark.parametrize("family", FAMILIES)
def test_other_scripts_and_odd_spaces_give_transformers_input_ids(js, family, folder_of, checkpoint_of):
    texts = [*OTHERS, "Two  spaces, a\ttab and a\nnew line", "Ｗｉｄｅ ﬁ 😀", " Around "]
    if family == "marian":  # whose vocabulary also has the target's characters; see docs/transformers-js.md
        texts = texts[len(OTHERS) :]
    (batch,) = js.generate(folder_of(family), [texts], max_new_tokens=1)
    assert batch["sources"] == oracle_for(checkpoint_of(family)).encode(texts)["input_ids"].tolist()


@in_node
def test_a_multilingual_marian_model_takes_its_tag_and_its_banned_tokens(js, exported, tmp_path):
    size = write_marian(tmp_path, tags=[">>deu<<", ">>fra<<"])
    make_checkpoint(
        tmp_path, "marian", vocab_size=size, pad_token_id=size - 1, decoder_start_token_id=size - 1
    )
    write_marian(tmp_path, tags=[">>deu<<", ">>fra<<"])
    oracle, texts = oracle_for(tmp_path), [f">>fra<< {text}" for text in TEXTS]
    oracle.model.generation_config.bad_words_ids = [[oracle.ids(texts, max_new_tokens=2)[0][1]], [size - 1]]
    oracle.model.generation_config.save_pretrained(tmp_path)
    assert_matches_transformers(js, exported(tmp_path), oracle, texts, max_new_tokens=12)
    assert AutoTokenizer.from_pretrained(exported(tmp_path))(texts) == oracle.tokenizer(texts)


@everywhere
@pytest.mark.parametrize("precision", PRECISIONS[1:])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_runs_in_the_smaller_precisions(js, family, precision, folder_of, checkpoint_of):
    folder, oracle, texts = folder_of(family), oracle_for(checkpoint_of(family)), texts_for(family)
    (batch,) = js.generate(folder, [texts], load={"dtype": DTYPES[precision]}, max_new_tokens=8)
    for source, ids in zip(oracle.tokenizer(texts)["input_ids"], batch["ids"], strict=True):
        assert shortfall(folder, precision, source, oracle.until_end(ids)) < CLOSE_LOGITS


@everywhere
@pytest.mark.parametrize("precision", PRECISIONS[1:])
def test_t5_small_translates_with_no_options_from_a_folder_of_one_precision(js, precision, folder_of):
    (result,) = js.generate(folder_of(T5, precision), [PROMPTS[:1]])
    assert result["texts"] == [GERMAN]


@pytest.mark.parametrize(
    ("js", "name"),
    [
        ("node-v3", T5),
        ("chromium-v4", T5),
        ("node-v4", FLAN),
        ("chromium-v3", FLAN),
        ("node-v3", BART),
        ("chromium-v4", BART),
    ],
    indirect=["js"],
)
def test_real_models_give_transformers_greedy_output(js, name, folder_of):
    assert_matches_transformers(js, folder_of(name), oracle_for(name), PROMPTS, max_new_tokens=8, num_beams=1)


@pytest.mark.parametrize(
    ("js", "family", "precision"),
    [
        ("chromium-v4", "mt5", "fp32"),
        ("chromium-v4", "mt5", "int8"),
        ("chromium-v4", "bart", "int4"),
        ("chromium-v3", "mt5", "fp32"),
        pytest.param("chromium-v3", "mt5", "int8", marks=wrong_on_old_webgpu),
        ("chromium-v3", "bart", "int4"),
    ],
    indirect=["js"],
)
def test_webgpu(js, family, precision, folder_of, checkpoint_of):
    """On the software adapter, which has no fp16 and takes seconds to compile a model's shaders."""
    folder, oracle = folder_of(family), oracle_for(checkpoint_of(family))
    load = {"device": "webgpu", "dtype": DTYPES[precision]}
    (batch,) = js.generate(folder, [TEXTS], load=load, max_new_tokens=3)
    for source, ids in zip(oracle.tokenizer(TEXTS)["input_ids"], batch["ids"], strict=True):
        limit = 1e-4 if precision == "fp32" else CLOSE_LOGITS
        assert shortfall(folder, precision, source, oracle.until_end(ids)) < limit


@in_node
@pytest.mark.parametrize(
    ("family", "precision", "error"),
    [("bart", "fp32", 1e-4), ("bart", "int8", 0.05), ("mbart", "fp32", 1e-4)],
)
def test_a_classifier_gives_zero_shot_labels(js, family, precision, error):
    text, labels = "The cat sat on the mat.", ["sport", "the weather", "cats"]
    found = js.classify(classifiers.export(family, precisions=(precision,)), text, labels)
    expected = classifiers.reference("zero-shot-classification", family)(text, labels)
    found, expected = (dict(zip(each["labels"], each["scores"], strict=True)) for each in (found, expected))
    assert found == pytest.approx(expected, abs=error)

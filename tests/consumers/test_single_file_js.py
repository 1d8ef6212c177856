"""model.onnx in onnxruntime-node and onnxruntime-web."""

import pytest

from tests.consumers.oracle import GERMAN, PRECISIONS, PROMPTS, T5, oracle_for, texts_for
from tests.support.checkpoints import FAMILIES

pytestmark = pytest.mark.parametrize("js", ["node-ort", "chromium-ort"], indirect=True)
REQUIRED = {"single_file": True, "required_inputs": True}


def feed_for(oracle, texts, **inputs):
    no_prefix = [[] for _ in texts]
    empty = {"decoder_input_ids": no_prefix, "decoder_attention_mask": no_prefix, "num_beams": []}
    return {**oracle.tokenizer(texts, padding=True), **empty, **inputs}


@pytest.mark.parametrize("name", [T5, *FAMILIES])
def test_greedy_and_four_beams_give_transformers_ids(js, name, folder_of, checkpoint_of):
    oracle, texts = oracle_for(checkpoint_of(name)), texts_for(name)
    feeds = [feed_for(oracle, texts, max_new_tokens=[12], num_beams=[beams]) for beams in (1, 4)]
    expected = [oracle.ids(texts, max_new_tokens=12, num_beams=beams) for beams in (1, 4)]
    assert js.run_graph(folder_of(name, "fp32", **REQUIRED), feeds) == expected


def test_optional_inputs_take_the_defaults_given_at_export(js, folder_of, checkpoint_of):
    oracle, texts, defaults = (
        oracle_for(checkpoint_of("t5")),
        texts_for("t5"),
        {"num_beams": 4, "max_new_tokens": 9},
    )
    folder = folder_of("t5", "fp32", single_file=True, **defaults)
    assert js.run_graph(folder, [dict(oracle.tokenizer(texts, padding=True))]) == [
        oracle.ids(texts, **defaults)
    ]


@pytest.mark.parametrize("precision", PRECISIONS[1:])
def test_t5_small_translates_in_the_smaller_precisions(js, precision, folder_of):
    oracle = oracle_for(T5)
    feed = feed_for(oracle, PROMPTS[:1], max_new_tokens=[], num_beams=[4])
    (sequences,) = js.run_graph(folder_of(T5, precision, **REQUIRED), [feed])
    assert oracle.tokenizer.batch_decode(sequences, skip_special_tokens=True) == [GERMAN]

"""Every runnable kind against Transformers."""

import warnings
from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import seq2onnx
from seq2onnx.errors import InputError, Seq2OnnxWarning
from tests.support import other_exports as made
from tests.support.checkpoints import load_reference

SOURCES = [np.random.default_rng(length).integers(5, 60, length).tolist() for length in (7, 1, 19, 7, 3, 12)]
# The model, how its export is made, and the kind that it must be taken for.
KINDS = {
    "merged": ("t5", (made.optimum, "cached"), "merged"),
    "merged BART": ("bart", (made.optimum, "cached"), "merged"),
    "merged Marian": ("marian", (made.optimum, "cached"), "merged"),
    "split": ("t5", (made.split,), "split"),
    "split BART": ("bart", (made.split,), "split"),
    "optimized": ("madlad", (made.optimum, "optimized"), "merged"),
    "cacheless": ("t5", (made.optimum, "cacheless"), "cacheless"),
    "renamed to merged": ("t5", (made.renamed_to_merged,), "cacheless"),
    "transformers.js": ("t5", (made.for_transformers_js,), "merged"),
    "external data": ("t5", (made.with_external_data,), "merged"),
    "monolith": ("t5", (made.optimum, "monolith"), "monolith"),
    "frozen": ("t5", (made.frozen,), "frozen monolith"),
    "unmasked": ("t5", (made.unmasked,), "frozen monolith"),
    "headless M2M100": ("m2m100", (made.optimum, "cached-headless"), "headless merged"),
    "headless": ("t5", (made.optimum, "headless"), "headless monolith"),
    "headless BART": ("bart", (made.optimum, "headless"), "headless monolith"),
    "headless with a cache": ("t5", (made.optimum, "cached-headless"), "headless merged"),
    "fastT5": ("t5", (made.fast_t5,), "fastT5"),
}
ENGINES = ["merged", "split BART", "cacheless", "frozen", "fastT5"]


@cache
def loaded(kind):
    name, (build, *arguments), _ = KINDS[kind]
    # fastT5 writes no settings, and a headless export no generation_config.json with its target language.
    supplier = made.checkpoint(name) if kind in ("fastT5", "headless M2M100") else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Seq2OnnxWarning)
        return seq2onnx.load(build(name, *arguments), threads=1, tokenizer=supplier)


@cache
def reference(name):
    return load_reference(made.checkpoint(name))


@cache
def expected(name, **options):
    outputs = (reference(name).generate(torch.tensor([ids]), **options) for ids in SOURCES)
    return [output[0, 1:].tolist() for output in outputs]


def generated(model, **options):
    return [result.token_ids for result in model.generate(SOURCES, **options)]


def log_probabilities(name, source, target):
    logits = reference(name)(torch.tensor([source]), labels=torch.tensor([target])).logits[0].detach()
    return logits.log_softmax(-1)[range(len(target)), target].numpy()


@pytest.mark.parametrize("kind", KINDS)
def test_a_padded_batch_gives_transformers_ids_greedy_and_with_beams(kind):
    name, _, recognised = KINDS[kind]
    assert loaded(kind).runner.engine.plan.kind == recognised
    for options in ({"max_new_tokens": 14}, {"max_new_tokens": 14, "num_beams": 3}):
        assert generated(loaded(kind), **options) == expected(name, **options)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "optimized"])
def test_scores_are_transformers_log_probabilities(kind):
    """A wrong output scale would leave greedy ids unchanged. The longest target takes several steps."""
    targets = [np.random.default_rng(n).integers(5, 60, n).tolist() for n in (3, 1, 150, 9, 4, 2)]
    for source, target, found in zip(SOURCES, targets, loaded(kind).score(SOURCES, targets), strict=True):
        np.testing.assert_allclose(
            found.token_logprobs, log_probabilities(KINDS[kind][0], source, target), atol=2e-4
        )


@pytest.mark.parametrize("kind", ENGINES)
def test_drafted_tokens_are_rewound(kind):
    name = KINDS[kind][0]
    options = {"max_new_tokens": 30, "min_new_tokens": 30}
    for source, ids in zip(SOURCES[:3], expected(name, **options), strict=False):
        assert loaded(kind).generate(source, prompt_lookup_num_tokens=4, **options).token_ids == ids


@pytest.mark.parametrize("kind", ENGINES)
def test_a_target_prefix_is_continued_with_beams(kind):
    model, name = loaded(kind), KINDS[kind][0]
    start = [model.defaults.decoder_start_token_id, *model.runner.tokenizer.encode_prefix("the house is")]
    options = {"num_beams": 2, "max_new_tokens": 8}
    wanted = reference(name).generate(
        torch.tensor(SOURCES[:1]), decoder_input_ids=torch.tensor([start]), **options
    )
    assert len(start) > 2
    assert (
        model.generate(SOURCES[0], target_prefix="the house is", **options).token_ids
        == wanted[0, 1:].tolist()
    )


def test_sampling_and_streaming_do_not_depend_on_the_kind():
    options = {"do_sample": True, "seed": 3, "max_new_tokens": 10, "num_return_sequences": 3}
    samples = [
        [h.token_ids for h in loaded(k).generate("the house", **options).hypotheses]
        for k in ("merged", "monolith", "fastT5")
    ]
    assert samples[0] == samples[1] == samples[2]
    assert len(set(map(tuple, samples[0]))) == 3
    options = {"min_new_tokens": 6, "max_new_tokens": 6}
    with pytest.warns(Seq2OnnxWarning, match="cut at the length limit"):
        assert (
            "".join(loaded("split").stream("a house", **options))
            == loaded("split").generate("a house", **options).text
        )


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.1), ("fp16", 0.01)])
def test_a_reduced_precision_is_picked_and_stays_close(precision, tolerance):
    model = seq2onnx.load(made.for_transformers_js("t5"), precision, threads=1)
    assert {graph.precision for graph in model.runner.engine.plan.graphs} == {precision}
    targets = expected("t5", max_new_tokens=14)
    wanted = [log_probabilities("t5", *pair) for pair in zip(SOURCES, targets, strict=True)]
    found = [score.token_logprobs for score in model.score(SOURCES, targets)]
    assert 0 < np.abs(np.concatenate(found) - np.concatenate(wanted)).mean() < tolerance


def test_a_quantized_export_gives_the_ids_that_optimum_gets_from_it():
    """Rounding moves a random model off Transformers' ids, so its loop runs over the same graphs here."""
    from optimum.onnxruntime import ORTModelForSeq2SeqLM

    folder = made.quantized("t5", "avx2")
    theirs = ORTModelForSeq2SeqLM.from_pretrained(folder, use_merged=False)
    ours = seq2onnx.load(folder / "decoder_model_quantized.onnx", threads=1)
    for source in SOURCES:
        for options in ({"max_new_tokens": 10}, {"max_new_tokens": 10, "num_beams": 3}):
            wanted = theirs.generate(torch.tensor([source]), **options)[0, 1:].tolist()
            assert ours.generate(source, **options).token_ids == wanted


def test_input_past_the_graphs_limits_is_refused():
    model = loaded("merged BART")
    with pytest.raises(InputError, match="300"):
        model.generate([5] * 301)
    with pytest.raises(InputError, match="vocabulary"):
        model.generate([reference("bart").config.vocab_size])


@pytest.mark.external
def test_optimums_flan_t5_export_runs_although_optimum_fails_on_it():
    from optimum.onnxruntime import ORTModelForSeq2SeqLM

    folder = made.optimum(made.FLAN, "cached")
    texts = [
        "translate English to German: How old are you?",
        "Answer yes or no: is the sky blue on a clear day?",
    ]
    tokenizer, original, model = (
        AutoTokenizer.from_pretrained(made.FLAN),
        load_reference(made.FLAN),
        seq2onnx.load(folder, threads=1),
    )
    for options in ({"max_new_tokens": 12}, {"max_new_tokens": 12, "num_beams": 3}):
        wanted = [
            original.generate(**tokenizer(text, return_tensors="pt"), **options)[0, 1:].tolist()
            for text in texts
        ]
        assert [result.token_ids for result in model.generate(texts, **options)] == wanted
    del model, original
    with pytest.raises(Exception, match="Got: 85 Expected: 64"):
        ORTModelForSeq2SeqLM.from_pretrained(folder).generate(**tokenizer(texts[0], return_tensors="pt"))

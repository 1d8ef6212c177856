"""`Model.classify` gives Transformers' probabilities, from generative models and classification heads."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers

import seq2onnx
from seq2onnx.errors import CheckError, CheckpointError, InputError, OptionError, TokenizerError
from seq2onnx.formats.manifest import PRECISIONS
from seq2onnx.runtime.native.classifier import NativeClassifier
from tests.support import classifiers, tiny
from tests.support.checkpoints import load_reference
from tests.support.classifiers import MOODS, NLI

TEXTS = ["The cat sat on the mat.", "Rain", "It ends </s> and then it goes on for rather a long time.", "No."]
LABELS = ["sport", "the weather", "cats and other animals"]
ENGINES = ["native", "onnxruntime"]
ZERO_SHOT = "zero-shot-classification"


def assert_same(found, expected, tolerance=1e-4):
    assert list(found) == list(expected)
    assert found == pytest.approx(expected, abs=tolerance)


def zero_shot(text, labels, family="bart", names=NLI, **arguments):
    result = classifiers.reference(ZERO_SHOT, family, names)(text, labels, **arguments)
    return dict(zip(result["labels"], result["scores"], strict=True))


@pytest.fixture(scope="module")
def nli():
    return seq2onnx.load(classifiers.export())


@pytest.fixture(scope="module")
def t5():
    return seq2onnx.load(tiny.export("t5"))


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_generative_model_scores_the_labels_as_outputs(family):
    reference = load_reference(tiny.checkpoint(family))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.checkpoint(family))
    labels = ["a", "b", "at"]
    results = seq2onnx.load(tiny.export(family)).classify(TEXTS, labels, prefix="so: ")
    for text, found in zip(TEXTS, results, strict=True):
        batches = [tokenizer(f"so: {text}", text_target=label, return_tensors="pt") for label in labels]
        with torch.no_grad():
            scores = torch.stack([-reference(**each).loss * each["labels"].numel() for each in batches])
        expected = sorted(zip(labels, scores.softmax(0).tolist(), strict=True), key=lambda each: -each[1])
        assert_same(found, dict(expected))


def test_the_recipe_for_monot5_gives_its_softmax_over_two_logits(t5):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.checkpoint("t5"))
    ids = [tokenizer(word).input_ids[0] for word in ("the", "a")]
    assert ids[0] != ids[1]
    inputs = tokenizer(TEXTS[0], return_tensors="pt")
    logits = load_reference(tiny.checkpoint("t5"))(**inputs, decoder_input_ids=torch.tensor([[0]])).logits
    true, false = (each.token_logprobs[0] for each in t5.score(TEXTS[0], ["the", "a"]))
    assert 1 / (1 + math.exp(false - true)) == pytest.approx(logits[0, 0, ids].softmax(0)[0].item(), abs=1e-4)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("family", ["bart", "mbart", "mbart50"])
def test_an_nli_head_gives_zero_shot_labels(family, engine, recwarn):
    model = seq2onnx.load(classifiers.export(family), engine=engine)
    assert model.engine == engine
    for arguments in {}, {"multi_label": True, "hypothesis_template": "It is about {}, I think"}:
        recwarn.clear()
        results = model.classify(TEXTS, LABELS, **arguments)
        assert not recwarn
        for text, found in zip(TEXTS, results, strict=True):
            assert_same(found, zero_shot(text, LABELS, family, **arguments))


def test_a_lone_label_is_weighed_against_its_contradiction():
    names = ("ENTAILMENT", "not_entailment")
    model = seq2onnx.load(classifiers.export(labels=names))
    assert_same(model.classify(TEXTS[0], ["sport"]), zero_shot(TEXTS[0], ["sport"], names=names))


def test_many_texts_run_in_several_batches_and_keep_their_order(nli):
    texts = [TEXTS[index % 2] * (1 + index % 5) for index in range(60)]
    for text, found in list(zip(texts, nli.classify(texts, LABELS), strict=True))[::7]:
        assert_same(found, nli.classify(text, LABELS))


@pytest.mark.parametrize(
    ("labels", "config"),
    [
        (MOODS, {}),
        (MOODS, {"problem_type": "multi_label_classification"}),
        (("score",), {"problem_type": "regression"}),
    ],
)
def test_any_other_head_gives_its_own_labels(labels, config):
    model = seq2onnx.load(classifiers.export(labels=labels, **config))
    expected = classifiers.reference("text-classification", labels=labels, **config)(TEXTS, top_k=None)
    for found, rows in zip(model.classify(TEXTS), expected, strict=True):
        assert_same(found, {row["label"]: row["score"] for row in rows})
    with pytest.raises(OptionError, match=f"its own labels .{labels[0]}"):
        model.classify(TEXTS, LABELS)


@pytest.mark.parametrize(("precision", "mean_error"), [("fp16", 0.002), ("int8", 0.02), ("int4", 0.15)])
def test_each_precision_stays_close_on_both_engines(precision, mean_error):
    def table(results):
        return np.array([[result[label] for label in LABELS] for result in results])

    folder = classifiers.export(precisions=PRECISIONS)
    models = [seq2onnx.load(folder, precision, engine=engine) for engine in ENGINES]
    native, graph = (table(model.classify(TEXTS, LABELS, multi_label=True)) for model in models)
    expected = table(zero_shot(text, LABELS, multi_label=True) for text in TEXTS)
    assert abs(native - expected).mean() < mean_error
    assert abs(native - graph).mean() < min(mean_error, 0.02)


@pytest.mark.parametrize("family", ["bart", "mbart"])
def test_optimum_runs_the_export_on_padded_pairs(family):
    from optimum.onnxruntime import ORTModelForSequenceClassification

    folder, texts = classifiers.export(family), [TEXTS[0], TEXTS[1]]
    ours = transformers.AutoTokenizer.from_pretrained(folder)(
        texts, LABELS[:2], padding=True, return_tensors="pt"
    )
    reference = classifiers.reference(ZERO_SHOT, family)
    expected = reference.model(**reference.tokenizer(texts, LABELS[:2], padding=True, return_tensors="pt"))
    found = ORTModelForSequenceClassification.from_pretrained(folder)(**ours)
    np.testing.assert_allclose(found.logits, expected.logits.detach(), atol=1e-4)


def test_the_cards_snippets_run(capsys):
    folder = classifiers.export(precisions=("int8",))
    snippets = [part.split("```")[0] for part in (folder / "README.md").read_text().split("```python")[1:]]
    for snippet in snippets:
        exec(snippet.replace('"./path/to/this/folder"', repr(str(folder))), {})
    ours, optimum = capsys.readouterr().out.splitlines()
    assert "'housing': 0." in ours and optimum.startswith("tensor([[")


def test_a_tokenizer_without_tokenizer_json_joins_pairs_as_transformers_does(tmp_path):
    source = shutil.copytree(classifiers.checkpoint(), tmp_path / "source")
    (source / "tokenizer.json").unlink()
    folder = seq2onnx.export(source, tmp_path / "out", check=False)
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (folder, source))
    assert ours("a", "b").input_ids == theirs("a", "b").input_ids


def test_a_blank_or_missing_text_has_no_labels(nli, t5):
    for model in nli, t5:
        results = model.classify(["", None, "a cat", math.nan, " "], ["a", "b"])
        assert [len(result) for result in results] == [0, 0, 2, 0, 0]
        assert model.classify([], ["a", "b"]) == []


def test_a_long_text_is_refused_unless_it_may_be_cut(nli):
    pipeline = transformers.pipeline(ZERO_SHOT, model=str(classifiers.checkpoint()), device="cpu")
    pipeline.tokenizer.model_max_length = 300
    fits_alone = " a" * 295
    for text in fits_alone, TEXTS[0] * 100:
        with pytest.raises(InputError, match=r"At index 1: .*truncation"):
            nli.classify(["a", text], LABELS)
        expected = pipeline(text, LABELS)
        assert_same(
            nli.classify(text, LABELS, truncation=True),
            dict(zip(expected["labels"], expected["scores"], strict=True)),
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "no labels"),
        ({"labels": []}, "no labels"),
        ({"labels": "a,b"}, "list of strings"),
        ({"labels": ["a", 3]}, "labels has 3"),
        ({"labels": ["a", " "]}, "some text"),
        ({"labels": ["a", "b", "a"]}, "label 'a' is given twice"),
        ({"labels": ["a", "b</s>"]}, "label 'b</s>' holds the end token"),
        ({"labels": ["a"], "num_beams": 2}, "does not use num_beams"),
        ({"labels": ["a"], "multi_label": "no"}, "True or False"),
    ],
)
def test_bad_arguments_are_named(nli, t5, arguments, message):
    for model in nli, t5:
        with pytest.raises(OptionError, match=message):
            model.classify(TEXTS, **arguments)


def test_labels_that_the_vocabulary_cannot_spell_or_tell_apart_are_refused(t5):
    for model in t5, seq2onnx.load(classifiers.export("mbart")):
        with pytest.raises(OptionError, match="cannot spell '\u2603' in the label 'a\u2603'"):
            model.classify(TEXTS, ["a", "a\u2603"])
        with pytest.raises(OptionError, match="'a b' and 'a  b' are the same to the model"):
            model.classify(TEXTS, ["a b", "a  b"])


def test_what_does_not_suit_the_model_is_refused(nli, t5):
    with pytest.raises(OptionError, match=r"'It is', with no \{\} for the label"):
        nli.classify(TEXTS, LABELS, hypothesis_template="It is")
    with pytest.raises(OptionError, match="hypothesis fills"):
        nli.classify(TEXTS, ["a", " b" * 300], truncation=True)
    with pytest.raises(InputError, match="not token ids"):
        nli.classify([5, 6], LABELS)
    with pytest.raises(OptionError, match="need a model with an NLI head"):
        t5.classify(TEXTS, LABELS, multi_label=True)
    for call in nli.generate, nli.stream, lambda text: nli.score(text, text):
        with pytest.raises(OptionError, match="generates no text"):
            call("a")


@pytest.mark.parametrize("choice", [{"single_file": True}, {"trim_to_scripts": "Latin"}])
def test_an_export_refuses_what_only_generation_has(tmp_path, choice):
    with pytest.raises(OptionError, match="A classifier is exported as one graph"):
        seq2onnx.export(classifiers.checkpoint(), tmp_path / "out", **choice)


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        ({"eos_token_id": 9}, TokenizerError, "reads the end token, 9"),
        ({"id2label": {"0": "a", "2": "b"}}, CheckpointError, "id2label"),
        ({"id2label": {"0": "a", "1": "b"}}, CheckpointError, "out_proj.weight: has shape"),
    ],
)
def test_a_config_that_does_not_suit_the_head_is_refused(tmp_path, edit, error, message):
    path = shutil.copytree(classifiers.checkpoint(), tmp_path / "source") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(error, match=message):
        seq2onnx.export(path.parent, tmp_path / "out")


@pytest.mark.parametrize("labels", [NLI, ("score",)])
def test_the_self_check_finds_a_wrong_engine(tmp_path, monkeypatch, labels):
    classify = NativeClassifier.classify
    monkeypatch.setattr(NativeClassifier, "classify", lambda *arguments: classify(*arguments) * 1.1)
    with pytest.raises(CheckError, match="native kernels differ from the checkpoint"):
        seq2onnx.export(classifiers.checkpoint(labels=labels), tmp_path / "out")


@pytest.mark.external
def test_a_published_model_tells_praise_from_blame(exported):
    model, labels = seq2onnx.load(exported("google-t5/t5-small", precision="int8")), ["positive", "negative"]
    results = model.classify(["A wonderful film.", "A dull mess."], labels, prefix="sst2 sentence: ")
    assert [result[label] > 0.9 for result, label in zip(results, labels, strict=True)] == [True, True]

"""The classification pipelines return what Transformers' do."""

import pytest

import seq2onnx
from seq2onnx.errors import InputError, OptionError, Seq2OnnxWarning
from tests.support import classifiers, tiny
from tests.support.classifiers import MOODS

ZERO_SHOT, TEXT = "zero-shot-classification", "text-classification"
TEXTS = ["The cat sat on the mat.", "Rain"]
LABELS = ["sport", "the weather", "cats"]
PAIR = {"text": TEXTS[0], "text_pair": TEXTS[1]}


def approximately(value):
    if isinstance(value, dict):
        return {key: approximately(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(approximately, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


@pytest.mark.parametrize(
    ("inputs", "arguments"),
    [
        (TEXTS[0], {"candidate_labels": LABELS}),
        (TEXTS[:1], {"candidate_labels": "sport, cats"}),
        (TEXTS, {"candidate_labels": LABELS, "multi_label": True, "batch_size": 4}),
        (TEXTS, {"candidate_labels": ["cats"], "hypothesis_template": "It is {}"}),
    ],
)
def test_zero_shot(inputs, arguments):
    expected = approximately(classifiers.reference(ZERO_SHOT)(inputs, **arguments))
    assert seq2onnx.pipeline(ZERO_SHOT, model=classifiers.export())(inputs, **arguments) == expected
    assert seq2onnx.pipeline(ZERO_SHOT, model=classifiers.export(), **arguments)(inputs) == expected


def test_zero_shot_takes_an_iterator_and_a_model_in_memory():
    theirs = classifiers.reference(ZERO_SHOT)
    ours = seq2onnx.pipeline(ZERO_SHOT, model=theirs.model, tokenizer=theirs.tokenizer)
    results = ours((text for text in TEXTS), LABELS)
    assert [next(results), *results] == approximately(theirs(TEXTS, LABELS))
    assert ours.model.config.id2label == theirs.model.config.id2label


def test_zero_shot_cuts_a_long_text_and_says_so():
    ours = seq2onnx.pipeline(ZERO_SHOT, model=classifiers.export())
    with pytest.warns(Seq2OnnxWarning, match="1 of 2 texts had to be cut"):
        results = ours(["a " * 400, "a"], LABELS)
    expected = ours.model.model.classify("a " * 400, LABELS, truncation=True)
    assert results[0]["scores"] == pytest.approx(list(expected.values()), abs=1e-5)


@pytest.mark.parametrize(
    "inputs", [TEXTS[0], [*TEXTS, ""], PAIR, [PAIR]], ids=["text", "list", "pair", "pairs"]
)
@pytest.mark.filterwarnings("ignore:`return_all_scores`")
def test_text_classification(inputs):
    ours = seq2onnx.pipeline(TEXT, model=classifiers.export(labels=MOODS))
    for arguments in [
        {},
        {"top_k": 1},
        {"top_k": None, "function_to_apply": "none"},
        {"return_all_scores": True, "function_to_apply": "sigmoid"},
    ]:
        assert ours(inputs, **arguments) == approximately(
            classifiers.reference(TEXT, labels=MOODS)(inputs, **arguments)
        )


def test_text_classification_with_defaults_and_truncation():
    import transformers

    arguments = {"top_k": 2, "truncation": True, "max_length": 6}
    theirs = transformers.pipeline(TEXT, model=str(classifiers.checkpoint()), device="cpu", **arguments)
    ours = seq2onnx.pipeline("sentiment-analysis", model=classifiers.export(), **arguments)
    assert ours(TEXTS[0]) == approximately(theirs(TEXTS[0]))
    with pytest.raises(InputError, match="truncation"):
        ours("a " * 400, truncation=False)


def test_a_model_or_an_argument_that_does_not_fit_is_refused():
    with pytest.raises(OptionError, match="needs a classification head"):
        seq2onnx.pipeline(ZERO_SHOT, model=tiny.export("bart"))
    with pytest.raises(OptionError, match="generates no text"):
        seq2onnx.pipeline("summarization", model=classifiers.export())("a")
    with pytest.raises(OptionError, match="none is entailment"):
        seq2onnx.pipeline(ZERO_SHOT, model=classifiers.export(labels=MOODS))("a", LABELS)
    for arguments in {"num_beams": 2}, {"top_k": 0}, {"function_to_apply": "relu"}:
        with pytest.raises(OptionError, match=next(iter(arguments))):
            seq2onnx.pipeline(TEXT, model=classifiers.export())("a", **arguments)


def test_a_token_that_the_model_lacks_is_refused_in_a_second_text():
    ours = seq2onnx.pipeline(TEXT, model=classifiers.export())
    ours.tokenizer.add_tokens(["zebra"])
    with pytest.raises(InputError, match="'a zebra' holds a token that the model lacks"):
        ours({"text": "a", "text_pair": "a zebra"})

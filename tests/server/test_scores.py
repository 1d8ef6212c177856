import json

import pytest

import seq2onnx
from tests.support import classifiers
from tests.support.workloads import sentences


def score(server, **fields):
    status, body = server.call(fields, "/v1/score")
    return status, json.loads(body)


@pytest.mark.parametrize(
    "sources, targets, options",
    [
        (["the house"], ["a tree"], {"prefix": "say: "}),
        ([[5, 9, 1]], [[7, 8, 1]], {}),
        # Enough for several turns, which are scored out of order.
        ([text * 8 for text in sentences(100)], sentences(100, seed=1), {}),
    ],
    ids=["text", "ids", "many"],
)
def test_the_scores_are_those_of_the_model(server, model, sources, targets, options):
    expected = model.score(sources, targets, **options)
    _, reply = score(server, sources=sources, targets=targets, **options)
    for index, (given, wanted) in enumerate(zip(reply["data"], expected, strict=True)):
        assert (given["index"], given["token_ids"]) == (index, wanted.token_ids)
        assert given["token_logprobs"] == pytest.approx(wanted.token_logprobs, abs=1e-4)
        assert given["score"] == pytest.approx(wanted.score, abs=1e-3)


def test_a_lone_source_or_target_is_paired_with_each_of_the_others(server, model):
    texts = sentences(3)
    for fields, pairs in [
        ({"sources": "a", "targets": texts}, (["a"] * 3, texts)),
        ({"sources": texts, "targets": "a"}, (texts, ["a"] * 3)),
    ]:
        scores = [each["score"] for each in score(server, **fields)[1]["data"]]
        assert scores == pytest.approx([each.score for each in model.score(*pairs)], abs=1e-3)


def test_source_ids_get_the_end_token_and_warnings_go_to_the_client(server):
    assert score(server, sources=[5, 9], targets=[7]) == score(server, sources=[5, 9, 1], targets=[7])
    assert score(server, sources=[5, 9], targets=[7])[1]["usage"]["total_tokens"] == 4
    assert "'☃'" in score(server, sources="a", targets="☃")[1]["warnings"][0]


@pytest.mark.parametrize(
    "fields, param, message",
    [
        ({"targets": None}, "targets", "targets must be"),
        ({"sources": ["a"] * 257}, "sources", "takes 256"),
        ({"sources": ["a", "b"], "targets": ["a"] * 3}, "targets", "2 sources and 3 targets"),
        ({"num_beams": 2}, "num_beams", "does not use num_beams"),
        ({"max_input_tokens": 10**6}, "max_input_tokens", "this server allows"),
        ({"truncation": 1}, "truncation", "true or false"),
        ({"targets": ["a", [10**9]]}, None, "At index 1: The target holds"),
        ({"sources": ["a", {}]}, None, "At index 1: The input is a dict"),
    ],
)
def test_bad_input_is_refused(server, fields, param, message):
    status, reply = score(server, **{"sources": "a", "targets": "b"} | fields)
    assert (status, reply["error"]["param"]) == (400, param) and message in reply["error"]["message"]


def classify(server, **fields):
    status, body = server.call(fields, "/v1/classify")
    return status, json.loads(body)


def assert_classified(reply, expected):
    for index, (given, wanted) in enumerate(zip(reply["data"], expected, strict=True)):
        assert (given["index"], given["labels"]) == (index, list(wanted))
        assert given["scores"] == pytest.approx(list(wanted.values()), abs=1e-4)


def test_a_generative_model_classifies(server, model):
    texts, labels = [text * 8 for text in sentences(60)], ["a", "b"]
    _, reply = classify(server, texts=texts, labels=labels, prefix="say: ")
    assert_classified(reply, model.classify(texts, labels, prefix="say: "))


def test_a_classifier_is_served_and_generates_nothing(serving):
    folder, texts = classifiers.export("mbart"), ["the house", "", "a tree"]
    fields = {"labels": ["sport", "cats"], "hypothesis_template": "On {}", "multi_label": True}
    with serving(folder=folder) as server:
        assert_classified(
            classify(server, texts=texts, **fields)[1], seq2onnx.load(folder).classify(texts, **fields)
        )
        status, reply = classify(server, texts="a", labels=["a"], hypothesis_template="{0.__class__}")
        assert (status, reply["error"]["param"]) == (400, "hypothesis_template")
        for body, path in (
            ({"prompt": "a"}, "/v1/completions"),
            ({"sources": "a", "targets": "b"}, "/v1/score"),
        ):
            status, reply = server.call(body, path)
            assert status == 400 and "generates no text" in reply
        assert server.call(None, "/languages") == (200, "[]")


@pytest.mark.parametrize(
    "fields, param, message",
    [
        ({"labels": ["a"]}, "texts", "must be a string"),
        ({"texts": "a"}, "labels", "no labels"),
        ({"texts": "a", "labels": "a"}, "labels", "a list of strings"),
        ({"texts": "a", "labels": ["a", "a"]}, "labels", "given twice"),
        ({"texts": ["a"] * 200, "labels": ["a", "b"]}, "texts", "400 pairs"),
        ({"texts": "a", "labels": ["a"], "num_beams": 2}, "num_beams", "does not use num_beams"),
        ({"texts": "a", "labels": ["a"], "runner": 2}, "runner", "does not use runner"),
    ],
)
def test_a_bad_classification_request_names_its_field(server, fields, param, message):
    status, reply = classify(server, **fields)
    assert (status, reply["error"]["param"]) == (400, param) and message in reply["error"]["message"]

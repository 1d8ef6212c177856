import json

import pytest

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

"""The official client against the real server process."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from fastapi.openapi.models import OpenAPI

from seq2onnx.options.generation import OPTIONS, SCORE_OPTIONS
from tests.support.workloads import sentences

# The client marks the completions endpoint itself as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

TEXT = "the small house is red"
LONG = {"min_new_tokens": 12}
DOCUMENT = "The house is red. The cat is old.\n\nWe see a dog."


def streamed(server, prompt, extra=None, **fields):
    chunks = list(server.complete(prompt, extra, stream=True, **fields))
    return "".join(chunk.choices[0].text for chunk in chunks), chunks[-1].choices[0].finish_reason


@pytest.mark.parametrize(
    "prompt, fields, extra, options",
    [
        (TEXT, {}, {}, {}),
        (TEXT, {"temperature": 0, "top_p": 0.5, "max_tokens": 3}, {}, {"max_new_tokens": 3}),
        (TEXT, {"temperature": 1.5, "seed": 7}, LONG, {"do_sample": True, "temperature": 1.5, "seed": 7}),
        (TEXT, {"temperature": 0}, {"num_beams": 3, "no_repeat_ngram_size": 2}, {}),
        (
            TEXT,
            {"echo": False, "n": 1, "best_of": 1, "presence_penalty": 0, "user": "u", "stop": None},
            {},
            {},
        ),
        (TEXT, {}, {"prefix": "say: ", "target_prefix": "the"}, {}),
        (TEXT, {"top_p": 0.9, "seed": 7}, LONG, {"do_sample": True, "top_p": 0.9, "seed": 7}),
        (TEXT, {"logit_bias": {"5": 100, "6": -2}}, {}, {"sequence_bias": [[[5], 100], [[6], -2]]}),
        (TEXT, {"logit_bias": {}}, {"choices": ["a tree", "the cat"]}, {}),
        (TEXT, {"temperature": 0}, {"glossary": {"house": "tree"}}, {}),
        ([5, 9, 14, 1], {}, LONG, {}),
        ("", {}, {}, {}),
        (DOCUMENT, {}, {"split_sentences": True, **LONG}, {}),
        (" \n", {}, {"split_sentences": True}, {}),
    ],
)
def test_the_text_is_that_of_generate(server, generate, prompt, fields, extra, options):
    expected = generate(prompt, **extra, **options)
    completion = server.complete(prompt, extra, **fields)
    (choice,) = completion.choices
    assert (choice.text, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert completion.usage.completion_tokens == len(expected.token_ids)
    assert streamed(server, prompt, extra, **fields) == (expected.text, expected.finish_reason)


def test_several_prompts_with_several_choices(server, generate):
    texts = sentences(3)
    choices = server.complete(texts, {"num_beams": 3}, n=2).choices
    expected = [
        each for result in generate(texts, num_beams=3, num_return_sequences=2) for each in result.hypotheses
    ]
    assert [(choice.index, choice.text) for choice in choices] == list(
        enumerate(each.text for each in expected)
    )
    assert [choice.score for choice in choices] == pytest.approx([each.score for each in expected], abs=1e-4)


def test_a_stream_of_several_prompts_ends_with_its_usage(server, generate):
    prompts = [[5, 9, 1], [7, 1]]
    *chunks, last = server.complete(prompts, LONG, stream=True, stream_options={"include_usage": True})
    texts = ["".join(c.choices[0].text for c in chunks if c.choices[0].index == index) for index in (0, 1)]
    assert texts == [result.text for result in generate(prompts, **LONG)]
    assert len(chunks) > 4
    assert (last.choices, last.usage.prompt_tokens, last.usage.total_tokens) == ([], 5, 29)


def test_a_stop_string_ends_the_text_wherever_it_falls(server, generate):
    whole = generate(TEXT, **LONG).text
    assert len(whole) > 8
    for start in range(len(whole) - 2):
        stop = whole[start : start + 3]
        expected = (whole[: whole.index(stop)], "stop")
        choice = server.complete(TEXT, LONG, stop=stop).choices[0]
        assert (
            (choice.text, choice.finish_reason) == streamed(server, TEXT, LONG, stop=["§", stop]) == expected
        )
    assert streamed(server, TEXT, LONG, stop=whole[-2:] + "§") == (whole, "length")


def test_a_beams_score_survives_a_stop_string(server, generate):
    options = {"num_beams": 2, **LONG}
    expected = generate(TEXT, **options)
    stop = expected.text[1:3]
    choice = server.complete(TEXT, options, stop=stop).choices[0]
    *_, last = server.complete(TEXT, options, stop=stop, stream=True)
    assert (choice.text, choice.finish_reason) == (expected.text.partition(stop)[0], "stop")
    assert [choice.score, last.choices[0].score] == pytest.approx([expected.score] * 2, abs=1e-4)


@pytest.mark.parametrize("fields, options", [({"seed": 3}, {"do_sample": True}), ({}, {"num_beams": 3})])
def test_several_choices_stream(server, generate, fields, options):
    prompts, stop = sentences(2), "e"
    results = generate(prompts, num_return_sequences=3, **fields, **options, **LONG)
    extra = LONG if fields else LONG | options
    for stops in ([], [stop]):
        choices = [
            c.choices[0] for c in server.complete(prompts, extra, n=3, stream=True, stop=stops, **fields)
        ]
        pieces = [[choice for choice in choices if choice.index == index] for index in range(6)]
        assert all(
            [bool(c.finish_reason) for c in each] == [False] * (len(each) - 1) + [True] for each in pieces
        )
        texts = ["".join(choice.text for choice in each) for each in pieces]
        for first, result in zip((0, 3), results, strict=True):
            expected = [each.text.partition(stop)[0] if stops else each.text for each in result.hypotheses]
            assert sorted(texts[first : first + 3]) == sorted(expected)
        assert stops or not fields or min(map(len, pieces)) > 2


def test_logprobs_are_those_of_generate_up_to_a_stop_string(server, generate):
    expected = generate(TEXT, logprobs=3, **LONG)
    given = server.complete(TEXT, LONG, logprobs=3).choices[0].logprobs
    assert given.token_logprobs == pytest.approx(expected.token_logprobs, abs=1e-4)
    assert [max(top.values()) for top in given.top_logprobs] == pytest.approx(
        [top[0][1] for top in expected.top_logprobs], abs=1e-4
    )
    alone = server.complete(TEXT, LONG, logprobs=0).choices[0].logprobs
    assert [list(top) for top in alone.top_logprobs] == [[token] for token in given.tokens]

    *_, last = server.complete(TEXT, LONG, logprobs=3, stop=(stop := expected.text[-3:]), stream=True)
    kept = sum(offset < expected.text.index(stop) for offset in given.text_offset)
    assert last.choices[0].logprobs.tokens == given.tokens[:kept]


def test_max_tokens_0_counts_the_prompt_and_generates_nothing(server):
    reply = server.complete([5, 9, 1], max_tokens=0, n=2, logprobs=1)
    assert [(c.text, c.finish_reason, c.logprobs.tokens) for c in reply.choices] == [("", "length", [])] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 0)
    assert streamed(server, TEXT, max_tokens=0) == ("", "length")


@pytest.mark.parametrize("prompt", [[5, 9], [5, 9, 1], [5, 9, 0, 0], [5, 9, 1, 0, 0, 0]])
def test_token_ids_get_the_end_token_once(server, generate, prompt):
    reply = server.complete(prompt, {"output_scores": True})
    assert reply.usage.prompt_tokens == 3
    assert reply.choices[0].score == pytest.approx(generate([5, 9, 1], output_scores=True).score, abs=1e-4)


def test_token_ids_that_leave_no_room_for_the_end_token_still_run_with_a_warning(server):
    reply = server.complete([5, 9], {"max_input_tokens": 2})
    assert reply.usage.prompt_tokens == 2 and "end token" in reply.warnings[0]


def test_a_protected_string_is_never_a_regular_expression(server):
    def tokens(text, protect):
        return server.complete(text, {"protect": protect, "max_tokens": 40}).usage.prompt_tokens

    assert tokens(TEXT, ["s.*e", "(a+"]) == tokens(TEXT, False) != tokens(TEXT, ["small house is"])


def test_options_that_turn_out_to_ban_every_token_are_the_clients_mistake(server, model):
    banned = [token for token in range(model.runner.engine.limits.target_vocabulary) if token != 1]
    status, body = server.call({"prompt": TEXT, "choices": ["a tree"], "suppress_tokens": banned})
    assert status == 400 and "ban every token" in body


def test_concurrent_requests_with_different_options_share_batches(server, generate):
    kinds = [{}, {"repetition_penalty": 1.5}, {"do_sample": True, "seed": 1}, {"num_beams": 2}, {"top_k": -1}]
    lengths = {"min_new_tokens": 60, "max_new_tokens": 60}
    cases = [(text, kinds[index % 5] | lengths) for index, text in enumerate(sentences(60))]
    steps, inputs = server.metric("batch_inputs_count"), server.metric("batch_inputs_sum")
    with ThreadPoolExecutor(60) as pool:
        answers = list(pool.map(lambda case: server.call({"prompt": case[0], **case[1]}), cases))
    for (text, options), (status, body) in zip(cases, answers, strict=True):
        assert status == (400 if "top_k" in options else 200)
        assert status == 400 or json.loads(body)["choices"][0]["text"] == generate(text, **options).text
    assert server.metric("batch_inputs_sum") - inputs > server.metric("batch_inputs_count") - steps


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"echo": True}, "echo"),
        ({"logprobs": 21}, "logprobs"),
        ({"suffix": "x"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"logit_bias": {"5": 101}}, "logit_bias"),
        ({"logit_bias": {"the": 1}}, "logit_bias"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 1}, "sequence_bias": [[[5], 1]]}, "logit_bias"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"top_p": 0.5, "do_sample": False}, "top_p"),
        ({"top_k": 5}, "top_k"),
        ({"temperature": float("nan")}, "temperature"),
        ({"num_beam": 2}, "num_beam"),
        ({"\ud800": 2}, "\ud800"),
        ({"stream": "yes"}, "stream"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"stream": True, "stream_options": {"other": 1}}, "stream_options"),
        ({"stop": [""]}, "stop"),
        ({"stop": list("abcde")}, "stop"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 0, "min_new_tokens": 1}, "max_tokens"),
        ({"max_tokens": 5, "max_new_tokens": 5}, "max_tokens"),
        ({"max_tokens": 10**9}, "max_tokens"),
        ({"max_length": 10**9}, "max_length"),
        ({"max_new_tokens": 10**9}, "max_new_tokens"),
        ({"num_beams": 17}, "num_beams"),
        ({"n": 17, "temperature": 1}, "n"),
        ({"max_input_tokens": 10**6}, "max_input_tokens"),
        ({"bad_words_ids": [[5, 6]] * 3000}, "bad_words_ids"),
        ({"prefix": "a" * 5000}, "prefix"),
        ({"choices": list(map(str, range(2000)))}, "choices"),
        ({"glossary": {"a": "b" * 5000}}, "glossary"),
        ({"glossary": [["a", "b" * 5000]]}, "glossary"),
        ({"force_words_ids": [[[5] * 5000]]}, "force_words_ids"),
        ({"num_beams": 32, "num_beam_groups": 32, "diversity_penalty": 1}, "num_beams"),
        ({"num_beams": 2, "num_beam_groups": 32, "diversity_penalty": 1}, "num_beams"),
        ({"prompt": None}, "prompt"),
        ({"prompt": ["a"] * 257}, "prompt"),
        ({"prompt": "The house is red. " * 257, "split_sentences": True}, "prompt"),
        ({"prompt": "a " * 400_000}, "prompt"),
        ({"prompt": [10**30]}, "prompt"),
        ({"prompt": ["a", {}]}, "prompt"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"eos_token_id": 10**6}, "eos_token_id"),
        ({"tgt_lang": "xx"}, "tgt_lang"),
    ],
    ids=lambda value: "+".join(map(ascii, value)) if isinstance(value, dict) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, param):
    status, body = server.call({"prompt": TEXT} | fields)
    error = json.loads(body)["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert error["message"]


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"n": 3, "num_beams": 2}, "n is 3 but num_beams is 2."),
        ({"num_return_sequences": 3, "num_beams": 2}, "num_return_sequences is 3 but"),
        ({"max_tokens": 2, "min_new_tokens": 9}, "raise max_tokens."),
        ({"max_new_tokens": 2, "min_new_tokens": 9}, "raise max_new_tokens."),
        ({"max_length": 2, "min_new_tokens": 9}, "raise max_length."),
    ],
)
def test_an_error_names_the_clients_own_field(server, fields, message):
    assert message in json.loads(server.call({"prompt": TEXT} | fields)[1])["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe{", b"[" * 100_000], ids=len)
def test_a_body_that_is_no_json_object(server, body):
    status, answer = server.call(body)
    assert status == 400 and "JSON" in json.loads(answer)["error"]["message"]


def test_an_oversized_body_is_refused_declared_or_not(server):
    assert server.call(b"", **{"Content-Length": str(10**10)})[0] == 413
    assert server.call(iter([b" " * 65536] * 17))[0] == 413


def test_models_health_and_unknown_routes(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id]
    assert server.call(None, "/health", key="") == (200, '{"status": "ok"}')
    with pytest.raises(openai.NotFoundError, match="This server has 'tiny'"):
        server.client.completions.create(model="other", prompt=TEXT)
    with pytest.raises(openai.NotFoundError, match="POST /v1/completions"):
        server.client.embeddings.create(model="tiny", input=TEXT)
    assert server.call(None)[0] == 405


def test_the_key_is_required(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").completions.create(model="tiny", prompt=TEXT)
    assert [server.call(None, path, key="é")[0] for path in ("/metrics", "/v1/models")] == [401, 401]


def test_openapi_describes_every_route_and_option_and_needs_the_key(server):
    assert server.call(None, "/openapi.json", key="wrong")[0] == 401
    text = server.call(None, "/openapi.json")[1]
    OpenAPI.model_validate_json(text)
    paths, schemas = json.loads(text)["paths"], json.loads(text)["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/(\w+)"', text)) <= schemas.keys()
    assert {"/v1/models", "/health", "/metrics"} <= paths.keys()
    for path, required, options in [
        ("/v1/completions", ["prompt"], {*OPTIONS, "n", "max_tokens", "stop"}),
        ("/v1/chat/completions", ["messages"], {*OPTIONS, "n", "top_logprobs"}),
        ("/v1/score", ["sources", "targets"], set(SCORE_OPTIONS)),
    ]:
        reference = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
        schema = schemas[reference.rpartition("/")[2]]
        assert schema["required"] == required and options <= schema["properties"].keys()
    assert schemas["ChatBody"]["properties"]["logprobs"]["type"] == "boolean"


def test_a_blank_prompt_gives_an_empty_choice(server):
    extra = {"prefix": "say: ", **LONG}
    blank, other = server.complete(["", TEXT], extra).choices
    assert (blank.text, blank.finish_reason) == ("", "stop") and other.text
    assert streamed(server, " ", extra, temperature=1.0) == ("", "stop")


def test_warnings_go_to_the_client_once(server):
    [warning] = server.complete(["a ☃", TEXT, "Ł"]).warnings
    assert warning.startswith("2 of 3 inputs had characters") and "'☃'" in warning and "'Ł'" in warning
    chunks = server.complete("a ☃", LONG, stream=True, stream_options={"include_usage": True})
    assert sum(len(getattr(chunk, "warnings", ())) for chunk in chunks) == 1
    assert not hasattr(server.complete(TEXT), "warnings")


@pytest.mark.filterwarnings("ignore::seq2onnx.errors.Seq2OnnxWarning")
def test_alignments_come_with_the_last_chunk_and_end_at_a_stop_string(server, generate):
    extra = {"alignments": True, **LONG}
    expected = generate(TEXT, **extra)
    links = list(map(list, expected.alignments))
    reply = server.complete(TEXT, extra)
    assert len(links) > 1 and reply.choices[0].alignments == links
    assert any("alignments" in warning for warning in reply.warnings)
    assert list(server.complete(TEXT, extra, stream=True))[-1].choices[0].alignments == links
    [cut] = server.complete(TEXT, extra, stop=expected.text[links[-1][2] :]).choices
    assert cut.alignments == [link for link in links if link[3] <= len(cut.text)] != links
    assert "alignments" not in server.complete(TEXT).choices[0].model_extra

"""Chat clients against the real server process."""

import json

import openai
import pytest

import seq2onnx
from tests.support import tiny

TEXT = "the small house is red"
LONG = {"min_new_tokens": 12}
ASKED = [{"role": "user", "content": TEXT}]


def chat(server, messages=ASKED, extra=LONG, **fields):
    return server.client.chat.completions.create(model="tiny", messages=messages, extra_body=extra, **fields)


def test_the_text_is_that_of_generate_whole_or_streamed(server, generate):
    expected = generate(TEXT, **LONG)
    reply = chat(server, temperature=0, tools=[], response_format={"type": "text"}, metadata={"a": "b"})
    (choice,) = reply.choices
    assert (reply.object, choice.message.role) == ("chat.completion", "assistant")
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert reply.usage.completion_tokens == 12 and not hasattr(reply, "warnings")

    *chunks, last = chat(server, temperature=0, stream=True, stream_options={"include_usage": True})
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content for delta in deltas) == expected.text
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1) and len(deltas) > 2
    assert (chunks[0].object, chunks[-1].choices[0].finish_reason) == ("chat.completion.chunk", "length")
    assert last.usage == reply.usage


@pytest.mark.parametrize(
    "extra, options",
    [
        ({"temperature": 1, "seed": 3}, {"do_sample": True, "seed": 3}),
        ({"num_beams": 3}, {"num_beams": 3}),
        ({"choices": ["a tree", "the cat", "red"], "num_beams": 3, "min_new_tokens": 0}, None),
    ],
    ids=["samples", "beams", "whole outputs"],
)
def test_the_clients_stream_helper_joins_several_choices_and_their_logprobs(server, generate, extra, options):
    expected = generate(TEXT, num_return_sequences=3, **LONG | (options or extra)).hypotheses
    fields = {"n": 3, "logprobs": True, "extra_body": LONG | extra, "stream_options": {"include_usage": True}}
    with server.client.chat.completions.stream(model="tiny", messages=ASKED, **fields) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        choices = stream.current_completion_snapshot.choices
    assert sorted((choice.message.content, len(choice.logprobs.content)) for choice in choices) == sorted(
        (each.text, len(each.token_ids)) for each in expected
    )
    assert [(choice.index, choice.message.role) for choice in choices] == list(enumerate(["assistant"] * 3))
    openings = [(each.index, each.delta.content, each.logprobs) for c in chunks[:3] for each in c.choices]
    assert openings == [(0, "", None), (1, "", None), (2, "", None)]


def test_the_clients_stream_helper_reads_samples_in_whatever_order_they_speak(server, generate):
    often_silent = {"sequence_bias": [[[0], 10.0]]}  # the pad token has no text
    for seed in range(5):
        options = {"do_sample": True, "seed": seed, "num_return_sequences": 8} | often_silent
        expected = generate(TEXT, **options).hypotheses
        fields = {"n": 8, "temperature": 1, "seed": seed, "extra_body": often_silent}
        with server.client.chat.completions.stream(model="tiny", messages=ASKED, **fields) as stream:
            choices = stream.until_done().current_completion_snapshot.choices
        assert [choice.index for choice in choices] == list(range(8))
        assert sorted(choice.message.content for choice in choices) == sorted(each.text for each in expected)


TOOLS = [{"type": "function", "function": {"name": "f", "description": "a" * 5000}}]
ALLOWED_TOOLS = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}}


@pytest.mark.parametrize(
    "fields, unused",
    [
        ({"tools": TOOLS}, "tools"),
        ({"tools": TOOLS, "tool_choice": "auto", "parallel_tool_calls": True}, "tools"),
        ({"tools": TOOLS, "tool_choice": "none"}, "tools"),
        ({"tools": TOOLS, "tool_choice": ALLOWED_TOOLS}, "tools"),
        ({"functions": [{"name": "f"}], "function_call": "auto"}, "functions"),
        ({"verbosity": "low", "reasoning_effort": "low"}, "verbosity, reasoning_effort"),
        ({"prompt_cache_retention": "24h", "prompt_cache_key": "a"}, "prompt_cache_retention"),
        ({"store": True, "web_search_options": {}}, "store, web_search_options"),
        ({"prediction": {"type": "content", "content": "a"}}, "prediction"),
        ({"frequency_penalty": 0.5, "presence_penalty": 0}, "frequency_penalty"),
        ({"keep_alive": "5m", "chat_template_kwargs": {"a": 1}}, "keep_alive, chat_template_kwargs"),
        ({"stream_options": {"include_usage": True}}, "stream_options.include_usage"),
        ({"tools": [], "store": False, "reasoning_effort": "none", "enable_thinking": False}, None),
        ({"max_tokens": 12, "max_completion_tokens": 12, "logprobs": False, "top_logprobs": 0}, None),
        ({"temperature": 1e-8, "top_p": 0.9}, None),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_what_chat_programs_always_send_is_answered(server, generate, fields, unused):
    reply = chat(server, extra=LONG | fields)
    assert reply.choices[0].message.content == generate(TEXT, **LONG).text
    warnings = [f"This server does not use these fields: {unused}."] if unused else None
    assert getattr(reply, "warnings", None) == warnings


def test_a_stream_names_what_it_did_not_use_once(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(chat(server, tools=TOOLS, stream=True, stream_options=options))
    (warning,) = (each for chunk in chunks for each in getattr(chunk, "warnings", ()))
    assert warning.endswith("tools, stream_options.continuous_usage_stats.") and chunks[-1].usage


@pytest.mark.parametrize("extra", [{}, {"top_p": 0.1, "num_beams": 1}, {"do_sample": False}])
def test_several_choices_at_temperature_0_are_all_the_greedy_one(server, generate, extra):
    reply = chat(server, extra=LONG | extra, temperature=0, n=3)
    assert [choice.message.content for choice in reply.choices] == [generate(TEXT, **LONG).text] * 3
    assert "every choice is the same" in reply.warnings[0]


def test_a_chat_goes_on_after_earlier_tools_and_attachments(server, generate):
    picture = [{"type": "image_url", "image_url": {"url": "data:,"}}, {"type": "text", "text": "a"}]
    messages = [
        {"role": "user", "content": picture},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
        {"role": "tool", "tool_call_id": "1", "content": "a"},
        {"role": "assistant", "content": "a tree"},
        *ASKED,
    ]
    reply = chat(server, messages)
    assert reply.choices[0].message.content == generate(TEXT, **LONG).text
    assert "earlier tool calls, tool results or attachments" in reply.warnings[-1]


def test_without_a_template_the_last_user_message_is_the_input(server, generate):
    parts = [{"type": "text", "text": "the old"}, {"type": "text", "text": "cat"}]
    messages = [
        {"role": "developer", "content": "be a dog"},
        *ASKED,
        {"role": "assistant", "content": "a tree"},
        {"role": "user", "content": parts},
    ]
    reply = chat(server, messages, {}, max_completion_tokens=5)
    assert reply.choices[0].message.content == generate("the old\ncat", max_new_tokens=5).text
    assert reply.usage.prompt_tokens == server.complete("the old\ncat").usage.prompt_tokens
    assert "only the last user message" in reply.warnings[-1]


def test_a_chat_template_makes_the_input_from_every_message(serving):
    from transformers import AutoTokenizer

    folder = tiny.export("t5gemma")
    model, oracle = seq2onnx.load(folder), AutoTokenizer.from_pretrained(tiny.checkpoint("t5gemma"))
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "a tree"}, *ASKED]
    ids = oracle.apply_chat_template(messages, add_generation_prompt=True)
    with serving("--max-new-tokens", 12, folder=folder) as server:
        reply = chat(server, messages, temperature=0)
        assert reply.choices[0].message.content == model.generate(ids, max_new_tokens=12, **LONG).text
        assert reply.usage.prompt_tokens == len(ids) and not hasattr(reply, "warnings")

        plain = chat(server, messages, {"chat_template": False})
        assert (
            plain.usage.prompt_tokens
            == server.complete(TEXT).usage.prompt_tokens
            == len(oracle(TEXT).input_ids)
        )
        cut = chat(server, messages, {"truncation": True, "max_input_tokens": len(ids) - 2})
        assert cut.usage.prompt_tokens == len(ids) - 2
        for refused, extra, cause in (
            (messages[1:], {}, "Turns must alternate"),
            (messages, {"truncation": True, "max_input_tokens": 9}, "Send fewer messages"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause) as error:
                chat(server, refused, extra)
            assert error.value.param == "messages"


def test_logprobs(server, generate):
    expected = generate(TEXT, logprobs=2, **LONG)
    tokens = chat(server, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [token.logprob for token in tokens] == pytest.approx(expected.token_logprobs, abs=1e-4)
    assert [each.logprob for token in tokens for each in token.top_logprobs] == pytest.approx(
        [value for top in expected.top_logprobs for _, value in top], abs=1e-4
    )
    assert all(bytes(token.bytes).decode() == token.token for token in tokens)
    assert chat(server, logprobs=False).choices[0].logprobs is None


def test_langchain_gets_the_text_of_generate(server, generate):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model="tiny",
        base_url=str(server.client.base_url),
        api_key=server.client.api_key,
        temperature=0,
        max_tokens=9,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )
    expected = generate(TEXT, max_new_tokens=9).text
    assert model.invoke([("system", "be brief"), ("human", TEXT)]).content == expected != ""
    assert "".join(chunk.content for chunk in model.stream(TEXT)) == expected


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"functions": [{"name": "f"}], "function_call": {"name": "f"}}, "function_call"),
        ({"guided_json": {"type": "object"}}, "guided_json"),
        ({"moderation": {"model": "a"}}, "moderation"),
        ({"num_beam": 2}, "num_beam"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"prompt": "a"}, "prompt"),
        (user([{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages[0].content[0].image_url"),
        (user([{"type": "text"}]), "messages[0].content[0]"),
        (user(["a"]), "messages[0].content[0]"),
        (user(None), "messages[0].content"),
        ({"messages": [*ASKED, {"role": "assistant", "tool_calls": [{}]}]}, "messages[1].tool_calls"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": [], "content": "a"}]}, "messages[0].role"),
        ({"messages": ["a"]}, "messages[0]"),
        ({"messages": [{"role": "system", "content": "a"}]}, "messages"),
        ({"messages": []}, "messages"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"logprobs": 2}, "logprobs"),
        ({"max_completion_tokens": 10**9}, "max_completion_tokens"),
        ({"max_completion_tokens": 2, "max_tokens": 3}, "max_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, param):
    status, body = server.call({"messages": ASKED} | fields, "/v1/chat/completions")
    error = json.loads(body)["error"]
    assert (status, error["param"]) == (400, param) and param in error["message"]

"""The option `chunk_tokens`."""

import asyncio
from itertools import pairwise

import pytest

import seq2onnx
from seq2onnx.errors import InputError, OptionError, Seq2OnnxWarning
from seq2onnx.jobs.generating import Generator
from seq2onnx.runtime.decoding.pool import Pool
from tests.support.workloads import sentences, tiny_export

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")

SENTENCES = [f"{sentence.capitalize()}." for sentence in sentences(120)]
TEXT = " ".join(SENTENCES)
PLAIN = {"prefix": "see: ", "max_new_tokens": 4}
CHUNKED = PLAIN | {"chunk_tokens": 64}
NEVER_SHRINKS = {"chunk_tokens": 40, "min_new_tokens": 36, "max_new_tokens": 60}


@pytest.fixture(scope="module")
def model():
    return seq2onnx.load(tiny_export(), threads=1)


@pytest.fixture
def rounds(monkeypatch):
    """The requests of each round of a lone call."""
    found, run = [], Pool.run
    monkeypatch.setattr(Pool, "run", lambda pool, requests: found.append(requests) or run(pool, requests))
    return found


def chunks(model, text, **options):
    group = model.runner.group(text, model.runner.settings(options))
    assert max(len(request.source) for request in group.requests) <= options["chunk_tokens"]
    return [model.tokenizer.decode(request.source) for request in group.requests]


def test_a_text_that_fits_is_summarized_as_without_the_option(model):
    for text in (" ".join(SENTENCES[:2]), ""):
        assert model.generate(text, **CHUNKED) == model.generate(text, **PLAIN)


def test_chunks_are_whole_sentences_and_hold_all_the_text(model):
    text = TEXT.lower().replace("ä", "a").replace(". ", ".\n\n")  # as the tiny vocabulary can spell it
    found = [chunk.removeprefix("see: ") for chunk in chunks(model, text, **CHUNKED)]
    assert all(chunk.endswith(".") for chunk in found)
    assert " ".join(found).split() == text.split()
    assert len(found) <= 1.5 * len(model.tokenizer.encode(text)) / 58


@pytest.mark.parametrize(("text", "gap"), [("the old house " * 200, " "), ("house" * 300, "")])
def test_a_long_sentence_is_cut_between_words_or_else_anywhere(model, text, gap):
    assert gap.join(chunks(model, text, chunk_tokens=32)) == text.strip()


def test_each_round_reads_the_summaries_of_the_one_before(model, rounds):
    result, decode = model.generate(TEXT, **CHUNKED), model.tokenizer.decode
    assert len(rounds) > 2 and len(rounds[-1]) == 1
    for earlier, later in pairwise(rounds):
        summaries = "\n\n".join(decode(request.outputs[0].token_ids) for request in earlier)
        read = "".join(decode(request.source).removeprefix("see:") for request in later)
        assert "".join(read.split()) == "".join(decode(model.tokenizer.encode(summaries)).split())
    assert result == model.generate(list(rounds[-1][0].source), max_new_tokens=4)


def test_the_work_is_linear_in_the_length_and_passes_the_input_limit(model, rounds):
    work = []
    for copies in (1, 8):
        rounds.clear()
        model.generate(" ".join([TEXT] * copies), **CHUNKED, max_input_tokens=64)
        work.append(sum(len(request.source) for requests in rounds for request in requests))
    assert work[1] <= 8.5 * work[0]


def test_every_call_gives_the_same_summary(model):
    texts = [TEXT, "the cat", TEXT[:500]]
    expected = [model.generate(text, **CHUNKED).text for text in texts]

    async def streamed():
        return [piece async for piece in model.astream(TEXT, **CHUNKED)]

    for results in (
        model.generate(texts, progress=True, **CHUNKED),
        asyncio.run(model.agenerate(texts, **CHUNKED)),
        model.generate_iter(texts, **CHUNKED),
        Generator(model, CHUNKED).generate(texts),
    ):
        assert [result.text for result in results] == expected
    assert "".join(model.stream(TEXT, **CHUNKED)) == "".join(asyncio.run(streamed())) == expected[0]


def test_several_summaries_can_be_asked_for(model):
    assert len(model.generate(TEXT, num_beams=3, num_return_sequences=2, **CHUNKED).hypotheses) == 2


def test_a_cut_summary_of_a_chunk_is_not_silent(model):
    with pytest.warns(Seq2OnnxWarning, match="summary of a chunk was cut"):
        model.generate(TEXT, **CHUNKED)


def test_summaries_that_do_not_shrink_fail_only_their_own_input(model):
    texts, message = (
        ["the cat", TEXT[:400]],
        "chunk_tokens is too small for the summaries to shrink. A text of",
    )
    for call in (
        lambda: model.generate(texts, **NEVER_SHRINKS),
        lambda: asyncio.run(model.agenerate(texts, **NEVER_SHRINKS)),
        lambda: list(model.generate_iter(texts, **NEVER_SHRINKS)),
    ):
        with pytest.raises(InputError, match=f"At index 1: {message}"):
            call()
    with pytest.raises(InputError, match=message):
        list(model.stream(texts[1], **NEVER_SHRINKS))
    good, bad = Generator(model, NEVER_SHRINKS).generate(texts)
    assert good.text and message in bad.error


def test_a_long_prefix_does_not_count_as_text_that_was_summarized(model, rounds):
    prefix = "the old house " * 30
    size = len(model.tokenizer.encode(prefix)) + 20
    with pytest.raises(InputError, match="A text of"):
        model.generate(TEXT[:400], prefix=prefix, chunk_tokens=size, min_new_tokens=19, max_new_tokens=19)
    assert len(rounds) == 1


def test_the_callers_maximum_wins_over_the_checkpoints_minimum(model, monkeypatch):
    monkeypatch.setattr(model.runner, "defaults", model.defaults.merge({"min_length": 100}))
    assert len(model.generate(TEXT, **CHUNKED).token_ids) == 4


@pytest.mark.parametrize("options", [{"chunk_tokens": 1}, {"chunk_tokens": 20, "min_new_tokens": 30}])
def test_a_hopeless_size_is_refused_before_any_work(model, rounds, options):
    with pytest.raises(InputError, match=r"chunk_tokens is too small .* It leaves \d+ tokens"):
        model.generate(TEXT, **options)
    assert not rounds


def test_what_cannot_be_chunked_is_refused(model):
    with pytest.raises(InputError, match="chunk_tokens needs text"):
        model.generate([5, 6, 1], chunk_tokens=64)
    for other in (
        {"split_sentences": True},
        {"target_prefix": "a"},
        {"alignments": True},
        {"format": "html"},
    ):
        with pytest.raises(OptionError, match=f"(?=.*chunk_tokens)(?=.*{min(other)}).* cannot be used with"):
            model.generate(TEXT, chunk_tokens=64, **other)


def test_the_error_for_a_long_input_mentions_it(model):
    with pytest.raises(InputError, match="to summarize one, chunk_tokens"):
        model.generate(TEXT, max_input_tokens=64)

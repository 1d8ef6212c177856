"""The model's interface, over a real tokenizer and an engine that copies its input."""

import numpy as np
import pandas
import pytest
from transformers import AutoTokenizer

from seq2onnx.errors import InputError, OptionError, Seq2OnnxWarning
from tests.support.copying import copying_model
from tests.support.vocabularies import write_tokenizer

TEXTS = ["the cat", "", "the old house is near the river", "a house"]


def make_model(folder, family="t5", **lengths):
    write_tokenizer(folder, family)
    return copying_model(folder, **lengths)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), "byt5")


def ids_of(model, text):
    return model.runner.tokenizer.encode([text])[0]


def test_one_input_gives_one_result_and_a_list_gives_a_list_in_order(model):
    result = model.generate("the cat")
    assert (result.text, result.score, result.finish_reason) == ("the cat", None, "stop")
    assert result.token_ids == ids_of(model, "the cat") == result.hypotheses[0].token_ids
    assert model.generate(result.token_ids) == model.generate(np.array(result.token_ids)) == result
    assert [r.text for r in model.generate([*TEXTS, result.token_ids])] == [*TEXTS, "the cat"]
    assert model.generate([]) == []


def test_a_column_with_empty_cells_gives_empty_results(model):
    cells = [None, "a cat", float("nan"), np.float32("nan"), pandas.NA]
    for column in (cells, pandas.Series(cells), pandas.Series(cells[:3] + [None] * 2, dtype="string")):
        assert [result.text for result in model.generate(column, prefix="~")] == ["", "~a cat", "", "", ""]
    with pytest.raises(InputError, match="Cannot read a DataFrame"):
        model.generate(pandas.DataFrame({"text": ["a cat"]}))


def test_progress_shows_a_bar_on_standard_error(model, capsys):
    plain = model.generate(["a", "b", "c"])
    assert capsys.readouterr() == ("", "")
    assert model.generate(["a", "b", "c"], progress=True) == plain
    out, err = capsys.readouterr()
    assert not out and "3/3" in err


@pytest.mark.parametrize("family", ["t5", "bart", "marian"])
def test_the_tokenizer_gives_transformers_ids_and_text(tmp_path, family):
    ours, theirs = make_model(tmp_path, family).tokenizer, AutoTokenizer.from_pretrained(tmp_path)
    text = "the house is small"
    assert ours.encode(text) == theirs.encode(text)
    assert ours.encode(text, add_special_tokens=False) == theirs.encode(text, add_special_tokens=False)
    ids = ours.encode(text, target=True)
    assert ids == theirs(text_target=text).input_ids
    assert ours.decode(ids) == ours.decode(np.array(ids)) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.decode(ids, skip_special_tokens=False) == theirs.decode(ids)
    with pytest.raises(InputError, match="one list of integers"):
        ours.decode([ids])
    with pytest.raises(InputError, match="must be a string"):
        ours.encode([text])


def test_prefixes(model):
    assert model.generate("cat", prefix="a ").text == "a cat"
    assert model.generate("the cat", target_prefix="one").text == "one cat"
    assert model.generate("the cat", target_prefix="one", max_new_tokens=2, num_beams=2).text == "one c"


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3, "length_penalty": 0}, {"prompt_lookup_num_tokens": 3}]
)
def test_a_stream_joins_to_the_same_text(model, options):
    pieces = list(model.stream("Grüße aus 東京", **options))
    assert "".join(pieces) == "Grüße aus 東京"
    assert len(pieces) > 1 or "num_beams" in options  # these beams differ from their first token on


def test_a_stream_refuses_at_once_and_warns_when_cut(model):
    with pytest.raises(InputError, match="call generate"):
        model.stream(TEXTS)
    with pytest.warns(Seq2OnnxWarning, match="length limit"):
        assert "".join(model.stream("the cat", max_new_tokens=3)) == "the"


def test_only_a_call_that_can_split_a_long_text_advises_it(model):
    long, limit = "cat " * 9, {"max_input_tokens": 6}
    with pytest.raises(InputError, match="split_sentences, and to summarize one, chunk_tokens"):
        model.generate(long, **limit)
    for pair in ((long, "a"), ("a", long)):
        with pytest.raises(InputError, match=r"cut it with truncation\.$"):
            model.score(*pair, **limit)


def test_score_covers_the_labels(model):
    same, other = model.score(["cat", "cat"], ["cat", "cot"])
    assert same.token_ids == ids_of(model, "cat") and same.score == pytest.approx(0, abs=1e-3)
    assert [value < -10 for value in other.token_logprobs] == [False, True, False, False]
    assert model.score("cat", "cot") == [other] and model.score([], []) == []
    assert model.score("cat", ["cat", "cot"]) == [same, other]
    assert model.score(["cot", "cat"], "cot")[1] == other
    with pytest.raises(InputError, match="2 sources and 3 targets"):
        model.score(["a", "b"], ["a"] * 3)
    with pytest.raises(OptionError, match="does not use num_beams"):
        model.score("a", "b", num_beams=2)


def test_split_sentences_keeps_paragraphs_and_prefixes_each_sentence(model):
    text = "It rains. We stay in.\n\nIt stops."
    options = {"split_sentences": True, "prefix": "~", "max_input_tokens": 16}
    document, blank = model.generate([text, " \n"], **options)
    assert (document.text, blank.text) == ("~It rains. ~We stay in.\n\n~It stops.", " \n")
    assert "".join(model.stream(text, **options)) == document.text
    assert model.generate(text, max_new_tokens=11, **options).finish_reason == "length"
    with pytest.raises(InputError, match="Sentence 2"):
        model.generate(text, split_sentences=True, max_input_tokens=11)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([5, 10**6], "token id 1000000"),
        ([-1], "token id -1"),
        ([5, 2.5], "must be integers"),
        (["fine", []], "At index 1: The input has no tokens"),
        (["fine", 2.5], "At index 1: The input is a float"),
        (["fine", "\ud800"], "At index 1.*surrogate"),
        (b"bytes", "Cannot read a bytes"),
        (None, "Cannot read a NoneType"),
        ([5] * 4097, "4,097 tokens.*Raise max_input_tokens"),
    ],
)
def test_unusable_input_is_refused(model, inputs, message):
    with pytest.raises(InputError, match=message):
        model.generate(inputs)


def test_a_huge_text_is_refused_or_cut_from_its_head_alone(model, monkeypatch):
    tokenizer, seen = model.runner.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda texts, *rest: seen.extend(map(len, texts)) or encode(texts)
    )
    text = "word " * 20_000_000
    with pytest.raises(InputError, match="100,000,000 characters"):
        model.generate(text)
    assert model.generate(text, truncation=True, max_input_tokens=7).text == "word w"
    assert sum(seen) < 100_000


def test_the_position_table_limits_the_input(tmp_path):
    model = make_model(tmp_path, "byt5", source_length=5)
    with pytest.raises(InputError, match="the model takes at most 5 tokens"):
        model.generate("the cat", max_input_tokens=100)
    assert model.generate("the cat", truncation=True).token_ids == ids_of(model, "the ")


def test_the_runner_reports_each_bad_input_and_progress(model):
    runner, calls = model.runner, []
    first, bad, last = runner.groups(["a", [-1], "b"], runner.settings({}))
    results = runner.run([first, last], lambda *call: calls.append(call))
    assert isinstance(bad, InputError) and [result.text for result in results] == ["a", "b"]
    assert calls == [(1, 2), (2, 2)]


def test_many_samples_share_one_encoding_of_their_source(tmp_path):
    model = make_model(tmp_path)
    options = {
        "do_sample": True,
        "temperature": 9.0,
        "seed": 1,
        "num_return_sequences": 40,
        "max_new_tokens": 5,
    }
    scored = model.generate("the cat", output_scores=True, **options).hypotheses
    assert {batch.width for batch in model.runner.engine.batches} == {40}
    assert len(scored) == 40 and len({tuple(each.token_ids) for each in scored}) > 30
    assert scored == sorted(scored, key=lambda each: -each.score)
    plain = model.generate(["a house", "the cat"], **options)[1].hypotheses
    assert [(each.token_ids, each.score) for each in plain] == [(each.token_ids, None) for each in scored]

"""The options that steer or show more, through `Model` and the command, on the default engine."""

import itertools
import json

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import seq2onnx
from seq2onnx.cli.app import app
from seq2onnx.errors import InputError, OptionError
from seq2onnx.runtime.decoding import stopping
from tests.support import tiny
from tests.support.checkpoints import load_reference

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")
TEXTS = ["The ferry leaves at noon.", "It is raining.", "Where is the old stone bridge?"]
GERMAN = {"prefix": "translate English to German: "}
SHORT = {"max_new_tokens": 12}
each_family = pytest.mark.parametrize("family", ["t5", "bart", "byt5"])
each_search = pytest.mark.parametrize("beams", [1, 3])


@pytest.fixture(scope="module")
def t5(exported, external):
    return seq2onnx.load(exported("google-t5/t5-small", "int8"))


def tiny_model(family):
    return seq2onnx.load(tiny.export(family))


def oracle(family, text, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.checkpoint(family))
    if "stop_strings" in options:
        criterion = transformers.StopStringCriteria(tokenizer, options.pop("stop_strings"))
        options["stopping_criteria"] = [criterion]
    ids = load_reference(tiny.checkpoint(family)).generate(
        torch.tensor([tokenizer(text).input_ids]), **options
    )
    return ids[0, 1:].tolist()


def test_a_glossary_term_takes_the_place_of_the_models_own_word(t5):
    terms = {"ferry": "Fährschiff", "bridge": "Überführung", "absent": "Łódź"}
    ferry, rain, bridge = t5.generate(TEXTS, glossary=terms, **GERMAN)
    assert "Fährschiff" in ferry.text.split()[:3] and "Fähre" not in ferry.text
    assert "Überführung" in bridge.text
    assert rain.text == t5.generate(TEXTS[1], num_beams=4, **GERMAN).text


def test_spans_that_the_vocabulary_lacks_come_out_once_and_in_place(t5):
    text = "<p>Hello {name}, you have %(n)d <b>new</b> messages. Read them at https://example.org/a?b=~1.</p>"
    for options in ({}, {"split_sentences": True}, {"num_beams": 1}):
        output = t5.generate(text, protect=True, **GERMAN, **options).text
        spans = ["<p>", "{name}", "%(n)d", "<b>", "</b>", "https://example.org/a?b=~1", "</p>"]
        assert [output.count(span) for span in spans] == [1] * 7, output
        assert output.index("<b>") < output.index("</b>") and "Sie" in output
    assert "".join(t5.stream(text, protect=True, num_beams=1, **GERMAN)) == output
    assert t5.generate("{a} %s!", protect=True).text == "{a} %s!"
    assert "[[Ø]]" in t5.generate("I like [[Ø]] a lot.", protect=[r"\[\[.*?\]\]"], **GERMAN).text


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("Buy 3 x1 cables for {name}.", {}, ["3 x1 Kabel", "{name}"]),
        ("The X¹ is for {name}.", {}, ["X1", "für {name}"]),
        ("{name} buys the camera.", {"glossary": {"camera": "Fujifilm X100"}}, ["{name}", "Fujifilm X100"]),
        ("The ferry is for {name}.", {"target_prefix": "X1 Fähre"}, ["X1 Fähre", "für {name}"]),
        ("It is for {name}.", {"glossary": {"X1": "Łódź"}}, ["für {name}"]),
        ("View %s", {}, ["Sehen Sie", "%s"]),
    ],
)
def test_a_stand_in_collides_with_nothing(t5, text, options, expected):
    output = t5.generate(text, protect=True, **GERMAN, **options).text
    assert [output.count(part) for part in expected] == [1] * len(expected), output


@pytest.mark.parametrize("options", [{"protect": True}, {"glossary": {"belongs": "Łódź"}}])
def test_what_truncation_cuts_off_is_not_forced(t5, options):
    text = "The house is very big and the garden is very green and it belongs to {name}."
    cut = {"truncation": True, "max_input_tokens": 16, **GERMAN}
    assert t5.generate(text, **cut, **options).text == t5.generate(text, **cut, num_beams=4).text
    assert "{a}" in t5.generate("{a} says: " + text, **cut, protect=True).text


@pytest.mark.parametrize("target", ["BMW X10", "XQZ-9000", "la la", "iPhone 15 Pro Max"])
def test_an_unlikely_term_starts_no_loop(t5, target):
    texts = [*TEXTS, "It has been a rough year.", "We changed his attitude a few days before Christmas."]
    glossary = dict.fromkeys(["noon", "raining", "old", "rough", "attitude"], target)
    plain, steered = (t5.generate(texts, num_beams=4, glossary=each, **GERMAN) for each in ({}, glossary))
    for before, after in zip(plain, steered, strict=True):
        assert target in after.text or target.capitalize() in after.text
        assert len(after.text) <= 1.5 * len(f"{before.text} {target}"), after.text


def test_a_term_in_lower_case_may_open_a_sentence(t5):
    french = {"prefix": "translate English to French: ", "glossary": {"click": "cliquez"}}
    assert t5.generate("Click the green button.", **french).text == "Cliquez sur le bouton vert."


def test_a_term_is_not_looked_for_in_the_task_prefix(t5):
    assert t5.generate(GERMAN["prefix"] + TEXTS[1], glossary={"English": "Łódź"}).text == "Es regnet."


def test_a_choice_is_never_cut_short_or_repeated(t5):
    choices = ["ja, das ist so", "nein, das ist nicht so"]
    assert t5.generate(TEXTS[0], choices=choices, max_time=0).text in choices
    assert t5.generate(TEXTS[0], choices=choices, split_sentences=True).text in choices
    with pytest.raises(InputError, match="several choices"):
        t5.generate(" ".join(TEXTS), choices=choices, split_sentences=True)


def test_a_text_that_is_far_too_long_is_refused_before_it_is_searched(t5):
    with pytest.raises(InputError, match="300,000 characters"):
        t5.generate("a" * 299_999 + "!", protect=[r"(a|aa)+$"], max_input_tokens=16)


def test_special_tokens_can_be_kept(t5):
    text = "The <extra_id_0> walks in <extra_id_1> park"
    kept = t5.generate(text, skip_special_tokens=False)
    assert kept.text.startswith("<extra_id_0>") and kept.text.endswith("</s>")
    assert "".join(t5.stream(text, skip_special_tokens=False)) == kept.text
    assert "<" not in t5.generate(text).text


@each_family
def test_terms_and_spans_survive_a_model_that_ignores_them(family):
    options = {"glossary": {"ferry": "old boat"}, "protect": True, "max_new_tokens": 40}
    output = tiny_model(family).generate("A ferry for {ü} and %s", **options).text
    assert "old boat" in output and output.count("{ü}") == output.count("%s") == 1


@each_family
def test_with_a_beam_for_each_the_choices_are_ranked_by_their_scores(family):
    model, choices = tiny_model(family), ["the old", "the old bridge", "rain", "noon."]
    result = model.generate(TEXTS[0], choices=choices, num_beams=4, num_return_sequences=4, length_penalty=0)
    scores = model.score([TEXTS[0]] * 4, [each.token_ids for each in result.hypotheses])
    assert sorted(each.text for each in result.hypotheses) == sorted(choices)
    assert [each.score for each in result.hypotheses] == sorted(
        (each.score for each in result.hypotheses), reverse=True
    )
    if model.defaults.forced_bos_token_id is None:  # a forced token counts as certain
        assert [each.score for each in result.hypotheses] == pytest.approx(
            [each.score for each in scores], abs=1e-3
        )


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"do_sample": True, "temperature": 0.1, "seed": 0}]
)
def test_one_of_very_many_choices(t5, options):
    words = ["".join(letters) for letters in itertools.product("bdgklmnprst", "aeiou", "lmnrs")]
    choices = {"Es  regnet.", *(f"{a.title()} {b}" for a in words for b in words[:20])}
    outputs = [result.text for result in t5.generate(TEXTS, choices=choices, **GERMAN, **options)]
    assert set(outputs) <= choices and outputs[1] == "Es  regnet."


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"choices": []}, OptionError, "at least one"),
        ({"choices": "yes"}, OptionError, "a list"),
        ({"choices": ["ok", "{Ł}"]}, OptionError, "cannot spell"),
        ({"choices": ["ja </s> nein"]}, OptionError, "holds the end token"),
        ({"return_attention": True}, OptionError, "CTranslate2's option 'return_attention' is not supported"),
        ({"beam_size": 2}, OptionError, "Use num_beams"),
        ({"choices": ["a b", "a  b"]}, OptionError, "the same to the model"),
        ({"choices": ["one two three"], "max_new_tokens": 3}, OptionError, "needs 3 tokens.*leaves 2"),
        ({"choices": ["yes"], "min_new_tokens": 5}, OptionError, "ban every token"),
        ({"glossary": {"ferry": "Łódź"}}, InputError, "cannot spell the term 'Łódź'"),
        ({"glossary": {"ferry": "one two three"}, "max_new_tokens": 3}, InputError, "Raise max_new_tokens"),
        ({"glossary": {"ferry": ""}}, OptionError, "blank"),
        ({"glossary": {"a": "b"}, "do_sample": True}, OptionError, "do_sample cannot be used with glossary"),
        ({"protect": ["("]}, OptionError, "regular expressions"),
        ({"force_words_ids": [[5, 6, 7]], "max_new_tokens": 2}, OptionError, "force_words_ids needs 3"),
        ({"force_words_ids": [[5, 1]]}, OptionError, "end token"),
        ({"num_beams": 3, "num_beam_groups": 2, "diversity_penalty": 1}, OptionError, "multiple"),
        ({"logits_processor": [lambda ids, scores: scores - np.inf]}, OptionError, "ban every token"),
        ({"logits_processor": lambda ids, scores: scores - np.inf, "num_beams": 2}, OptionError, "ban every"),
        ({"logits_processor": [lambda ids, scores: None]}, OptionError, "must return the scores"),
        ({"prefix_allowed_tokens_fn": lambda index, ids: []}, OptionError, "allowed no token"),
        ({"logits_processor": [lambda ids, scores: 1 / 0]}, ZeroDivisionError, "zero"),
    ],
)
def test_bad_steering_is_refused_and_leaves_the_model_usable(t5, options, error, message):
    with pytest.raises(error, match=message):
        t5.generate(TEXTS[0], **options)
    assert t5.generate(TEXTS[1], **GERMAN).text == "Es regnet."


def test_forced_words_may_have_alternatives():
    ids = tiny_model("t5").generate(TEXTS[0], force_words_ids=[[40, 41], [[50], [51, 52]]]).token_ids
    pairs = list(itertools.pairwise(ids))
    assert (40, 41) in pairs and (50 in ids or (51, 52) in pairs)


@each_search
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_callbacks_and_stop_strings_give_transformers_tokens(family, beams):
    def processor(ids, scores):
        scores = scores * 1.0
        scores[:, 5 + ids.shape[1] % 7] += 2
        return scores

    def allowed(index, ids):
        return [token for token in range(1, 150) if token % 3 != (int(ids[-1]) + 1) % 3 or token < 3]

    model, common = tiny_model(family), {"num_beams": beams, **SHORT}
    for text in TEXTS:
        middle = model.generate(text, **common).text[3:6]
        stops = {"stop_strings": [middle, "zz"] if middle.isascii() and middle.strip() else "e"}
        for options in ({"logits_processor": [processor], "prefix_allowed_tokens_fn": allowed}, stops):
            assert model.generate(text, **common, **options).token_ids == oracle(
                family, text, **common, **options
            )


def test_each_input_has_its_index():
    results = tiny_model("t5").generate(
        ["a", "", "b c"], prefix_allowed_tokens_fn=lambda index, _: [20 + index], **SHORT
    )
    assert [set(result.token_ids) for result in results] == [{20}, set(), {22}]


@each_search
def test_max_time_ends_each_input(beams, monkeypatch):
    monkeypatch.setattr(stopping, "time", type("Clock", (), {"monotonic": itertools.count().__next__}))
    result = tiny_model("t5").generate(TEXTS[0], max_time=2.5, min_new_tokens=9, num_beams=beams)
    assert (len(result.token_ids), result.finish_reason) == (3, "length")


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 2.0, "target_prefix": "the old"},
        {
            "num_beams": 3,
            "num_return_sequences": 3,
            "renormalize_logits": True,
            "no_repeat_ngram_size": 1,
            "target_prefix": "the",
        },
        {"do_sample": True, "num_return_sequences": 2, "seed": 0},
        {"prompt_lookup_num_tokens": 3},
        {"glossary": {"ferry": "bridge"}},
    ],
)
def test_logprobs_are_the_models_own(options):
    result = tiny_model("t5").generate(TEXTS[0], logprobs=3, **SHORT, **options)
    source = transformers.AutoTokenizer.from_pretrained(tiny.checkpoint("t5"))(TEXTS[0], return_tensors="pt")
    for each in result.hypotheses:
        with torch.no_grad():
            output = load_reference(tiny.checkpoint("t5"))(**source, labels=torch.tensor([each.token_ids]))
        expected = output.logits[0].log_softmax(-1)
        assert each.token_logprobs == pytest.approx(
            expected[range(len(expected)), each.token_ids].tolist(), abs=1e-3
        )
        found, best = np.array(each.top_logprobs), expected.topk(3)
        assert found[..., 0].tolist() == best.indices.tolist()
        np.testing.assert_allclose(found[..., 1], best.values, atol=1e-3)


def test_the_command_takes_a_glossary_and_patterns_and_prints_logprobs_only_when_asked(tmp_path):
    (tmp_path / "terms.tsv").write_text("ferry\told boat\n")
    command = [
        "generate",
        str(tiny.export("t5")),
        "A ferry for {a} and ##b",
        "--json",
        "--max-new-tokens",
        "40",
    ]
    flags = [
        "--glossary",
        str(tmp_path / "terms.tsv"),
        "--protect",
        "--protect-pattern",
        r"##\w",
        "--logprobs",
        "1",
    ]
    plain, steered = (
        json.loads(CliRunner().invoke(app, command + more).stdout)
        for more in ([], [*flags, "--sequence-bias", "[[[5], -1]]"])
    )
    assert all(part in steered["text"] for part in ("old boat", "{a}", "##b"))
    assert len(steered["top_logprobs"]) == len(steered["token_ids"])
    assert list(plain) == ["text", "token_ids", "score", "finish_reason", "hypotheses"]

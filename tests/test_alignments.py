"""`generate(alignments=True)` and `Model.align`, as a caller sees them."""

import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seq2onnx
from seq2onnx.errors import InputError, OptionError
from seq2onnx.runtime.alignment import heads
from seq2onnx.runtime.notices import NO_HEAD_ALIGNS
from tests.support import tiny
from tests.support.warned import warned

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.errors.Seq2OnnxWarning")

GERMAN, FRENCH = "translate English to German: ", "translate English to French: "


@pytest.fixture(scope="module")
def model():
    return seq2onnx.load(tiny.export("t5"), precision="fp32", threads=1)


@pytest.fixture(scope="module")
def t5(external, exported):
    return seq2onnx.load(exported("google-t5/t5-small", precision="int8"), threads=1)


def linked(source, output, links):
    return [(source[a:b], output[c:d]) for a, b, c, d in links]


def seen_words(model, text, **options):
    """The words of an input that its links are chosen among."""
    group = model.runner.group(
        text, model.runner.settings({"alignments": True, "max_new_tokens": 24} | options)
    )
    model.runner.run([group])
    return [
        (start, text[start:stop]) for block in group.aligner.word_attention[0] for start, stop in block[0]
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 4},
        {"do_sample": True, "top_k": 1},
        {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 0.5},
        {"prompt_lookup_num_tokens": 4},
        {"glossary": {"email": "Nachricht"}},
        {"skip_special_tokens": False},
    ],
    ids=str,
)
def test_a_translations_words_are_linked_in_every_search(t5, options):
    text = f"{GERMAN}We will send the English teacher an email tomorrow."
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = t5.generate(text, alignments=True, **options)
    assert result.text == t5.generate(text, **options).text
    pairs = linked(text, result.text, result.alignments)
    assert {("We", "Wir"), ("an", "eine"), ("tomorrow", "morgen"), (".", ".")} <= set(pairs)
    assert min(result.alignments)[0] == len(GERMAN) and pairs[-1] == (".", ".")


def test_sentences_and_protected_spans_keep_their_places(t5):
    text = "<p>The house is red.\n\nThe house of {name} is at https://a.example/b now.</p>"
    result = t5.generate(text, prefix=GERMAN, split_sentences=True, protect=True, alignments=True)
    pairs = linked(text, result.text, result.alignments)
    assert {("{name}", "{name}"), ("https://a.example/b",) * 2, ("red", "rot")} <= set(pairs)
    houses = [link for link, pair in zip(result.alignments, pairs, strict=True) if pair == ("house", "Haus")]
    assert [link[::2] for link in houses] == [
        (text.index("house"), result.text.index("Haus")),
        (text.rindex("house"), result.text.rindex("Haus")),
    ]


def test_the_last_word_of_a_cut_output_is_linked(t5):
    text = "The old man bought a house."
    result = t5.generate(text, task="translation_en_to_de", num_beams=1, max_new_tokens=3, alignments=True)
    assert linked(text, result.text, result.alignments) == [("The", "Der"), ("old", "alte"), ("man", "Mann")]


def test_given_translations_are_aligned_as_generated_ones_are(t5):
    text = "The red house."
    result = t5.generate(text, prefix=FRENCH, alignments=True)
    same, other, blank = t5.align(text, [result.text, "Le bâtiment rouge.", " "], prefix=FRENCH)
    assert (same, blank) == (result.alignments, [])
    expected = [("The", "Le"), ("house", "bâtiment"), ("red", "rouge"), (".", ".")]
    assert linked(text, "Le bâtiment rouge.", other) == expected


@pytest.mark.parametrize("prefix", ["summarize: ", "cola sentence: "])
def test_a_task_that_is_no_translation_warns(t5, prefix):
    assert NO_HEAD_ALIGNS.text in warned(t5.generate, "The house is red.", prefix=prefix, alignments=True)


def test_a_random_model_warns_once(model):
    messages = warned(model.generate, ["the house", "a dog"], alignments=True, max_new_tokens=3)
    assert messages == warned(model.align, ["the house", "a dog"], "the house") == [NO_HEAD_ALIGNS.text]


def test_only_what_is_asked_for_is_there(model):
    assert model.generate("the house").alignments is None
    assert [result.alignments for result in model.generate(["", None, " "], alignments=True)] == [[]] * 3
    result = model.generate("the house", alignments=True, num_beams=3, num_return_sequences=3)
    assert len({tuple(each.alignments) for each in result.hypotheses}) > 1
    assert result.alignments == result.hypotheses[0].alignments


def test_truncation_leaves_the_words_that_the_model_saw():
    model, text = seq2onnx.load(tiny.export("byt5"), threads=1), "ab ab ab ab ab ab"
    assert seen_words(model, text, max_input_tokens=8, truncation=True) == [(0, "ab"), (3, "ab")]
    model.runner.tokenizer.truncates_left = True
    assert seen_words(model, text, max_input_tokens=8, truncation=True) == [(12, "ab"), (15, "ab")]


@pytest.mark.parametrize(
    ("family", "text", "options", "expected"),
    [
        ("t5gemma", "model", {"chat_template": True}, [(0, "model")]),
        ("madlad", " <2de> de", {}, [(7, "de")]),
        (
            "madlad",
            "<2de> One. <2fr> Fr.",
            {"split_sentences": True},
            [(6, "One"), (9, "."), (17, "Fr"), (19, ".")],
        ),
        (
            "nllb",
            "the <b>old",
            {"tgt_lang": "deu_Latn", "protect": True},
            [(0, "the"), (4, "<b>"), (7, "old")],
        ),
    ],
)
def test_templates_tags_and_language_codes_are_no_words(family, text, options, expected):
    assert seen_words(seq2onnx.load(tiny.export(family), threads=1), text, **options) == expected


PIECES = [
    "the",
    "house",
    "X1",
    "<b>",
    "</b>",
    "{a}",
    "%s",
    ". ",
    " ",
    "\n\n",
    "\xa0",
    "é",
    "\u0301",
    "今日",
    "</s>",
    "😀",
]


@settings(max_examples=120)
@given(
    st.lists(st.sampled_from(PIECES), max_size=14).map("".join), st.booleans(), st.booleans(), st.booleans()
)
def test_links_are_whole_words_of_any_text(model, text, split_sentences, protect, skips):
    options = {"split_sentences": split_sentences, "protect": protect, "skip_special_tokens": skips}
    options |= {"max_new_tokens": 40 if protect else 12, "num_beams": 1}
    result = model.generate(text, alignments=True, **options)
    assert result.text == model.generate(text, **options).text
    assert result.alignments == sorted(set(result.alignments), key=lambda link: (link[2], link[0]))
    for pair in linked(text, result.text, result.alignments):
        assert all(word and word == word.strip() for word in pair)


def test_the_choice_is_cached_by_model_and_prefix(tmp_path, monkeypatch):
    trials, run = [], heads._Trial.run
    monkeypatch.setattr(heads._Trial, "run", lambda trial: trials.append(1) or run(trial))
    monkeypatch.setenv("SEQ2ONNX_CACHE", str(tmp_path))

    def align(family="t5", text="the house", **options):
        before = len(trials)
        links = seq2onnx.load(tiny.export(family), threads=1).align(text, "a dog is old", **options)
        return len(trials) - before, links

    chosen, links = align()
    assert (chosen, align(), align(text="other text")[0]) == (1, (0, links), 0)
    assert (align(prefix="say: ")[0], align("bart")[0]) == (1, 1)
    for damage in ("", "[[], true]", "[[999], true]", '[["a"], true]', "7"):
        for path in (tmp_path / "alignment-heads").iterdir():
            path.write_text(damage)
        assert align() == (1, links)
    monkeypatch.setenv("SEQ2ONNX_CACHE", str(path))  # a file, in which nothing can be kept
    assert align() == (1, links)


def test_what_cannot_be_aligned_is_refused(model):
    on_onnx_runtime = seq2onnx.load(tiny.export("t5"), engine="onnxruntime", threads=1)
    with pytest.raises(OptionError, match="only the native engine"):
        on_onnx_runtime.generate("the house", alignments=True)
    with pytest.raises(OptionError, match="only the native engine"):
        on_onnx_runtime.align("the house", "the house")
    with pytest.raises(InputError, match="needs text"):
        model.generate([5, 6, 1], alignments=True)
    with pytest.raises(InputError, match="not token ids"):
        model.align("the house", [5, 6, 1])
    with pytest.raises(OptionError, match="align does not use num_beams"):
        model.align("the house", "the house", num_beams=2)
    with pytest.raises(OptionError, match="call generate"):
        model.stream("the house", alignments=True)

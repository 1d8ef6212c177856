"""`pipeline` against Transformers' own, with the same arguments."""

import subprocess
import sys

import pandas
import pytest
import transformers

import seq2onnx
from seq2onnx.errors import InputError, OptionError, Seq2OnnxWarning
from tests.support import tiny
from tests.support.checkpoints import load_reference

pytestmark = pytest.mark.filterwarnings("ignore:.*cut at the length limit")

TEXTS = ["The ferry leaves at noon , doesn 't it ?", "It is raining in the town."]
ARTICLE = (
    "The town's ferry stopped running on Monday after its engine failed. The council said that repairs would "
    "take three weeks, and that a bus would carry passengers around the lake until then."
)
SHORT = {"max_new_tokens": 8}


def both(task, model, **arguments):
    return [library.pipeline(task, model=str(model), **arguments) for library in (transformers, seq2onnx)]


def assert_same(pipelines, inputs, **arguments):
    expected, found = (each(inputs, **arguments) for each in pipelines)
    assert found == expected
    return found


@pytest.mark.parametrize(
    ("task", "name", "inputs", "arguments"),
    [
        ("translation_en_to_fr", "google-t5/t5-small", TEXTS, {}),
        ("summarization", "google-t5/t5-small", ARTICLE, {}),
        ("text2text-generation", "google-t5/t5-small", "translate English to German: Thank you.", {}),
        ("translation", "facebook/bart-base", TEXTS[0], {}),
        ("summarization", "facebook/bart-base", TEXTS[1], {"max_new_tokens": 12}),
        ("text2text-generation", "facebook/bart-base", "The ferry <mask> at noon.", {}),
    ],
)
def test_published_models_give_the_same_results(task, name, inputs, arguments):
    assert assert_same(both(task, name), inputs, **arguments)


@pytest.mark.parametrize("family", ["t5", "bart", "marian"])
def test_results_have_the_same_shapes(family):
    pipelines = both("summarization", tiny.checkpoint(family), batch_size=1, device=-1, **SHORT)
    for arguments in (
        {},
        {"num_return_sequences": 2},
        {"num_beams": 1, "clean_up_tokenization_spaces": True},
    ):
        for inputs in (TEXTS[0], TEXTS[:1], TEXTS):
            assert_same(pipelines, inputs, **arguments)
    assert_same(pipelines, TEXTS, stop_sequence="the", num_beams=1)
    expected, found = (list(each(text for text in TEXTS)) for each in pipelines)
    assert found == expected
    expected, found = (each(TEXTS[1], return_tensors=True, num_return_sequences=3) for each in pipelines)
    assert [each["summary_token_ids"].tolist() for each in found] == [
        each["summary_token_ids"].tolist() for each in expected
    ]


def test_lengths_override_one_another_as_in_transformers():
    source = tiny.checkpoint("t5")
    with pytest.warns(Seq2OnnxWarning, match="max_length=3 has no effect.*Pass max_new_tokens"):
        overruled = assert_same(both("text2text-generation", source), TEXTS, max_length=3, min_length=6)
    assert assert_same(both("text2text-generation", source, max_length=3), TEXTS) != overruled


def test_callbacks_see_batches_of_batch_size():
    arguments = {"prefix_allowed_tokens_fn": lambda row, ids: [*range(10 + 9 * row, 19 + 9 * row)], **SHORT}
    pipelines = both("text2text-generation", tiny.checkpoint("t5"))
    assert assert_same(pipelines, TEXTS, **arguments) != assert_same(
        pipelines, TEXTS, batch_size=2, **arguments
    )


def test_language_codes_are_arguments():
    pipelines = both(
        "translation", tiny.checkpoint("nllb"), src_lang="fra_Latn", tgt_lang="deu_Latn", **SHORT
    )
    assert assert_same(pipelines, TEXTS) != assert_same(
        pipelines, TEXTS, src_lang="deu_Latn", tgt_lang="fra_Latn"
    )
    with pytest.warns(Seq2OnnxWarning, match="no effect: tgt_lang"):
        assert_same(both("translation_en_to_de", tiny.checkpoint("t5")), TEXTS, tgt_lang="de", **SHORT)


def test_a_model_and_a_tokenizer_may_be_objects():
    source = tiny.checkpoint("t5")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, model_max_length=4)
    theirs = transformers.pipeline("summarization", str(source), tokenizer=tokenizer, **SHORT)
    for model in (
        load_reference(source),
        seq2onnx.AutoModelForSeq2SeqLM.from_pretrained(source),
        seq2onnx.load(source),
        source,
    ):
        pipelines = (
            theirs,
            seq2onnx.pipeline("summarization", model, tokenizer=tokenizer, device="cpu", **SHORT),
        )
        assert assert_same(pipelines, TEXTS, truncation=True) != assert_same(pipelines, TEXTS)
        assert pipelines[1].tokenizer is tokenizer


def test_a_column_with_empty_cells_gives_empty_texts():
    summarize = seq2onnx.pipeline("summarization", tiny.checkpoint("t5"), **SHORT)
    assert summarize(pandas.Series([None, TEXTS[0]])) == [{"summary_text": ""}, *summarize(TEXTS[0])]


def test_bad_arguments_are_refused_by_name():
    source = tiny.checkpoint("t5")
    for task, arguments, message in [
        ("fill-mask", {}, "task must be one of.*'fill-mask'"),
        (None, {}, "task must be one of"),
        ("translation", {"model": None}, "no default model"),
        ("summarization", {"penalty_alpha": 0.6}, "'penalty_alpha' is not supported"),
        ("summarization", {"model_kwargs": {"load_in_8bit": True}}, "'load_in_8bit'.*int8"),
        ("summarization", {"model": seq2onnx.load(source), "precision": "int8"}, "already loaded"),
    ]:
        with pytest.raises(OptionError, match=message):
            seq2onnx.pipeline(task, **{"model": source} | arguments)
    summarize = seq2onnx.pipeline("summarization", source)
    for inputs, message in [(["a", ["b"]], "At index 1: The input is a list"), (5, "Cannot read a int")]:
        with pytest.raises(InputError, match=message):
            summarize(inputs)


def test_neither_stand_in_imports_pytorch():
    program = f"""
import sys
from seq2onnx import AutoModelForSeq2SeqLM, pipeline
model = AutoModelForSeq2SeqLM.from_pretrained({str(tiny.export("t5"))!r})
model.generate([[5, 6], [7, 8]], logits_processor=[lambda ids, scores: scores], do_sample=True)
pipeline("summarization", model)("a cat", return_tensors=True)
print(sorted(sys.modules.keys() & {{"torch", "transformers", "onnx"}}))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr

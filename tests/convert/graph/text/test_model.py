"""text_model.onnx in bare ONNX Runtime."""

import shutil

import numpy as np
import onnx
import pytest
from transformers import AutoTokenizer

import seq2onnx
from seq2onnx.convert.graph.single_file import saving
from seq2onnx.convert.graph.text import tokenizer as graph_tokenizer
from seq2onnx.convert.graph.text import unigram
from seq2onnx.errors import CheckError, InputError, OptionError, Seq2OnnxWarning, TokenizerError
from seq2onnx.runtime.ort.single_file import from_bytes, run, text_feed
from tests.consumers.oracle import LANGUAGES, Oracle, texts_for
from tests.support import tiny
from tests.support.single_file import open_loop
from tests.support.tokenizer_folders import patch_json
from tests.support.vocabularies import ENGLISH

TEXTS = [ENGLISH[1], "Hello"]


@pytest.fixture
def text_model(exported):
    def open_file(family, **options):
        return open_loop(
            exported(tiny.checkpoint(family), with_tokenizer=True, **options) / "text_model.onnx"
        )

    return open_file


@pytest.mark.parametrize(
    "family", ["t5", "madlad", "byt5", "bart", "mbart", "marian", "m2m100", "pegasus", "t5gemma", "t5gemma2"]
)
def test_text_alone_gives_transformers_text(family, text_model):
    settings, texts = {"num_beams": 3, "max_new_tokens": 9}, texts_for(family)
    tag = {"tgt_lang": "de"} if family == "madlad" else {}
    session = text_model(family, **settings, **LANGUAGES.get(family, {}), **tag)
    assert [(value.name, value.type) for value in session.get_inputs()] == [("text", "tensor(uint8)")]
    assert not session.get_overridable_initializers()
    outputs, oracle = run(session, text_feed(texts)), Oracle(tiny.checkpoint(family), family)
    assert list(outputs) == ["output", "input_ids", "sequences", "scores"]
    assert outputs["input_ids"].tolist() == oracle.encode(texts).input_ids.tolist()
    assert outputs["sequences"].tolist() == oracle.ids(texts, **settings)
    assert from_bytes(outputs["output"]) == oracle.texts(texts, **settings)


@pytest.mark.parametrize(
    ("family", "codes"), [("nllb", "deu_Latn fra_Latn"), ("mbart", "de_DE ja_XX"), ("madlad", "de ja")]
)
def test_each_call_can_choose_length_beams_and_language(family, codes, exported, text_model):
    session = text_model(family, required_inputs=True)
    model = seq2onnx.load(exported(tiny.checkpoint(family), with_tokenizer=True, required_inputs=True))
    for code, beams in zip(codes.split(), (1, 3), strict=True):
        expected = model.generate(TEXTS, tgt_lang=code, num_beams=beams, max_new_tokens=7)
        outputs = run(session, text_feed(TEXTS, code), 7, beams)
        assert from_bytes(outputs["output"]) == [result.text for result in expected]
        assert outputs["sequences"][0, 1 : 1 + len(expected[0].token_ids)].tolist() == expected[0].token_ids
    with pytest.raises(InputError, match="tgt_lang must be a code such as"):
        run(session, text_feed(TEXTS, codes[:1]))


@pytest.mark.parametrize("family", ["nllb", "madlad"])
def test_a_call_without_a_language_is_refused_if_the_export_had_none(family, text_model):
    with pytest.raises(InputError, match="tgt_lang is needed"):
        run(text_model(family, required_inputs=True), text_feed(TEXTS))


def test_a_text_may_start_with_its_own_tag(text_model):
    session, theirs = (
        text_model("madlad", required_inputs=True),
        AutoTokenizer.from_pretrained(tiny.checkpoint("madlad")),
    )
    for texts, code in [([" <2fr> Hello", "Hello"], "fr"), (["<2fr> Hello"] * 2, None)]:
        assert (
            run(session, text_feed(texts, code), 1)["input_ids"].tolist()
            == [theirs("<2fr> Hello").input_ids] * 2
        )
    with pytest.raises(InputError, match="the tag of another language than tgt_lang"):
        run(session, text_feed(["<2fr> Hello"], "de"))
    with pytest.raises(InputError, match="a language tag that the model does not have"):
        run(session, text_feed(["<2xx> Hello"], "de"))


def test_the_prefix_and_truncation_are_built_in(text_model):
    with pytest.warns(Seq2OnnxWarning, match="max_input_tokens, truncation"):
        session = text_model(
            "t5", prefix="summarize: ", max_input_tokens=20, truncation=True, max_new_tokens=2
        )
    theirs, texts = AutoTokenizer.from_pretrained(tiny.checkpoint("t5")), ["Hello", "house " * 9999]
    expected = theirs([f"summarize: {text}" for text in texts], padding=True, truncation=True, max_length=20)
    assert run(session, text_feed(texts))["input_ids"].tolist() == expected.input_ids


def test_a_blank_row_gives_a_blank_output(text_model):
    session = text_model("bart", required_inputs=True)
    (alone,) = from_bytes(run(session, text_feed(["Hello"]), 5)["output"])
    assert alone
    assert from_bytes(run(session, text_feed(["", "Hello", " \n\ufeff"]), 5)["output"]) == ["", alone, ""]
    assert run(session, text_feed([""]), 5)["output"].shape == (1, 0)


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        *(([bad], "text is not valid UTF-8") for bad in (b"caf\xe9", b"\x80", b"\xc0\xaf", b"\xed\xa0\x80")),
        ([b"a\xc3", b"\xa9b"], "text is not valid UTF-8"),
        ([b"~" * 299], "a text exceeds the limit of 300 tokens"),
        ([b" " * 100_000], "a text exceeds the limit of 9600 characters"),
        ([], "text has no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_by_name(rows, problem, text_model):
    text = np.array([list(row) for row in rows], np.uint8).reshape(len(rows), len(rows[0]) if rows else 0)
    with pytest.raises(InputError, match=problem):
        run(text_model("bart", required_inputs=True), {"text": text}, 1)


def test_a_text_at_the_limit_is_taken(text_model):
    outputs = run(text_model("bart", required_inputs=True), text_feed(["~" * 298]), 1)
    assert outputs["input_ids"].shape == (1, 300)


def test_the_file_uses_only_the_operators_that_model_onnx_may(exported):
    def domains(graph):
        nested = (domains(attribute.g) for node in graph.node for attribute in node.attribute)
        return {(node.domain, node.op_type) for node in graph.node if node.domain}.union(*nested)

    folder = exported(tiny.checkpoint("t5"), with_tokenizer=True, single_file=True, max_new_tokens=6)
    text, ids = (onnx.load(folder / name) for name in ("text_model.onnx", "model.onnx"))
    assert domains(text.graph) == domains(ids.graph)
    assert text.opset_import == ids.opset_import


def test_weights_may_lie_in_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "SELF_CONTAINED_BYTES", 1000)
    folder = seq2onnx.export(tiny.checkpoint("t5"), tmp_path / "out", with_tokenizer=True, max_new_tokens=5)
    assert (folder / "text_model.onnx_data").exists()
    results = (
        seq2onnx.load(path).generate("Hello", max_new_tokens=5)
        for path in (folder, folder / "text_model.onnx")
    )
    assert next(results) == next(results)


def test_an_inexpressible_tokenizer_fails_before_any_weight_is_written(tmp_path):
    checkpoint, steps = shutil.copytree(tiny.checkpoint("t5"), tmp_path / "checkpoint"), []
    patch_json(checkpoint / "tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.raises(TokenizerError, match="a Lowercase normalizer"):
        seq2onnx.export(
            checkpoint, tmp_path / "out", with_tokenizer=True, progress=lambda *step: steps.append(step)
        )
    assert not steps
    assert not (tmp_path / "out").exists()


def test_a_setting_that_the_graph_lacks_is_refused(tmp_path):
    with pytest.raises(
        OptionError, match=r"text_model.onnx cannot honour repetition_penalty.*--with-tokenizer"
    ):
        seq2onnx.export(tiny.checkpoint("t5"), tmp_path, with_tokenizer=True, repetition_penalty=2)


@pytest.mark.parametrize("part", ["tokenizer", "detokenizer"])
def test_the_self_check_catches_a_wrong_graph(part, tmp_path, monkeypatch):
    if part == "tokenizer":
        monkeypatch.setattr(unigram, "_best_last_lengths", lambda _, is_barrier: is_barrier.filled(1))
    else:
        monkeypatch.setattr(graph_tokenizer, "SPACED", ())
    with pytest.raises(CheckError, match=f"text_model.onnx fails the check of its {part}: .* instead of"):
        seq2onnx.export(tiny.checkpoint("t5"), tmp_path / "out", with_tokenizer=True, max_new_tokens=3)

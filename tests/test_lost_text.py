"""No text is lost or invented without a word."""

import shutil
import warnings

import numpy as np
import pytest
from transformers import AutoTokenizer

import seq2onnx
from seq2onnx.errors import FolderError
from seq2onnx.runtime.protocol import Limits
from tests.support import tiny
from tests.support.copying import copying_model
from tests.support.engines import ScriptedEngine
from tests.support.tokenizer_folders import TARGETS, checkpoint_folder, patch_json
from tests.support.vocabularies import write_marian
from tests.support.warned import warned

TEXT = "the small house"


def copier(tmp_path, family="t5", **tokenizer_config):
    return copying_model(checkpoint_folder(tmp_path, family, **tokenizer_config))


@pytest.mark.external
def test_t5_small_names_the_characters_that_it_lacks(exported):
    model = seq2onnx.load(exported("google-t5/t5-small"))
    texts = ["Hello {name}", "Good morning", "Łukasz", "<unk> is a word here"]
    [message] = warned(model.generate, texts, max_new_tokens=1)
    assert message.startswith("2 of 4 inputs had characters") and "'{', '}', 'Ł'." in message


@pytest.mark.parametrize("family", ["t5", "mt5", "marian", "m2m100", "nllb", "pegasus"])
def test_unknown_characters_are_one_warning_in_every_call(tmp_path, family):
    model = copier(tmp_path, family, tgt_lang=TARGETS.get(family))
    text, short = "the ☃☃ house Ł", {"max_new_tokens": 40}
    for messages in (
        warned(model.generate, text, **short),
        warned(model.generate, f"The house. {text}.", split_sentences=True, **short),
        warned(model.generate, "house", prefix=text, **short),
        warned(model.generate, "house", target_prefix=text, **short),
        warned(model.score, text, "house"),
        warned(model.score, "house", text),
        warned(lambda: list(model.stream(text, **short))),
    ):
        assert len(messages) == 1 and "never saw them: '☃', 'Ł'." in messages[0]


@pytest.mark.parametrize("family", ["bart", "byt5"])
def test_a_vocabulary_of_bytes_lacks_nothing(tmp_path, family):
    assert warned(copier(tmp_path, family).generate, "the ☃ <unk> Ł", max_new_tokens=40) == []


def test_a_long_list_of_unknown_characters_is_cut(tmp_path):
    [message] = warned(copier(tmp_path).generate, [chr(0x410 + index) for index in range(30)])
    assert message.startswith("30 of 30 inputs") and "'Ж', 'З', and more." in message


def test_an_output_id_that_the_tokenizer_lacks_warns(tmp_path):
    model = copying_model(checkpoint_folder(tmp_path, "t5"), spare_ids=10)
    known = model.runner.tokenizer.encode([TEXT])[0]
    lacking = model.runner.engine.limits.target_vocabulary - 1
    [message] = warned(model.generate, [[lacking, *known], known])
    assert message.startswith("1 of 2 outputs had token ids") and f"{lacking}." in message
    assert "--tokenizer" in message
    assert len(warned(lambda: list(model.stream([lacking, *known])))) == 1


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["t5", "bart", "marian", "mbart"])
def test_rows_of_a_padded_batch_give_what_their_texts_give(family, side):
    model = seq2onnx.load(tiny.export(family, ("fp32",)))
    reference = AutoTokenizer.from_pretrained(tiny.checkpoint(family), padding_side=side, tgt_lang="de_DE")
    texts, language = [TEXT, "How old are you?"], {"tgt_lang": "de_DE"} if family == "mbart" else {}
    rows = reference(texts, padding="max_length", max_length=60, return_tensors="np").input_ids
    options = {"max_new_tokens": 6, "output_scores": True, **language}
    assert model.generate(rows, **options) == model.generate(texts, **options)
    if side == "right":
        labels = reference(
            text_target=texts, padding="max_length", max_length=60, return_tensors="np"
        ).input_ids
        expected = model.score(texts, texts, **language)
        assert model.score(rows, labels, **language) == expected
        assert (
            model.score(rows, np.where(labels == reference.pad_token_id, -100, labels), **language)
            == expected
        )


def test_padding_does_not_count_against_the_limit(tmp_path):
    model = copier(tmp_path)
    ids = model.runner.tokenizer.encode([TEXT])[0]
    assert model.generate(ids + [0] * 40, max_input_tokens=len(ids)).text == TEXT


@pytest.mark.parametrize("blank", ["", " ", "\r\n\t", "\xa0\u3000", "\ufeff\u200b"])
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"target_prefix": "a"}, {"do_sample": True}], ids=str
)
def test_a_blank_text_gives_an_empty_result(tmp_path, blank, options):
    model, options = copier(tmp_path, "byt5"), {"prefix": "say: ", **options}
    result = model.generate(blank, **options)
    assert (result.text, result.token_ids, result.finish_reason) == ("", [], "stop")
    assert model.generate(["house", blank], **options)[1] == result
    assert list(model.stream(blank, **options)) == []


@pytest.mark.parametrize("words", [20, 2000, 200_000])
@pytest.mark.parametrize("family", ["t5", "bart", "marian"])
def test_truncation_on_the_left_keeps_the_last_tokens(tmp_path, family, words):
    model = copier(tmp_path, family, truncation_side="left")
    text = "house " * words + "How old are you?"
    reference = AutoTokenizer.from_pretrained(tmp_path / "checkpoint")
    expected = reference(text[-200:], truncation=True, max_length=4).input_ids
    assert model.generate(text, truncation=True, max_input_tokens=4, max_new_tokens=4).token_ids == expected
    assert model.score("a", text, truncation=True, max_input_tokens=4)[0].token_ids == (
        reference(text_target=text[-200:], truncation=True, max_length=4).input_ids
    )


def test_a_prefix_in_the_checkpoints_config_is_named_when_an_input_lacks_it(tmp_path):
    checkpoint = shutil.copytree(tiny.checkpoint("t5"), tmp_path / "checkpoint")
    patch_json(checkpoint / "config.json", prefix="summarize: ")
    model = seq2onnx.load(seq2onnx.export(checkpoint, tmp_path / "export", check=False))
    [message] = warned(model.generate, [TEXT, TEXT], max_new_tokens=1)
    assert "'summarize: '" in message and "--prefix" in message
    assert warned(model.score, TEXT, TEXT) == [message]
    assert warned(model.generate, TEXT, prefix="summarize: ", max_new_tokens=1) == []
    assert warned(model.generate, [f"summarize: {TEXT}", [5, 1], ""], max_new_tokens=1) == []


def test_nan_scores_are_the_same_error_from_score_and_generate(tmp_path):
    model = copier(tmp_path)
    size = model.runner.engine.limits.target_vocabulary
    model.runner.engine = ScriptedEngine(lambda *_: np.full(size, np.nan), Limits(size, size))
    for call in (model.generate, lambda text: model.score(text, text)):
        with warnings.catch_warnings(), pytest.raises(FolderError, match="NaN scores"):
            warnings.simplefilter("ignore", RuntimeWarning)
            call(TEXT)


def test_outputs_cut_at_a_limit_that_the_caller_did_not_set_are_one_warning(tmp_path):
    model, texts = copier(tmp_path, "byt5"), ["a" * 300, "house", "b" * 300]
    assert warned(model.generate, texts) == [
        "2 of 3 outputs were cut at the length limit. Raise max_new_tokens to get the rest."
    ]
    assert warned(model.generate, texts[0])[0].startswith("The output was cut")
    assert warned(model.generate, texts, max_new_tokens=3) == warned(model.generate, texts[1]) == []


def test_a_cut_at_the_models_own_limit_warns_whatever_the_caller_set(tmp_path):
    model = copying_model(checkpoint_folder(tmp_path, "byt5"), target_length=5)
    [message] = warned(model.generate, TEXT, max_new_tokens=100)
    assert "the most this model can write" in message


@pytest.mark.external
def test_a_generated_unknown_token_is_told_of(exported):
    model, german = seq2onnx.load(exported("google-t5/t5-small")), {"prefix": "translate English to German: "}
    [message] = warned(model.generate, ["Open the door.", "It is raining."], **german)
    assert message.startswith("1 of 2 outputs had the unknown token") and "<unk>ffn" in message
    assert warned(lambda: list(model.stream("Open the door.", **german)))
    assert not warned(model.generate, "Open the door.", skip_special_tokens=False, **german)
    assert not warned(model.generate, "Open the door.", suppress_tokens=[2], **german)


def sources_of(model, text, **options):
    group = model.runner.group(text, model.runner.settings({"split_sentences": True, **options}))
    return [request.source for request in group.requests]


@pytest.mark.external
def test_every_sentence_gets_the_task_prefix_that_the_text_starts_with(exported):
    model, prefix = seq2onnx.load(exported("google-t5/t5-small")), "translate English to German: "
    text = "It is raining. The house is wonderful."
    assert sources_of(model, prefix + text) == sources_of(model, text, prefix=prefix)


def test_every_sentence_gets_the_language_tag_and_the_saved_language_decides_its_end(tmp_path):
    write_marian(tmp_path, [">>fr<<", ">>es<<"])
    patch_json(tmp_path / "tokenizer_config.json", source_lang="de")
    model, text = copying_model(tmp_path), "Das Fest ist am 9. Mai. Wir kaufen Brot bzw. Kuchen."
    assert len(sources_of(model, text)) == 2
    assert sources_of(model, f">>fr<< {text}") == sources_of(model, text, tgt_lang="fr")
    assert sources_of(model, f">>fr<< Ja.\n>>es<< {text}")[1:] == sources_of(model, text, tgt_lang="es")

"""Whatever copies of the embedding a file holds, the model is the one that the saving release loads."""

import shutil
import warnings

import numpy as np
import pytest
import torch

import seq2onnx
from seq2onnx.convert import reference
from seq2onnx.errors import Seq2OnnxWarning
from tests.support import tiny, transformers5
from tests.support.checkpoints import load_reference
from tests.support.specs import (
    assert_same_log_probabilities,
    describe,
    edit_json,
    read_tensors,
    spec_of,
    write_tensors,
)

SOURCE, TARGET = tiny.random_ids(0, 11, 7)
NAMES = {"s": "shared", "e": "encoder.embed_tokens", "d": "decoder.embed_tokens", "h": "lm_head"}
SEPARATE = {"share_encoder_decoder_embeddings": False}


def with_different_tables(source, folder, letters, **config):
    """A copy that holds these tensors of `NAMES`, each with values of its own."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", **config)
    tensors, random = read_tensors(folder), torch.Generator().manual_seed(0)
    tables = [name for name in tensors if name.removesuffix(".weight").endswith(tuple(NAMES.values()))]
    table, wrapper = tensors[tables[-1]], "model." if tables[-1].startswith("model.") else ""
    tensors = {name: tensor for name, tensor in tensors.items() if name not in tables}
    for letter in letters:
        name = f"{'' if letter == 'h' else wrapper}{NAMES[letter]}.weight"
        tensors[name] = table[torch.randperm(len(table), generator=random)]
    write_tensors(folder, tensors)
    return folder


def assert_same_as_transformers_5(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error", Seq2OnnxWarning)
        found = reference.log_softmax(reference.logits(spec_of(folder), SOURCE, TARGET))
    expected = transformers5.call(transformers5.log_probabilities, folder, SOURCE, TARGET)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-4)


def test_a_stale_head_in_a_marian_file_gives_way_to_the_embedding(tmp_path):
    source = with_different_tables(tiny.checkpoint("marian"), tmp_path / "source", "sh")
    with pytest.warns(Seq2OnnxWarning, match="lm_head.weight differs from model.shared.weight"):
        model = seq2onnx.load(seq2onnx.export(source, tmp_path / "export"))
    expected = load_reference(source).generate(torch.tensor([SOURCE]), max_new_tokens=12)[0, 1:].tolist()
    assert model.generate(SOURCE, max_new_tokens=12).token_ids == expected


@pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")
@pytest.mark.parametrize(
    ("family", "config", "tied_layouts"),
    [
        *[(family, {}, "sh sedh dh ed") for family in ("t5", "mt5", "umt5", "bart", "marian", "pegasus")],
        # Transformers 4.57 cannot load these without `shared`.
        *[(family, {}, "sh sedh") for family in ("longt5_local", "mbart", "m2m100")],
        ("marian", SEPARATE, "edh"),
    ],
    ids=str,
)
def test_transformers_4_overwrites_what_is_tied(tmp_path, family, config, tied_layouts):
    untied_layouts = ["edh"] if config else ["edh", "sedh"]
    for tied, layouts in ((True, tied_layouts.split()), (False, untied_layouts)):
        for letters in layouts:
            source, folder = tiny.checkpoint(family, **config), tmp_path / f"{tied}-{letters}"
            with_different_tables(source, folder, letters, tie_word_embeddings=tied)
            assert_same_log_probabilities(spec_of(folder), load_reference(folder), tolerance=1e-3)


@pytest.mark.parametrize(
    "family", ["t5", "t5v1_1", "mt5", "madlad", "umt5", "longt5_local", "bart", "marian", "nllb", "pegasus"]
)
def test_transformers_5_uses_every_table_in_the_file(tmp_path, family):
    saved = transformers5.call(transformers5.resave, tiny.checkpoint(family), tmp_path / "saved")
    assert describe(spec_of(saved)) == describe(spec_of(tiny.checkpoint(family)))
    assert_same_as_transformers_5(saved)
    for letters in ("sh", "sd", "sedh"):
        assert_same_as_transformers_5(with_different_tables(saved, tmp_path / letters, letters))


def test_the_release_that_last_saved_the_weights_decides(tmp_path):
    original = tiny.checkpoint("t5v1_1")
    saved = transformers5.call(transformers5.resave, original, tmp_path / "saved")
    # To Transformers 4 this is a tied model, whose output is scaled. It passes scale_decoder_outputs on.
    model = load_reference(saved)
    model.save_pretrained(tmp_path / "again")
    assert_same_log_probabilities(spec_of(tmp_path / "again"), model)
    model.config.save_pretrained(saved)
    assert describe(spec_of(saved)) == describe(spec_of(original))

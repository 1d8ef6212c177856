import json
import shutil
import warnings

import pytest
from transformers import BartConfig, GenerationConfig

import seq2onnx
from seq2onnx.errors import FolderError, Seq2OnnxWarning
from seq2onnx.options import GenerationOptions, read_defaults
from tests.support import tiny
from tests.support.specs import edit_json

pytestmark = pytest.mark.filterwarnings("error::seq2onnx.errors.Seq2OnnxWarning")


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content), encoding="utf-8-sig")
    return folder


def test_the_generation_config_replaces_the_config_but_for_missing_token_ids(tmp_path):
    config = {"num_beams": 8, "min_length": 4, "decoder_start_token_id": 0, "prefix": " "}
    expected = GenerationOptions(num_beams=8, min_length=4, decoder_start_token_id=0)
    assert read_defaults(write(tmp_path, config=config)) == expected
    write(tmp_path, generation_config={"num_beams": 2})
    assert read_defaults(tmp_path) == GenerationOptions(num_beams=2, decoder_start_token_id=0)


@pytest.mark.parametrize(("config", "beams"), [({"num_beams": 8}, 8), ({"forced_eos_token_id": 2}, 2)])
def test_the_config_replaces_a_generation_config_that_was_made_from_it(tmp_path, config, beams):
    """Only if it has a setting that is not its class's default."""
    saved = {"_from_model_config": True, "num_beams": 2}
    write(tmp_path, config={"model_type": "bart", **config}, generation_config=saved)
    assert read_defaults(tmp_path).num_beams == beams


@pytest.mark.parametrize("config", [BartConfig(), GenerationConfig()])
def test_defaults_that_transformers_writes_out_change_nothing(tmp_path, config):
    options = read_defaults(write(tmp_path, config=config.to_dict()))
    assert (options.length_limits(), options.top_k) == ((0, 257), 50)


@pytest.mark.parametrize("setting", [{"num_beam_groups": 2}, {"top_p": 7}, {"num_return_sequences": 3}])
def test_settings_that_cannot_be_honoured_warn(tmp_path, setting):
    with pytest.warns(Seq2OnnxWarning, match=next(iter(setting))):
        options = read_defaults(write(tmp_path, generation_config={"num_beams": 2, **setting}))
    assert options == GenerationOptions(num_beams=2)


@pytest.mark.parametrize("content", ["{", "[]"])
def test_a_broken_file_is_named(tmp_path, content):
    (tmp_path / "generation_config.json").write_text(content)
    with pytest.raises(FolderError, match="generation_config"):
        read_defaults(tmp_path)


@pytest.mark.parametrize(
    ("saved", "given", "length", "top_k"),
    [
        ({}, {"max_length": 20}, 20, 50),
        ({"max_length": 20}, {}, 257, 50),
        ({"max_length": 20, "transformers_version": "5.27.1"}, {}, 20, 50),
        ({"max_length": 30, "top_k": 5}, {"max_length": 20, "top_k": 50}, 20, 50),
        ({"top_k": None}, {}, 257, 0),
    ],
    ids=str,
)
def test_an_export_tells_a_chosen_value_from_transformers_placeholder(tmp_path, saved, given, length, top_k):
    source = shutil.copytree(tiny.checkpoint("t5"), tmp_path / "source")
    edit_json(source / "generation_config.json", **saved)
    folder = seq2onnx.export(source, tmp_path / "export", check=False, **given)
    options = read_defaults(folder)
    assert (options.length_limits()[1], options.top_k) == (length, top_k)
    assert GenerationConfig.from_pretrained(folder).max_length == length
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(length|limit)")
        assert len(seq2onnx.load(folder).generate([5, 6, 1], suppress_tokens=[1]).token_ids) == length - 1

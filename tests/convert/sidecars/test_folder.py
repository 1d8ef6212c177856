import json

import pytest
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from seq2onnx.convert.checkpoint import open_checkpoint
from seq2onnx.convert.families import build_spec
from seq2onnx.convert.sidecars import write_sidecars
from seq2onnx.errors import OptionError, TokenizerError
from seq2onnx.sources.hub import locate
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.config import FILE_NAMES
from tests.support.checkpoints import load_reference, make_checkpoint
from tests.support.tokenizer_folders import patch_json
from tests.support.vocabularies import ENGLISH, FAMILIES, write_tokenizer

TOKEN_KEYS = ("eos_token_id", "pad_token_id", "forced_bos_token_id", "forced_eos_token_id")


def write(checkpoint, precisions=("fp32",), tokenizer=None, **generation):
    opened, folder = open_checkpoint(locate(checkpoint)), checkpoint.with_name("export")
    folder.mkdir(exist_ok=True)
    write_sidecars(folder, opened, build_spec(opened), list(precisions), tokenizer, generation)
    return folder


def read(folder, name="generation_config.json"):
    return json.loads((folder / name).read_text())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("has_generation_file", [True, False])
def test_every_family_gets_configs_that_consumers_read(tmp_path, family, has_generation_file):
    checkpoint = make_checkpoint(tmp_path / "model", family)
    if not has_generation_file:
        (checkpoint / "generation_config.json").unlink()
    folder = write(checkpoint)
    attention = build_spec(open_checkpoint(locate(checkpoint))).decoder.layers[0].attention
    config = AutoConfig.from_pretrained(folder)
    # The way Optimum sizes its first cache.
    assert config.num_attention_heads == attention.kv_heads
    assert config.hidden_size // config.num_attention_heads == attention.head_size
    ours, theirs = GenerationConfig.from_pretrained(folder), load_reference(checkpoint).generation_config
    assert [getattr(ours, key) for key in TOKEN_KEYS] == [getattr(theirs, key) for key in TOKEN_KEYS]
    start = theirs.bos_token_id if theirs.decoder_start_token_id is None else theirs.decoder_start_token_id
    assert ours.decoder_start_token_id == start


def test_transformers_js_is_told_the_precision_the_data_files_and_the_depth(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "model", "t5", num_layers=2, num_decoder_layers=2)
    saved = read(checkpoint, "config.json")
    del saved["num_decoder_layers"], saved["is_encoder_decoder"]
    (checkpoint / "config.json").write_text(json.dumps(saved))
    config = read(write(checkpoint, ["int8", "fp32"]), "config.json")
    assert (config["num_decoder_layers"], config["is_encoder_decoder"]) == (2, True)
    assert config["transformers.js_config"] == {
        "dtype": "q8",
        "use_external_data_format": {
            "encoder_model_quantized.onnx": 1,
            "decoder_model_merged_quantized.onnx": 1,
            "encoder_model.onnx": 1,
            "decoder_model_merged.onnx": 1,
        },
    }


def test_the_default_length_yields_to_a_callers_own(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "model", "t5")
    model, inputs = (
        load_reference(checkpoint),
        AutoTokenizer.from_pretrained(checkpoint)("a", return_tensors="pt"),
    )
    model.generation_config = GenerationConfig.from_pretrained(write(checkpoint))
    limits = [{}, {"max_length": 7}, {"max_new_tokens": 9}]
    assert [model.generate(**inputs, suppress_tokens=[1], **limit).shape[1] for limit in limits] == [
        257,
        7,
        10,
    ]


def test_the_default_length_fits_the_position_table(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "model", "bart", max_position_embeddings=40)
    assert read(write(checkpoint))["max_length"] == 40


def test_settings_move_out_of_an_old_config_and_can_be_overridden(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "model", "bart")
    (checkpoint / "generation_config.json").unlink()
    patch_json(
        checkpoint / "config.json", num_beams=4, max_length=30, top_k=50, force_bos_token_to_be_generated=True
    )
    settings = read(write(checkpoint))
    assert (settings["num_beams"], settings["max_length"], settings["forced_bos_token_id"]) == (4, 30, 0)
    folder = write(checkpoint, num_beams=1, max_new_tokens=12)
    assert (read(folder)["num_beams"], read(folder)["max_new_tokens"]) == (1, 12)
    assert not {"max_length", "top_k"} & set(read(folder))
    assert not {"max_length", "num_beams"} & set(read(folder, "config.json"))


def test_languages_given_at_export_become_the_defaults(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "model", "nllb")
    folder = write(checkpoint, src_lang="fra_Latn", tgt_lang="deu_Latn")
    theirs = AutoTokenizer.from_pretrained(checkpoint, src_lang="fra_Latn")
    assert read(folder)["forced_bos_token_id"] == theirs.convert_tokens_to_ids("deu_Latn")
    assert Tokenizer.load(folder).encode(ENGLISH) == theirs(ENGLISH).input_ids
    with pytest.raises(OptionError, match="deu_Latn"):
        write(checkpoint, tgt_lang="de")


def test_a_checkpoint_without_a_tokenizer_needs_one_named(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "model", "t5")
    for name in FILE_NAMES:
        (checkpoint / name).unlink(missing_ok=True)
    with pytest.raises(TokenizerError, match="--tokenizer"):
        write(checkpoint)
    write_tokenizer(tmp_path / "other", "t5")
    folder = write(checkpoint, tokenizer=locate(tmp_path / "other"))
    assert (
        Tokenizer.load(folder).encode(ENGLISH)
        == AutoTokenizer.from_pretrained(tmp_path / "other")(ENGLISH).input_ids
    )

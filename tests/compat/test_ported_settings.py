"""A setting that Transformers obeys is obeyed or refused, wherever a script puts it."""

import copy
import json
import pickle
import shutil

import pytest
import torch
import transformers

import seq2onnx
from seq2onnx.errors import InputError, OptionError, Seq2OnnxWarning
from tests.support import tiny
from tests.support.specs import edit_json
from tests.support.warned import warned

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*cut at the length limit"),
    pytest.mark.filterwarnings("ignore:You have modified the pretrained model configuration"),
]

TEXTS = ["the house is small and the garden is large", "a cat", "it is raining in the town"]


def load_both(source, **arguments):
    return [
        each.AutoModelForSeq2SeqLM.from_pretrained(source, **arguments) for each in (transformers, seq2onnx)
    ]


def batch_for(source, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **settings)
    return tokenizer(TEXTS, padding=True, return_tensors="pt")


def same_sequences(models, batch, **arguments):
    expected, found = (model.generate(**batch, **arguments).tolist() for model in models)
    assert found == expected
    return found


def edited_checkpoint(tmp_path, family, config=None, generation=None):
    folder = shutil.copytree(tiny.checkpoint(family), tmp_path / "checkpoint")
    edit_json(folder / "config.json", **config or {})
    edit_json(folder / "generation_config.json", **generation or {})
    return folder


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize(
    "changes",
    [
        {"num_beams": 4},
        {"min_length": 18},
        {"forced_bos_token_id": 9},
        {"max_length": 5, "forced_eos_token_id": None},
        {"num_beams": 2, "max_new_tokens": 4, "decoder_start_token_id": 7},
    ],
    ids=" ".join,
)
def test_changes_to_the_models_config_apply(family, changes):
    models, batch = load_both(tiny.checkpoint(family)), batch_for(tiny.checkpoint(family))
    plain = same_sequences(models, batch)
    for model in models:
        model.config.update(changes)
    assert same_sequences(models, batch) != plain
    for model in models:
        model.config.no_repeat_ngram_size = 1
    same_sequences(models, batch)
    assert not [each for each in warned(models[1].generate, **batch) if "no effect" in each]


@pytest.mark.parametrize("case", ["own generation config", "changed generation config", "no older setting"])
def test_a_change_to_the_config_that_transformers_ignores_gets_a_warning(tmp_path, case):
    source = edited_checkpoint(
        tmp_path, "t5", generation={"_from_model_config": case != "own generation config"}
    )
    models, name = load_both(source), "max_new_tokens" if case == "no older setting" else "max_length"
    for model in models:
        setattr(model.config, name, 3)
        if case == "changed generation config":
            model.generation_config.num_beams = 2
    with pytest.warns(Seq2OnnxWarning, match=f"no effect here: {name}. Set them on model.generation_config"):
        same_sequences(models, batch_for(source))


def test_a_change_to_the_models_shape_is_named():
    model, batch = load_both(tiny.checkpoint("t5"))[1], batch_for(tiny.checkpoint("t5"))
    model.config.num_layers = 1
    with pytest.warns(Seq2OnnxWarning, match="no effect: num_layers"):
        model.generate(**batch)
    model.config.tie_word_embeddings = False
    with pytest.raises(OptionError, match="tie_word_embeddings"):
        model.generate(**batch)


def test_a_config_or_its_settings_may_come_with_from_pretrained():
    source = tiny.checkpoint("bart")
    batch, config = batch_for(source), transformers.AutoConfig.from_pretrained(source, max_length=6)
    generation_config = transformers.GenerationConfig(max_length=6, decoder_start_token_id=2, eos_token_id=2)
    for arguments in ({"max_length": 6}, {"config": config}, {"generation_config": generation_config}):
        assert len(same_sequences(load_both(source, **arguments), batch)[0]) == 6


@pytest.mark.parametrize("is_from_config", [True, False])
def test_settings_in_config_json_win_over_a_generation_config_that_was_made_from_it(tmp_path, is_from_config):
    config = {"max_length": 12, "num_beams": 2, "sequence_bias": [[[12], -5.0]]}
    saved = {"_from_model_config": is_from_config, "max_length": 7, "no_repeat_ngram_size": 1}
    source = edited_checkpoint(tmp_path, "t5", config, saved)
    models, batch = load_both(source), batch_for(source)
    expected = same_sequences(models, batch, min_length=6)
    assert len(expected[0]) > 7 if is_from_config else len(expected[0]) == 7
    found = seq2onnx.load(source).generate(TEXTS[0], min_length=6).token_ids
    assert found == expected[0][1 : 1 + len(found)]
    assert models[1].config.max_length == 12
    # A pipeline brings a generation config of its own, so there config.json never wins.
    theirs, ours = (each.pipeline("text2text-generation", str(source)) for each in (transformers, seq2onnx))
    assert ours(TEXTS) == theirs(TEXTS)


def test_an_exports_options_and_edits_survive_a_change_to_the_config(tmp_path):
    source = edited_checkpoint(tmp_path, "t5", {"num_beams": 3, "max_length": 15})
    folder = seq2onnx.export(source, tmp_path / "export", check=False, no_repeat_ngram_size=1)
    edit_json(folder / "generation_config.json", num_beams=2)
    model, batch = seq2onnx.AutoModelForSeq2SeqLM.from_pretrained(folder), batch_for(source)
    model.config.min_length = 12
    expected = load_both(source)[0].generate(**batch, no_repeat_ngram_size=1, num_beams=2, min_length=12)
    assert model.generate(**batch).tolist() == expected.tolist()


def test_an_export_from_an_earlier_release_follows_its_config(tmp_path):
    folder = shutil.copytree(tiny.export("t5"), tmp_path / "export")
    edit_json(folder / "config.json", without=["seq2onnx_checkpoint"])
    models = load_both(tiny.checkpoint("t5"))[0], seq2onnx.AutoModelForSeq2SeqLM.from_pretrained(folder)
    for model in models:
        model.config.update({"num_beams": 3, "min_length": 30})
    same_sequences(models, batch_for(folder))


def test_the_ids_in_a_trimmed_exports_config_are_its_own(tmp_path):
    token = transformers.AutoTokenizer.from_pretrained(tiny.checkpoint("t5")).convert_tokens_to_ids(
        "<extra_id_0>"
    )
    source = edited_checkpoint(tmp_path, "t5", {"forced_bos_token_id": token})
    folder = seq2onnx.export(source, tmp_path / "export", check=False, trim_to_scripts="Greek")
    renumbered = json.loads((folder / "trimming.json").read_text())["target_ids"].index(token)
    assert (
        seq2onnx.AutoModelForSeq2SeqLM.from_pretrained(folder).config.forced_bos_token_id
        == renumbered
        != token
    )


@pytest.mark.parametrize("family", ["t5", "bart", "pegasus"])
def test_the_model_describes_itself_as_in_transformers(family):
    theirs, ours = load_both(str(tiny.checkpoint(family)))
    names = (
        "hidden_size num_attention_heads num_hidden_layers d_model vocab_size model_type is_encoder_decoder"
    )
    names += (
        " max_length num_beams pad_token_id forced_eos_token_id prefix task_specific_params _name_or_path"
    )
    for name in names.split():
        assert getattr(ours.config, name) == getattr(theirs.config, name), name
    for name in ("max_length", "num_beams", "eos_token_id", "bad_words_ids", "use_cache", "penalty_alpha"):
        assert getattr(ours.generation_config, name) == getattr(theirs.generation_config, name), name
    for name in ("name_or_path", "dtype", "device", "main_input_name", "training"):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert (ours.device.type, ours.device) == ("cpu", "cpu")
    assert ours.cpu().float().to(torch.float32).to(theirs.device).train(False).requires_grad_(False) is ours
    batch = batch_for(tiny.checkpoint(family)).to(ours.device)
    config = transformers.GenerationConfig.from_model_config(ours.config)
    same_sequences([theirs, pickle.loads(pickle.dumps(ours))], batch, generation_config=config)


@pytest.mark.parametrize(
    ("method", "message"), [("cuda", "device='cuda'"), ("half", "float16"), ("train", "Train")]
)
def test_what_a_loaded_model_cannot_become_is_refused(method, message):
    with pytest.raises(OptionError, match=message):
        getattr(seq2onnx.AutoModelForSeq2SeqLM.from_pretrained(tiny.export("t5")), method)()


@pytest.mark.parametrize(
    "arguments",
    [
        {"labels": torch.tensor([[5, 1]] * 3)},
        {"trust_remote_code": True},
        {"remove_invalid_values": True, "num_beams": 2, "no_repeat_ngram_size": 1},
        {"max_length": 12.0},
        {"max_new_tokens": 4.5},
        {"top_k": 0.0},
        {"top_k": -1, "top_p": 1.5, "temperature": -1},
        {"min_length": -1, "no_repeat_ngram_size": -1},
        {"eos_token_id": -1},
        {"do_sample": 0, "num_beams": 2, "early_stopping": True},
    ],
    ids=" ".join,
)
def test_arguments_that_transformers_takes_loosely_are_accepted(arguments):
    same_sequences(load_both(tiny.checkpoint("bart")), batch_for(tiny.checkpoint("bart")), **arguments)


def test_a_search_that_transformers_fetches_is_built_in():
    model, batch = load_both(tiny.checkpoint("t5"))[1], batch_for(tiny.checkpoint("t5"))
    groups = {"num_beams": 2, "num_beam_groups": 2, "diversity_penalty": 1.0}
    found = model.generate(**batch, **groups, custom_generate="transformers-community/group-beam-search")
    assert found.tolist() == model.generate(**batch, **groups).tolist()
    with pytest.raises(OptionError, match="custom_generate"):
        model.generate(**batch, custom_generate="transformers-community/dola")


def test_ways_of_loading_that_change_nothing_are_accepted():
    arguments = {
        "from_tf": False,
        "return_dict": True,
        "use_cache": True,
        "subfolder": "",
        "force_download": False,
    }
    same_sequences(load_both(tiny.checkpoint("t5"), **arguments), batch_for(tiny.checkpoint("t5")))
    with pytest.raises(OptionError, match="'from_tf' is not supported"):
        seq2onnx.AutoModelForSeq2SeqLM.from_pretrained(tiny.checkpoint("t5"), from_tf=True)


def test_an_exports_prefix_is_never_put_before_ids(exported):
    source = tiny.checkpoint("t5")
    model = seq2onnx.AutoModelForSeq2SeqLM.from_pretrained(exported(source, prefix="the house: "))
    batch, own = batch_for(source), model.generation_config
    expected = load_both(source)[0].generate(**batch).tolist()
    for config in (None, own, copy.deepcopy(own), own.to_dict()):
        assert model.generate(**batch, generation_config=config).tolist() == expected


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_gap_in_the_attention_mask_is_refused(family):
    model, batch = load_both(tiny.checkpoint(family))[1], batch_for(tiny.checkpoint(family))
    batch.attention_mask[2, 2] = 0
    with pytest.raises(InputError, match=r"At index 2.*masked tokens between"):
        model.generate(**batch)
    batch.input_ids[2, 2] = model.config.pad_token_id
    with pytest.raises(InputError, match=r"At index 2.*masked tokens between"):
        model.generate(batch.input_ids)


def test_padding_that_has_no_position_may_be_anywhere():
    models, batch = (
        load_both(tiny.checkpoint("nllb")),
        batch_for(tiny.checkpoint("nllb"), padding_side="left"),
    )
    batch.input_ids[0, 3], batch.attention_mask[0, 3] = models[0].config.pad_token_id, 0
    same_sequences(models, batch, forced_bos_token_id=9)


def test_left_padding_gets_a_warning_where_it_moves_positions():
    same_sequences(load_both(tiny.checkpoint("t5")), batch_for(tiny.checkpoint("t5"), padding_side="left"))
    model, batch = (
        load_both(tiny.checkpoint("bart"))[1],
        batch_for(tiny.checkpoint("bart"), padding_side="left"),
    )
    with pytest.warns(Seq2OnnxWarning, match="Padding on the left"):
        model.generate(**batch)

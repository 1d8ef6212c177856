import shutil

import pytest
import transformers

from seq2onnx.errors import CheckpointError
from tests.support.specs import describe, edit_json, spec_of


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "decoder-only"),
        ({"model_type": "llama", "architectures": ["LlamaForCausalLM"]}, "decoder-only"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, "encoder-only"),
        ({"architectures": ["T5EncoderModel"]}, "encoder-only"),
        ({"architectures": ["T5ForSequenceClassification"]}, "generates no text"),
        ({"model_type": "whisper"}, "unsupported model_type 'whisper'.*marian"),
        ({"model_type": ["t5"]}, "unsupported model_type"),
        ({"model_type": None, "architectures": None}, "no model_type"),
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes.*original"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"d_model": "22"}, "d_model = '22'"),
        ({"num_heads": 0}, "num_heads = 0"),
        ({"num_layers": 10**9}, "num_layers"),
        ({"num_layers": 2}, r"encoder\.block\.2.*left over"),
        ({"layer_norm_epsilon": -1}, "layer_norm_epsilon"),
        ({"tie_word_embeddings": "no"}, "true or false"),
        ({"tie_word_embeddings": False}, "lm_head.weight: missing"),
        ({"dense_act_fn": "mish"}, "dense_act_fn = 'mish'"),
        ({"relative_attention_max_distance": 2}, "relative_attention_max_distance"),
    ],
)
def test_configs_that_cannot_be_exported(fresh, changes, message):
    folder = fresh()
    edit_json(folder / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        spec_of(folder)


def test_an_encoder_is_recognized_by_its_weights(fresh, tmp_path):
    transformers.T5EncoderModel.from_pretrained(fresh()).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", without=["architectures"])
    with pytest.raises(CheckpointError, match="encoder-only"):
        spec_of(tmp_path)


@pytest.mark.parametrize("family", ["umt5", "mt5", "marian"])
def test_model_type_comes_from_the_class_when_absent(fresh, family):
    folder = fresh(family)
    expected = describe(spec_of(folder))
    edit_json(folder / "config.json", without=["model_type"])
    assert describe(spec_of(folder)) == expected


def test_trainer_folders(fresh, tmp_path):
    for step in (500, 1000):
        folder = shutil.copytree(fresh(), tmp_path / f"checkpoint-{step}")
        for name in ("optimizer.pt", "training_args.bin", "rng_state.pth", "trainer_state.json"):
            (folder / name).write_text("never read")
    assert describe(spec_of(folder)) == describe(spec_of(fresh()))
    with pytest.raises(CheckpointError, match=r"checkpoint-500, checkpoint-1000\. Pass.*/checkpoint-1000"):
        spec_of(tmp_path)


def test_folders_without_a_config(tmp_path):
    with pytest.raises(CheckpointError, match=r"no config\.json"):
        spec_of(tmp_path)
    (tmp_path / "t5.gguf").write_bytes(b"GGUF")
    with pytest.raises(CheckpointError, match="GGUF"):
        spec_of(tmp_path)


def test_a_folder_of_argos_packages(tmp_path):
    (tmp_path / "en_de.argosmodel").write_bytes(b"x")
    with pytest.raises(CheckpointError, match=r"en_de\.argosmodel is an Argos package"):
        spec_of(tmp_path)

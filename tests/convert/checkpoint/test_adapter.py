import shutil

import numpy as np
import peft
import pytest
import torch

from seq2onnx.errors import CheckpointError, Seq2OnnxWarning
from tests.support import tiny
from tests.support.checkpoints import load_reference
from tests.support.specs import (
    assert_same_log_probabilities,
    describe,
    edit_json,
    read_tensors,
    spec_of,
    write_tensors,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "error::seq2onnx.errors.Seq2OnnxWarning")


def train_adapter(base, folder, added_tokens=0, **settings):
    """Save an adapter whose every trainable weight has moved, and return the PEFT model."""
    torch.manual_seed(0)
    model = load_reference(base)
    if added_tokens:
        model.resize_token_embeddings(model.config.vocab_size + added_tokens, mean_resizing=False)
    if settings.pop("ia3", False):
        config = peft.IA3Config(task_type="SEQ_2_SEQ_LM", **settings)
    else:
        config = peft.LoraConfig(**{"task_type": "SEQ_2_SEQ_LM", "r": 4, "lora_alpha": 6} | settings)
    model = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad and "shared.modules_to_save" not in name:  # that one gets no gradient
                weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def test_an_adapter_is_merged_into_the_head_that_its_base_uses(tmp_path):
    base = shutil.copytree(tiny.checkpoint("t5"), tmp_path / "base")
    tensors = read_tensors(base)
    write_tensors(base, tensors | {"lm_head.weight": -tensors["shared.weight"]})
    model = train_adapter(base, tmp_path / "adapter", target_modules=["q", "lm_head"])
    with pytest.warns(Seq2OnnxWarning, match="lm_head.weight differs"):
        assert_same_log_probabilities(spec_of(tmp_path / "adapter"), model)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("t5", {}),
        ("t5", {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1}),
        ("t5", {"rank_pattern": {"v": 2}, "alpha_pattern": {r"^encoder\.block\.1.*q": 1}}),
        ("t5", {"use_dora": True}),
        ("t5", {"layers_to_transform": [1], "layers_pattern": "block", "target_modules": ["q"]}),
        ("t5", {"target_modules": ["q", "k"], "exclude_modules": ["EncDecAttention.k"]}),
        ("t5", {"init_lora_weights": "gaussian", "fan_in_fan_out": True}),
        ("t5", {"init_lora_weights": "orthogonal"}),
        ("t5", {"modules_to_save": ["lm_head", "final_layer_norm"]}),
        ("t5", {"modules_to_save": ["embed_tokens"]}),
        ("t5", {"target_modules": ["q", "lm_head"]}),
        ("t5", {"added_tokens": 5}),
        ("mt5", {"added_tokens": 5, "modules_to_save": ["lm_head"]}),
        ("madlad", {"target_modules": ["wi_0", "wo", "lm_head"]}),
        ("bart", {"bias": "all", "alpha_pattern": {r"^model\.decoder.*v_proj": 2}}),
        ("bart", {"bias": "lora_only", "use_dora": True}),
        ("bart", {"lora_bias": True}),
        ("bart", {"added_tokens": 5}),
        ("nllb", {"target_modules": ["q_proj", "fc1"]}),
        ("t5", {"ia3": True}),
        ("t5", {"ia3": True, "target_modules": ["k", "wi", "lm_head"], "feedforward_modules": ["wi"]}),
        ("bart", {"ia3": True, "modules_to_save": ["lm_head"]}),
        ("t5", {"modules_to_save": ["shared"]}),
        ("t5", {"modules_to_save": ["shared", "lm_head"], "added_tokens": 5}),
        ("t5", {"modules_to_save": ["embed_tokens", "lm_head"], "added_tokens": 5}),
        ("bart", {"modules_to_save": ["shared", "embed_tokens", "lm_head"]}),
        ("bart", {"modules_to_save": ["shared"], "added_tokens": 5}),
        ("bart", {"modules_to_save": ["embed_tokens"], "added_tokens": 5}),
    ],
    ids=str,
)
def test_a_merged_adapter_agrees_with_peft(fresh, tmp_path, family, settings):
    model = train_adapter(fresh(family), tmp_path, **settings)
    assert_same_log_probabilities(spec_of(tmp_path), model)


def test_a_pickled_adapter_and_reading_by_rows_give_the_same_values(fresh, tmp_path):
    model = train_adapter(fresh(), tmp_path / "safe", use_dora=True)
    model.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    spec = spec_of(tmp_path / "pickled")
    assert describe(spec) == describe(spec_of(tmp_path / "safe"))
    assert spec.head.weight is spec.encoder.embedding.table
    weight = spec.encoder.layers[0].attention.query.weight
    np.testing.assert_array_equal(weight.read_rows(3, 4), weight.read()[3:4])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "LOHA"),
        ("init_lora_weights", "pissa"),
        ("layer_replication", [[0, 1]]),
        ("trainable_token_indices", [0]),
        ("alora_invocation_tokens", [5]),
        ("ensure_weight_tying", True),
        ("a_future_setting", 1),
        ("lora_alpha", "8"),
        ("alpha_pattern", {"(": 1}),
    ],
)
def test_other_settings_are_refused_by_name(fresh, tmp_path, key, value):
    train_adapter(fresh(), tmp_path)
    edit_json(tmp_path / "adapter_config.json", **{key: value})
    with pytest.raises(CheckpointError, match=f"sets {key} = .*merge_and_unload"):
        spec_of(tmp_path)


def test_a_changed_copy_of_shared_is_skipped_as_peft_skips_it(fresh, tmp_path):
    train_adapter(base := fresh(), tmp_path, modules_to_save=["shared"])
    tensors = read_tensors(tmp_path, "adapter_model.safetensors")
    tensors["base_model.model.shared.weight"] *= -1
    write_tensors(tmp_path, tensors, "adapter_model.safetensors")
    with pytest.warns(Seq2OnnxWarning, match="shared.weight is skipped.*embed_tokens"):
        spec = spec_of(tmp_path)
    assert_same_log_probabilities(spec, peft.PeftModel.from_pretrained(load_reference(base), tmp_path).eval())


def test_a_value_head_beside_an_adapter_is_not_taken_for_its_base(fresh, tmp_path):
    model = train_adapter(fresh(), tmp_path)
    torch.save({"v_head.summary.weight": torch.ones(1, 22)}, tmp_path / "pytorch_model.bin")
    with pytest.warns(Seq2OnnxWarning, match="value head"):
        assert_same_log_probabilities(spec_of(tmp_path), model)


def test_prompt_tuning_is_not_told_to_merge(fresh, tmp_path):
    peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=3).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"PROMPT_TUNING.*cannot be merged"):
        spec_of(tmp_path)


def test_lora_on_an_embedding_is_refused(fresh, tmp_path):
    train_adapter(fresh(), tmp_path, target_modules=["shared", "q"])
    with pytest.raises(CheckpointError, match=r"embedding in target_modules \(shared\)"):
        spec_of(tmp_path)


def test_finding_the_base(fresh, tmp_path):
    adapter = tmp_path / "runs" / "adapter"
    model = train_adapter(fresh(), adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="./models/base")
    with pytest.raises(CheckpointError, match=r"Cannot find \./models/base.*base_model_name_or_path"):
        spec_of(adapter)
    shutil.copytree(fresh(), tmp_path / "models" / "base")
    assert_same_log_probabilities(spec_of(adapter), model)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=None)
    with pytest.raises(CheckpointError, match="names no base"):
        spec_of(adapter)


def test_an_adapter_beside_a_model_is_applied_to_it(fresh):
    folder = fresh()
    train_adapter(fresh(), folder)
    with pytest.warns(Seq2OnnxWarning, match="both a model and an adapter"):
        spec = spec_of(folder)
    assert_same_log_probabilities(spec, load_reference(folder))


def test_adapter_tensors_that_do_not_fit_are_all_listed(fresh, tmp_path):
    train_adapter(fresh(), tmp_path)
    tensors = read_tensors(tmp_path, "adapter_model.safetensors")
    name = "base_model.model.encoder.block.0.layer.0.SelfAttention"
    tensors[f"{name}.z.lora_B.weight"] = tensors.pop(f"{name}.q.lora_B.weight")
    write_tensors(tmp_path, tensors, "adapter_model.safetensors")
    with pytest.raises(CheckpointError, match=r"(?s)q\.lora_\*: the adapter has.*z\.lora_\*: .*lacks"):
        spec_of(tmp_path)

import pytest
import torch
import transformers

from seq2onnx.errors import CheckpointError
from tests.support.checkpoints import FAMILIES, load_reference, make_checkpoint
from tests.support.specs import (
    assert_same_log_probabilities,
    describe,
    edit_json,
    read_tensors,
    spec_of,
    write_tensors,
)

pytestmark = pytest.mark.filterwarnings("error::seq2onnx.errors.Seq2OnnxWarning", "ignore:The vision tower")

SEPARATE = {"share_encoder_decoder_embeddings": False}
VARIANTS = [
    ("t5", {"num_layers": 1, "num_decoder_layers": 3, "d_kv": 3}),
    ("t5", {"feed_forward_proj": "gated-silu", "layer_norm_epsilon": 0.01}),
    ("t5", {"feed_forward_proj": "gelu"}),
    ("mt5", {"tie_word_embeddings": True}),
    ("umt5", {"tie_word_embeddings": True}),
    ("longt5_tglobal", {"tie_word_embeddings": True, "feed_forward_proj": "relu"}),
    ("bart", {"tie_word_embeddings": False, "activation_function": "gelu_new", "scale_embedding": True}),
    ("marian", SEPARATE),
    ("marian", SEPARATE | {"tie_word_embeddings": False}),
    ("marian", {"d_model": 15}),
    ("m2m100", {"d_model": 15}),
    ("pegasus", {"d_model": 15}),
    ("t5gemma", {"tie_word_embeddings": False, "attention_bias": True, "num_key_value_heads": 1}),
    ("t5gemma", {"attn_logit_softcapping": None, "final_logit_softcapping": None, "sliding_window": 1}),
    ("t5gemma", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    ("t5gemma2", {"tie_word_embeddings": False, "sliding_window": 3, "attn_logit_softcapping": 2.0}),
]


@pytest.mark.parametrize(("family", "overrides"), [(name, {}) for name in FAMILIES] + VARIANTS, ids=str)
def test_tiny_models_agree_with_transformers_in_both_formats(tmp_path, family, overrides):
    folder = make_checkpoint(tmp_path / "safetensors", family, **overrides)
    spec, model = spec_of(folder), load_reference(folder)
    assert_same_log_probabilities(spec, model)
    if family == "t5gemma2":  # whose model is in another process
        return
    # A bare state dict holds every tied name and buffer that save_pretrained drops.
    model.config.save_pretrained(tmp_path / "pickle")
    torch.save(model.state_dict(), tmp_path / "pickle" / "pytorch_model.bin")
    assert describe(spec_of(tmp_path / "pickle")) == describe(spec)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small", "facebook/bart-base"])
def test_real_models_agree_with_transformers(name):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), load_reference(name)
    source = tokenizer("translate English to German: The old bridge was closed for repairs.").input_ids
    target = [model.config.decoder_start_token_id, *tokenizer("Die alte Brücke war gesperrt.").input_ids]
    assert_same_log_probabilities(spec_of(name), model, source, target, tolerance=1e-3)


@pytest.mark.parametrize("family", ["longt5_local", "longt5_tglobal"])
def test_longt5_around_its_block_sizes(tmp_path, family):
    spec, model = spec_of(make_checkpoint(tmp_path, family)), load_reference(tmp_path)
    assert (spec.encoder.max_length, spec.decoder.max_length) == (16384, None)
    for length in (1, 2, 3, 4, 5, 6, 10, 11, 61):
        assert_same_log_probabilities(spec, model, list(range(5, 5 + length)))


@pytest.mark.parametrize("family", ["bart", "marian", "nllb", "pegasus"])
def test_the_whole_position_table(tmp_path, family):
    spec = spec_of(make_checkpoint(tmp_path, family, max_position_embeddings=150))
    assert spec.encoder.max_length == spec.decoder.max_length == 150
    ids = list(range(5, 155))
    assert_same_log_probabilities(spec, load_reference(tmp_path), ids, ids)


@pytest.mark.parametrize("targets", [120, 260])
def test_marian_with_vocabularies_of_different_sizes(tmp_path, targets):
    # Transformers 4.57 cannot construct or load this shape, but it runs once assembled.
    model = load_reference(make_checkpoint(tmp_path, "marian", **SEPARATE))
    torch.manual_seed(0)
    model.config.decoder_vocab_size = targets
    model.model.decoder.embed_tokens = torch.nn.Embedding(targets, model.config.d_model).requires_grad_(False)
    model.model.decoder.embed_tokens.weight *= 0.2
    model.final_logits_bias = torch.randn(1, targets)
    model.tie_weights()
    model.save_pretrained(tmp_path / "separate")
    spec = spec_of(tmp_path / "separate")
    assert spec.head.weight is spec.decoder.embedding.table
    assert_same_log_probabilities(spec, model)


def test_m2m100_does_not_count_padding_as_a_position(tmp_path):
    spec = spec_of(make_checkpoint(tmp_path, "m2m100"))
    assert_same_log_probabilities(spec, load_reference(tmp_path), [7, 8, 2], [2, 9, 1, 10, 1, 1, 11])


def test_saved_copies_become_one_object(tmp_path):
    tensors = read_tensors(make_checkpoint(tmp_path, "t5"))
    for name in ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = tensors["shared.weight"]
    table = "encoder.block.{}.layer.0.SelfAttention.relative_attention_bias.weight"
    tensors[table.format(1)] = tensors[table.format(0)]
    write_tensors(tmp_path, tensors)
    spec = spec_of(tmp_path)
    assert spec.encoder.embedding.table is spec.decoder.embedding.table is spec.head.weight
    assert len({layer.attention.bias for layer in spec.encoder.layers}) == 1
    write_tensors(tmp_path, tensors | {table.format(1): tensors[table.format(0)] + 1})
    with pytest.raises(CheckpointError, match=f"{table.format(1)}: left over"):
        spec_of(tmp_path)


@pytest.mark.parametrize("name", ["encoder.embed_tokens", "decoder.embed_tokens", "lm_head"])
def test_the_embedding_under_any_name(tmp_path, name):
    expected = describe(spec_of(make_checkpoint(tmp_path, "t5")))
    tensors = read_tensors(tmp_path)
    tensors[f"{name}.weight"] = tensors.pop("shared.weight")
    write_tensors(tmp_path, {f"_orig_mod.{key}": tensor for key, tensor in tensors.items()})
    assert describe(spec_of(tmp_path)) == expected


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("t5", {"scale_decoder_outputs": True}),
        ("t5v1_1", {"scale_decoder_outputs": False}),
        ("umt5", {"scale_decoder_outputs": False}),
        ("umt5", {}),
        ("mt5", {}),
    ],
    ids=str,
)
def test_transformers_5_calls_every_model_tied(tmp_path, family, written):
    expected = describe(spec_of(make_checkpoint(tmp_path, family)))
    edit_json(tmp_path / "config.json", tie_word_embeddings=True, transformers_version="5.0.0", **written)
    assert describe(spec_of(tmp_path)) == expected


def test_a_zero_logits_bias_is_dropped(tmp_path):
    assert spec_of(make_checkpoint(tmp_path, "bart")).head.bias is not None
    tensors = read_tensors(tmp_path)
    tensors["final_logits_bias"].zero_()
    write_tensors(tmp_path, tensors)
    assert spec_of(tmp_path).head.bias is None


def test_heads_must_divide_a_bart_models_width(tmp_path):
    edit_json(make_checkpoint(tmp_path, "bart") / "config.json", decoder_attention_heads=7)
    with pytest.raises(CheckpointError, match=r"decoder_attention_heads = 7.*divisor"):
        spec_of(tmp_path)


@pytest.mark.parametrize(
    "family", ["t5", "mt5", "umt5", "longt5_local", "bart", "mbart", "m2m100", "pegasus"]
)
def test_settings_left_at_transformers_defaults_may_be_absent(tmp_path, family):
    config = load_reference(make_checkpoint(tmp_path, family)).config
    expected, defaults = describe(spec_of(tmp_path)), type(config)().to_dict()
    usual = [key for key, value in config.to_dict().items() if defaults.get(key) == value]
    edit_json(tmp_path / "config.json", without=[*usual, "dense_act_fn", "is_gated_act"])
    assert describe(spec_of(tmp_path)) == expected

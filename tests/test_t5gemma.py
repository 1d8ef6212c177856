"""What is particular to T5Gemma and T5Gemma 2. Both are also in every test of all the families."""

import json
import shutil

import numpy as np
import pytest
from transformers import AutoTokenizer

import seq2onnx
from seq2onnx.convert import reference
from seq2onnx.errors import CheckpointError, InputError, OptionError, Seq2OnnxWarning, TokenizerError
from seq2onnx.formats.manifest import Manifest
from seq2onnx.runtime.engines import open_engine
from seq2onnx.runtime.protocol import ENGINES
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.verify.limits import KL_LIMITS
from seq2onnx.verify.measures import Comparison
from seq2onnx.verify.steps import run_uncached
from tests.convert.quantize.test_fp16_range import HALF_OF_FP16, largest_activation
from tests.support import tiny, transformers5
from tests.support.specs import describe, edit_json, read_tensors, spec_of, write_tensors
from tests.support.vocabularies import ENGLISH, OTHERS, write_tokenizer

both = pytest.mark.parametrize("family", ["t5gemma", "t5gemma2"])
CHAT = [
    {"role": "user", "content": "  Hello {{ 1 + 1 }} <b> "},
    {"role": "assistant", "content": OTHERS[0]},
    {"role": "user", "content": ENGLISH[1]},
]


def copy_of(family, folder, **decoder):
    folder = shutil.copytree(tiny.checkpoint(family), folder / "copy")
    config = json.loads((folder / "config.json").read_text())
    edit_json(folder / "config.json", decoder=config["decoder"] | decoder)
    return folder


def test_a_t5gemma_saved_by_transformers_5_has_its_wider_window(tmp_path):
    folder = transformers5.call(transformers5.resave, tiny.checkpoint("t5gemma"), tmp_path)
    source, target = tiny.random_ids(0, 23, 17)
    expected = transformers5.call(transformers5.log_probabilities, folder, source, target)
    found = reference.log_softmax(reference.logits(spec_of(folder), source, target))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    original = AutoTokenizer.from_pretrained(tiny.checkpoint("t5gemma"))
    assert Tokenizer.load(folder).encode(OTHERS) == original(OTHERS).input_ids


def test_the_vision_tower_is_left_out_with_a_notice_and_text_layers_have_two_names(tmp_path):
    with pytest.warns(Seq2OnnxWarning, match="vision tower .* is left out"):
        expected = describe(spec_of(folder := copy_of("t5gemma2", tmp_path)))
    text = {
        name: x for name, x in read_tensors(folder).items() if "vision" not in name and "modal" not in name
    }
    for prefix in ("encoder.", "encoder.text_model."):
        renamed = {name.replace("text_model.", "").replace("encoder.", prefix): x for name, x in text.items()}
        write_tensors(folder, renamed)
        assert describe(spec_of(folder)) == expected


@pytest.mark.parametrize(
    ("family", "decoder", "message"),
    [
        (
            "t5gemma",
            {"rope_scaling": {"type": "yarn", "factor": 4}},
            "decoder.rope_scaling .* scaling 'yarn'",
        ),
        ("t5gemma", {"rope_parameters": {"rope_type": "dynamic"}}, "scaling 'dynamic' is not supported"),
        ("t5gemma2", {"rope_parameters": {"full_attention": {"rope_type": "llama3"}}}, "scaling 'llama3'"),
        ("t5gemma2", {"rope_scaling": {"rope_type": "linear", "factor": 0}}, "positive numbers"),
        ("t5gemma", {"layer_types": ["full_attention"]}, "for each of the 2 layers"),
        ("t5gemma", {"num_key_value_heads": 3}, "a divisor of num_attention_heads"),
        ("t5gemma", {"attn_logit_softcapping": 0}, "a positive number"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(tmp_path, family, decoder, message):
    with pytest.raises(CheckpointError, match=message):
        spec_of(copy_of(family, tmp_path, **decoder))


def with_outliers(family, folder, factors):
    """The first channel of some norms' gains, and of some layers' outputs, grows."""
    tensors = read_tensors(folder := copy_of(family, folder))
    for name, tensor in tensors.items():
        for ending, factor in factors.items():
            if name.endswith(f"{ending}.weight") and "vision" not in name:
                tensor[0] = (tensor[0] + 1) * factor - 1 if tensor.ndim == 1 else tensor[0] * factor
    write_tensors(folder, tensors)
    return folder


def divergence(source, folder, precision, engine):
    texts, spec = [tiny.random_ids(seed, 25, 20) for seed in range(6)], spec_of(source)
    expected = np.concatenate([reference.logits(spec, *text) for text in texts])
    opened = open_engine(folder, Manifest.read(folder), precision, "cpu", 1, engine)
    return Comparison.of(expected, np.concatenate([run_uncached(opened, *text) for text in texts])).kl


@both
def test_outliers_that_overflow_fp16_are_rescaled_to_fit(family, tmp_path, monkeypatch):
    factors = {"post_feedforward_layernorm": 3e4, "up_proj": 3e4, "v_proj": 3e4}
    source = with_outliers(family, tmp_path, factors)
    assert largest_activation(source, tmp_path / "rescaled") < HALF_OF_FP16
    for engine in ENGINES:
        assert divergence(source, tmp_path / "rescaled", "fp16", engine) < 1e-4
    monkeypatch.setattr("seq2onnx.convert.write.fit_fp16", lambda spec, _: spec)
    assert largest_activation(source, tmp_path / "plain") > 65504


@both
def test_smoothing_keeps_int8_close_despite_outliers(family, tmp_path, monkeypatch):
    source = with_outliers(family, tmp_path, {"pre_feedforward_layernorm": 200, "v_proj": 200})
    # As in trained models, the weights that read a loud channel are small, so the quiet ones still matter.
    tensors = read_tensors(source)
    for name, tensor in tensors.items():
        if name.endswith(("gate_proj.weight", "up_proj.weight")):
            tensor[:, 0] /= 200
        elif name.endswith("o_proj.weight"):
            size = 6 if "decoder" in name else 10
            tensor[:, : tensor.shape[1] // 2 : size] /= 200
    write_tensors(source, tensors)
    seq2onnx.export(source, tmp_path / "export", "int8", check=False)
    for engine in ENGINES:
        assert divergence(source, tmp_path / "export", "int8", engine) < KL_LIMITS["int8"][0]
    monkeypatch.setattr(
        "seq2onnx.convert.quantize.smoothing._Smoother.factors",
        lambda _, linear, *others: np.ones(linear.weight.shape[1], np.float32),
    )
    seq2onnx.export(source, tmp_path / "plain", "int8", check=False)
    assert divergence(source, tmp_path / "plain", "int8", "native") > KL_LIMITS["int8"][0]


@pytest.mark.parametrize("flags", [{}, {"add_bos_token": False}, {"add_eos_token": True}], ids=str)
def test_the_tokenizers_flags_decide_its_special_tokens(tmp_path, flags):
    edit_json(copy_of("t5gemma", tmp_path) / "tokenizer_config.json", **flags)
    texts = [*OTHERS, "  Two  spaces,\ta tab\nand 😀 "]
    expected = AutoTokenizer.from_pretrained(tmp_path / "copy")(texts).input_ids
    seq2onnx.export(tmp_path / "copy", tmp_path / "export", check=False)
    ours = Tokenizer.load(tmp_path / "export")
    assert (
        ours.encode(texts) == AutoTokenizer.from_pretrained(tmp_path / "export")(texts).input_ids == expected
    )
    assert list(map(ours.decode, expected)) == texts


def ids_in_transformers_5(folder, texts):
    return AutoTokenizer.from_pretrained(folder)(texts).input_ids


def test_tokenizer_json_wins_over_the_flags_as_in_transformers_5(tmp_path):
    edit_json(
        copy_of("t5gemma2", tmp_path) / "tokenizer_config.json", add_bos_token=False, add_eos_token=True
    )
    expected = transformers5.call(ids_in_transformers_5, tmp_path / "copy", OTHERS)
    for tokenizer in (None, tmp_path / "copy"):
        folder = seq2onnx.export(tmp_path / "copy", tmp_path / "export", check=False, tokenizer=tokenizer)
        assert (
            Tokenizer.load(folder).encode(OTHERS)
            == AutoTokenizer.from_pretrained(folder)(OTHERS).input_ids
            == expected
        )


def test_the_chat_template_is_applied_on_request():
    model, oracle = (
        seq2onnx.load(tiny.export("t5gemma")),
        AutoTokenizer.from_pretrained(tiny.checkpoint("t5gemma")),
    )
    tokenizer, runner = model.runner.tokenizer, model.runner
    assert tokenizer.encode_chat(CHAT) == oracle.apply_chat_template(CHAT, add_generation_prompt=True)
    parts = [{"type": "text", "text": "How old"}, {"type": "text", "text": " are you?"}]
    ids = oracle.apply_chat_template(
        [{"role": "user", "content": "How old are you?"}], add_generation_prompt=True
    )
    assert tokenizer.encode_chat([{"role": "user", "content": parts}]) == ids

    def source(text, **options):
        return runner.group(text, runner.settings(options)).requests[0].source

    assert source("are you?", prefix="How old ", chat_template=True) == ids
    assert source("How old are you?") == oracle("How old are you?").input_ids
    cut = source(ENGLISH[0] * 900, chat_template=True, truncation=True, max_input_tokens=30)
    assert len(cut) == 30
    assert oracle.decode(cut).endswith("<end_of_turn>\n<start_of_turn>model\n")
    with pytest.raises(InputError, match="chat_template cannot be applied to token ids"):
        model.generate(ids, chat_template=True)


@pytest.mark.parametrize(
    ("template", "messages", "error", "message"),
    [
        (None, CHAT, OptionError, "has no chat template"),
        ("{{ messages.__class__.__mro__ }}", CHAT, TokenizerError, "sandbox"),
        ("{{ messages.append(1) }}", CHAT, TokenizerError, "sandbox"),
        ("{% if %}", CHAT, TokenizerError, "cannot be used"),
        (
            "{% generation %}{{ raise_exception('No.') }}{% endgeneration %}",
            CHAT,
            InputError,
            "messages: No.",
        ),
        ("x", [], InputError, "at least one message"),
        ("x", ["Hello"], InputError, "must have a role"),
        ("x", [{"role": "user", "content": [{"type": "image_url"}]}], InputError, "holds an image"),
    ],
)
def test_bad_templates_and_messages_are_refused(tmp_path, template, messages, error, message):
    write_tokenizer(tmp_path, "t5gemma")
    (tmp_path / "chat_template.jinja").unlink()
    edit_json(tmp_path / "tokenizer_config.json", chat_template=template)
    with pytest.raises(error, match=message):
        Tokenizer.load(tmp_path).encode_chat(messages)


def test_an_image_is_refused():
    model = seq2onnx.load(tiny.export("t5gemma2"))
    for item in ("<start_of_image> What is this?", [2, model.runner.engine.limits.source_vocabulary]):
        with pytest.raises(InputError, match=r"image's placeholder.*no vision tower"):
            model.generate(item)

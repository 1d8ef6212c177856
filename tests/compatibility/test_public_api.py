"""What programs may rely on. A release may add to these lists, but never remove or reorder."""

import dataclasses
import importlib
import inspect

import pytest
import typer.main

import seq2onnx
from seq2onnx import errors
from seq2onnx.cli.app import app
from seq2onnx.results import TargetScore
from seq2onnx.tokenizer.public import ModelTokenizer

OPTIONS = """max_new_tokens max_length min_new_tokens min_length num_beams num_return_sequences length_penalty
early_stopping renormalize_logits output_scores prompt_lookup_num_tokens do_sample temperature top_k top_p
min_p seed repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids suppress_tokens
begin_suppress_tokens target_prefix forced_bos_token_id forced_eos_token_id eos_token_id
decoder_start_token_id task prefix src_lang tgt_lang split_sentences max_input_tokens truncation
exponential_decay_length_penalty stop_strings max_time num_beam_groups diversity_penalty typical_p
epsilon_cutoff eta_cutoff encoder_repetition_penalty sequence_bias choices glossary protect force_words_ids
logprobs skip_special_tokens chat_template"""
LOADING = "precision device engine threads revision tokenizer protect_pattern"
FLAGS = {
    "export": "precision single_file required_inputs calibration revision tokenizer no_check model task "
    "prefix optimize dtype device monolith subfolder variant with_tokenizer trim_to trim_to_scripts",
    "generate": f"{LOADING} {OPTIONS} json input output column output_column encoding resume overwrite ray "
    "ray_workers sheet quoting",
    "serve": f"{LOADING} {OPTIONS.replace('num_return_sequences', '')} host port api_key name "
    "max_queue max_body_bytes max_inputs max_output_tokens max_width allow_origin client_timeout",
    "verify": "against revision input max_new_tokens json tokenizer threads subfolder variant",
    "doctor": "precision checkpoint tokenizer revision text tgt_lang generate no_generate json",
}


def assert_accepts(function, released):
    """Every call that suited the `released` parameters still binds, with the same defaults."""
    old = inspect.signature(eval(f"lambda {released}: None")).parameters
    new = inspect.signature(function).parameters
    for position, (name, parameter) in enumerate(old.items()):
        assert (new[name].kind, new[name].default) == (parameter.kind, parameter.default)
        assert parameter.kind > parameter.POSITIONAL_OR_KEYWORD or list(new)[position] == name
    assert all(new[name].default is not inspect.Parameter.empty for name in new.keys() - old.keys())


def field_names(kind):
    return [field.name for field in dataclasses.fields(kind)]


def test_the_public_names():
    names = ["GenerationOptions", "Model", "Result", "Seq2OnnxError", "Seq2OnnxWarning", "export", "load"]
    names += ["AutoModelForSeq2SeqLM", "pipeline"]
    assert {*names, "__version__"} <= set(seq2onnx.__all__)
    assert [getattr(seq2onnx, name).__name__ for name in names] == names
    with pytest.raises(AttributeError, match="lode"):
        _ = seq2onnx.lode


@pytest.mark.parametrize(
    "module", ["errors", "model", "options", "results", pytest.param("ray", marks=pytest.mark.external)]
)
def test_the_public_modules(module):
    assert importlib.import_module(f"seq2onnx.{module}").__name__ == f"seq2onnx.{module}"


def test_the_signatures():
    assert_accepts(
        seq2onnx.export,
        "model, output, precision='fp32', *, revision=None, tokenizer=None, single_file=False, "
        "required_inputs=False, calibration=None, check=True, progress=None, subfolder=None, variant=None, "
        "with_tokenizer=False, trim_to=None, trim_to_scripts=None, **generation",
    )
    assert_accepts(
        seq2onnx.load,
        "model, precision=None, *, device='cpu', threads=None, revision=None, tokenizer=None, progress=None, "
        "engine=None",
    )
    assert_accepts(seq2onnx.Model.generate, "self, inputs, *, progress=False, **options")
    assert_accepts(seq2onnx.pipeline, "task=None, model=None, **arguments")
    assert_accepts(
        seq2onnx.AutoModelForSeq2SeqLM.from_pretrained, "pretrained_model_name_or_path, **arguments"
    )
    assert_accepts(
        seq2onnx.AutoModelForSeq2SeqLM.generate,
        "self, inputs=None, generation_config=None, logits_processor=None, stopping_criteria=None, "
        "prefix_allowed_tokens_fn=None, *, input_ids=None, attention_mask=None, decoder_input_ids=None, "
        "decoder_attention_mask=None, **arguments",
    )
    assert_accepts(
        ModelTokenizer.encode,
        "self, text, *, add_special_tokens=True, target=False, src_lang=None, tgt_lang=None",
    )
    assert_accepts(ModelTokenizer.decode, "self, ids, *, skip_special_tokens=True")
    assert_accepts(seq2onnx.Model.stream, "self, text, **options")
    assert_accepts(seq2onnx.Model.score, "self, sources, targets, **options")


@pytest.mark.external
def test_the_signature_of_the_ray_callable():
    from seq2onnx.ray import Generate

    assert_accepts(
        Generate,
        "model, column='text', output_column='output', *, precision=None, device='cpu', threads=None, "
        "revision=None, tokenizer=None, engine=None, **options",
    )


def test_the_fields():
    assert field_names(seq2onnx.Result)[:5] == ["text", "token_ids", "score", "finish_reason", "hypotheses"]
    assert field_names(seq2onnx.Result)[5:7] == ["token_logprobs", "top_logprobs"]
    assert all(hasattr(seq2onnx.Model, name) for name in ("defaults", "engine", "tokenizer"))
    assert field_names(TargetScore)[:3] == ["token_ids", "token_logprobs", "score"]
    assert set(field_names(seq2onnx.GenerationOptions)) >= set(OPTIONS.split())


@pytest.mark.parametrize(
    "name", ["Hub", "Checkpoint", "Tokenizer", "Export", "Check", "Folder", "Device", "Option", "Input"]
)
def test_the_errors(name):
    assert issubclass(getattr(errors, f"{name}Error"), seq2onnx.Seq2OnnxError)


@pytest.mark.parametrize("command", FLAGS)
def test_the_flags(command):
    parameters = typer.main.get_command(app).commands[command].params
    offered = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}
    assert {f"--{name.replace('_', '-')}" for name in FLAGS[command].split()} <= offered

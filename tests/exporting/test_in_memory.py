"""Exports of a model and a tokenizer that were never saved."""

import peft
import pytest
import torch
from transformers import AutoTokenizer

import seq2onnx
from seq2onnx.errors import CheckpointError, OptionError, TokenizerError
from tests.support import tiny
from tests.support.checkpoints import load_reference

TEXT = "the house is small"


def in_memory(family):
    return load_reference(tiny.checkpoint(family)), AutoTokenizer.from_pretrained(tiny.checkpoint(family))


def greedy(model, tokenizer):
    return model.generate(**tokenizer(TEXT, return_tensors="pt"), min_new_tokens=8)[0, 1:9].tolist()


def exported_greedy(folder):
    return seq2onnx.load(folder).generate(TEXT, min_new_tokens=8, max_new_tokens=9).token_ids[:8]


@pytest.mark.parametrize(("family", "targets"), [("t5", ["q", "v"]), ("bart", ["q_proj", "v_proj"])])
def test_unsaved_weights_and_adapters_are_exported_and_left_as_they_are(tmp_path, family, targets):
    model, tokenizer = in_memory(family)
    saved = greedy(model, tokenizer)
    torch.manual_seed(0)
    for weight in model.get_decoder().parameters():
        weight.data += torch.randn_like(weight) / 8
    trained = greedy(model, tokenizer)
    assert exported_greedy(seq2onnx.export(model, tmp_path / "a", tokenizer=tokenizer)) == trained != saved

    lora = peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM", target_modules=targets, init_lora_weights=False, lora_alpha=64
    )
    model = peft.get_peft_model(model, lora).eval()
    adapted, names = greedy(model, tokenizer), list(model.state_dict())
    assert exported_greedy(seq2onnx.export(model, tmp_path / "b", tokenizer=tokenizer)) == adapted != trained
    assert (greedy(model, tokenizer), list(model.state_dict())) == (adapted, names)


def test_objects_that_cannot_be_exported_are_refused(tmp_path):
    model, tokenizer = in_memory("t5")
    prompted = peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=2)
    tied = peft.LoraConfig(target_modules=["lm_head"])
    for given, arguments, error, message in [
        (model, {"tokenizer": None}, TokenizerError, "tokenizer is missing"),
        (model, {"tokenizer": model}, TokenizerError, "is a T5ForConditionalGeneration"),
        (model, {"revision": "main"}, OptionError, "model in memory"),
        (torch.nn.Linear(2, 2), {}, CheckpointError, "The model is a Linear"),
        (peft.get_peft_model(in_memory("t5")[0], prompted), {}, CheckpointError, "cannot be merged"),
        (peft.get_peft_model(in_memory("t5")[0], tied), {}, CheckpointError, "tied embeddings"),
    ]:
        with pytest.raises(error, match=message):
            seq2onnx.export(given, tmp_path / "out", **{"tokenizer": tokenizer} | arguments)
    assert not list(tmp_path.iterdir())

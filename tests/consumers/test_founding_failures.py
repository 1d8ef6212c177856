"""What went wrong for people with other exporters, end to end.

flan-t5-small and the tiny checkpoints all have a head size that is not d_model / heads.
"""

import shutil
import subprocess
import sys

import numpy as np
import onnxruntime as ort
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import seq2onnx
from tests.consumers.optimum_models import load_in_optimum
from tests.consumers.oracle import CLOSE_LOGITS, FLAN, one_thread, oracle_for, texts_for

LENGTH = {"max_new_tokens": 10}
on_each_model = pytest.mark.parametrize("name", [FLAN, "mt5", "madlad"])


@pytest.fixture
def oracle(name, checkpoint_of):
    return oracle_for(checkpoint_of(name))


@pytest.fixture
def folder(name, folder_of):
    return folder_of(name, "fp32", single_file=True)


def tokenize(folder, texts, kind):
    return dict(transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors=kind))


def generate_both_ways(folder, texts, oracle):
    """The ids from Optimum, after checking that its translation pipeline says the same."""
    model = load_in_optimum(folder)
    ids = model.generate(**tokenize(folder, texts, "pt"), **LENGTH)
    pipeline = transformers.pipeline("translation_xx_to_yy", model, tokenizer=str(folder))
    translated = pipeline(texts, num_beams=1, batch_size=len(texts), **LENGTH)
    decoded = oracle.tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert [each["translation_text"] for each in translated] == decoded
    ours = seq2onnx.load(folder, threads=1).generate(texts, **LENGTH)
    start = oracle.model.generation_config.decoder_start_token_id
    return list(map(oracle.until_end, ids.tolist())), [[start, *result.token_ids] for result in ours]


def assert_generates_in_fp32(folder, texts, oracle):
    expected = list(map(oracle.until_end, oracle.ids(texts, **LENGTH)))
    assert generate_both_ways(folder, texts, oracle) == (expected, expected)


def assert_generates_in_int8(folder, texts, oracle):
    """Each token must be Transformers' choice after the same tokens, or a close second."""
    for rows in generate_both_ways(folder, texts, oracle):
        for text, ids in zip(texts, rows, strict=True):
            output = oracle.model(**oracle.encode([text]), decoder_input_ids=torch.tensor([ids[:-1]]))
            logits = output.logits[0].detach()
            assert (logits.max(1).values - logits[range(len(logits)), ids[1:]]).max() < CLOSE_LOGITS


@on_each_model
def test_an_unusual_head_size_generates_and_translates(name, folder, oracle):
    assert_generates_in_fp32(folder, texts_for(name), oracle)


@on_each_model
def test_an_unusual_head_size_generates_and_translates_in_int8(name, folder_of, oracle):
    assert_generates_in_int8(folder_of(name, "int8"), texts_for(name), oracle)


@pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")
@pytest.mark.parametrize("name", [FLAN, "mt5"])
def test_a_pickle_with_only_a_sentencepiece_file_generates(name, checkpoint_of, oracle, tmp_path):
    kept = ["config.json", "spiece.model", "tokenizer_config.json", "special_tokens_map.json"]
    source = snapshot_download(name, allow_patterns=kept) if name == FLAN else checkpoint_of(name)
    checkpoint, folder = tmp_path / "checkpoint", tmp_path / "export"
    checkpoint.mkdir()
    for file in kept:
        shutil.copyfile(f"{source}/{file}", checkpoint / file)
    torch.save(oracle.model.state_dict(), checkpoint / "pytorch_model.bin")
    assert_generates_in_fp32(seq2onnx.export(checkpoint, folder), texts_for(name), oracle)
    assert_generates_in_int8(seq2onnx.export(checkpoint, folder, "int8"), texts_for(name), oracle)
    shutil.rmtree(tmp_path)


@on_each_model
@pytest.mark.parametrize("io_binding", [False, True])  # Optimum's default on CPU, and on CUDA
def test_an_unusual_head_size_generates_with_a_cache(name, io_binding, folder, oracle):
    model, texts = load_in_optimum(folder, use_io_binding=io_binding), texts_for(name)
    output = model.generate(**tokenize(folder, texts, "pt"), return_dict_in_generate=True, **LENGTH)
    assert output.sequences.tolist() == oracle.ids(texts, **LENGTH)
    config, steps = oracle.model.config, output.sequences.shape[1] - 1
    assert output.past_key_values[0][0].shape == (len(texts), config.num_heads, steps, config.d_kv)


@on_each_model
def test_one_file_turns_the_tokenizers_output_into_generated_ids(name, folder, oracle):
    session, texts = ort.InferenceSession(folder / "model.onnx", one_thread()), texts_for(name)
    (sequences,) = session.run(["sequences"], tokenize(folder, texts, "np"))
    assert sequences.tolist() == oracle.ids(texts, max_new_tokens=256)


@on_each_model
def test_one_file_continues_a_prefix_of_any_length(name, folder, oracle):
    session, texts = ort.InferenceSession(folder / "model.onnx", one_thread()), texts_for(name)
    feed = tokenize(folder, texts, "np") | {"max_new_tokens": np.array([LENGTH["max_new_tokens"]])}
    words = oracle.tokenizer.encode("Das Haus ist klein, und der Garten dahinter", add_special_tokens=False)
    for length in (1, 2, 7):
        ids = np.array([words[:length]] * len(texts))
        prefix = {"decoder_input_ids": ids, "decoder_attention_mask": np.ones_like(ids)}
        (sequences,) = session.run(["sequences"], feed | prefix)
        tensors = {key: torch.from_numpy(value) for key, value in prefix.items()}
        assert sequences.tolist() == oracle.ids(texts, **tensors, **LENGTH)


@on_each_model
@pytest.mark.parametrize("js", ["chromium-v4"], indirect=True)
def test_a_local_folder_runs_in_a_browser_with_no_flags_or_renaming(
    js, name, oracle, checkpoint_of, tmp_path
):
    checkpoint, folder = checkpoint_of(name), tmp_path / "export"
    if name == FLAN:
        checkpoint = tmp_path / "checkpoint"
        oracle.model.save_pretrained(checkpoint)
        oracle.tokenizer.save_pretrained(checkpoint)
    subprocess.run([sys.executable, "-m", "seq2onnx", "export", checkpoint, folder], check=True)
    texts = texts_for(name)
    for text, result in zip(texts, js.generate(folder, [[text] for text in texts], **LENGTH), strict=True):
        assert result["ids"] == oracle.ids([text], **LENGTH)
        assert result["texts"] == oracle.texts([text], **LENGTH)
    shutil.rmtree(tmp_path)

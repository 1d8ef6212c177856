import json
import shutil

import pytest

import seq2onnx
from seq2onnx.errors import OptionError, Seq2OnnxWarning


def refused(checkpoint, folder, message, **options):
    """The export fails before any weight is written."""
    steps = []
    with pytest.raises(OptionError, match=message):
        seq2onnx.export(
            checkpoint, folder, single_file=True, progress=lambda label, *_: steps.append(label), **options
        )
    assert not any(step.startswith("Writing") for step in steps)
    assert not folder.exists()


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True},
        {"repetition_penalty": 1.2},
        {"num_return_sequences": 2, "num_beams": 2},
        {"encoder_no_repeat_ngram_size": 2},
        {"suppress_tokens": [5]},
        {"begin_suppress_tokens": [5]},
        {"bad_words_ids": [[10**6]]},
    ],
)
def test_any_other_flag_fails_by_name(options, tiny, tmp_path):
    refused(tiny("t5"), tmp_path / "out", next(iter(options)), **options)


def with_settings(checkpoint, folder, **changes):
    path = shutil.copytree(checkpoint, folder) / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def test_a_checkpoints_own_setting_fails_until_it_is_switched_off(tiny, tmp_path):
    checkpoint = with_settings(tiny("t5"), tmp_path / "model", repetition_penalty=2.0, temperature=0.7)
    refused(checkpoint, tmp_path / "out", "repetition_penalty=2.0")
    seq2onnx.export(checkpoint, tmp_path / "out", single_file=True, repetition_penalty=1.0)
    assert (tmp_path / "out/model.onnx").exists()


def test_a_setting_that_our_runtime_lacks_fails_too(tiny, tmp_path):
    checkpoint = with_settings(tiny("t5"), tmp_path / "model", exponential_decay_length_penalty=[5, 1.1])
    refused(checkpoint, tmp_path / "out", "exponential_decay_length_penalty")


def test_a_model_that_needs_a_target_language_says_so(tiny, tmp_path):
    with pytest.warns(Seq2OnnxWarning, match="model.onnx will pick its own target language.*tgt_lang"):
        seq2onnx.export(tiny("nllb"), tmp_path / "out", single_file=True, check=False)

import dataclasses
import inspect
from pathlib import Path

import pytest
from transformers import GenerationConfig, GenerationMixin, T5ForConditionalGeneration

from seq2onnx.errors import OptionError, Seq2OnnxWarning
from seq2onnx.options import GenerationOptions
from seq2onnx.options.generation import OPTIONS, OURS, options_with

SUMMARIZER = GenerationOptions(min_length=56, max_length=142, num_beams=4, forced_eos_token_id=2)


def test_options_are_frozen_and_hashable():
    options = GenerationOptions(bad_words_ids=[[1, 2]], eos_token_id=3)
    assert options in {GenerationOptions(bad_words_ids=((1, 2),), eos_token_id=[3])}
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.num_beams = 2


def test_every_option_has_help_and_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text(encoding="utf-8")
    for option in dataclasses.fields(GenerationOptions):
        assert option.metadata["help"].endswith(".")
        assert f"`{option.name}`" in manual


def test_every_option_that_transformers_lacks_is_marked_as_ours():
    # Pipelines read a folder's prefix, and no folder stores a task.
    assert set(options_with(OURS)) == OPTIONS.keys() - GenerationConfig().to_dict().keys() - {
        "prefix",
        "task",
    }


def test_defaults_are_those_of_transformers_but_for_the_length():
    for name, theirs in GenerationConfig().to_dict().items():
        if name != "max_length" and hasattr(GenerationOptions, name):
            assert (getattr(GenerationOptions(), name) or None) == (theirs or None), name
    assert GenerationOptions().length_limits() == (0, 257)


@pytest.mark.parametrize(
    ("overrides", "limits"),
    [
        ({}, (56, 142)),
        ({"max_new_tokens": 10}, (56, 11)),
        ({"max_new_tokens": 300}, (56, 301)),
        ({"min_new_tokens": 2}, (3, 142)),
        ({"max_new_tokens": 80, "max_length": 9}, (56, 81)),
    ],
)
def test_a_callers_length_replaces_the_checkpoints(overrides, limits):
    assert SUMMARIZER.merge(overrides).length_limits() == limits


def test_a_callers_length_wins_in_either_spelling():
    defaults = GenerationOptions(min_new_tokens=20, max_new_tokens=50)
    assert defaults.merge({"min_length": 3, "max_length": 9}).length_limits() == (3, 9)


def test_none_switches_an_option_off():
    merged = SUMMARIZER.merge({"forced_eos_token_id": None, "top_k": None, "min_length": None})
    assert merged == GenerationOptions(max_length=142, num_beams=4, top_k=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_beam": 2}, "Did you mean 'num_beams'"),
        ({"max_tokens": 2}, "Did you mean 'max_new_tokens'"),
        ({"qqq": 2}, "The options are"),
        ({"penalty_alpha": 0.5}, "not supported"),
        ({"num_beams": 0}, "num_beams must be an integer from 1 to 256"),
        ({"num_beams": True}, "num_beams must be"),
        ({"max_new_tokens": 2.5}, "max_new_tokens must be"),
        ({"top_p": float("nan")}, "top_p must be"),
        ({"temperature": "hot"}, "temperature must be"),
        ({"do_sample": "yes"}, "true or false"),
        ({"early_stopping": "always"}, "never"),
        ({"bad_words_ids": [3]}, "lists of token ids"),
        ({"suppress_tokens": [-1]}, "suppress_tokens must be"),
        ({"target_prefix": "\ud800"}, "valid Unicode"),
        ({"do_sample": True, "temperature": 0}, "turn off do_sample"),
        ({"num_return_sequences": 5}, "Raise num_beams"),
        ({"min_new_tokens": 200}, "raise max_new_tokens"),
        ({"split_sentences": True, "target_prefix": "a"}, "Drop one"),
    ],
)
def test_impossible_options_are_refused(overrides, message):
    with pytest.raises(OptionError, match=message):
        SUMMARIZER.merge(overrides)


def test_no_name_that_transformers_knows_is_taken_for_a_typo():
    calls = GenerationMixin.generate, T5ForConditionalGeneration.forward
    names = {
        *GenerationConfig().to_dict(),
        *(name for call in calls for name in inspect.signature(call).parameters),
    }
    names -= {"self", "kwargs", *(option.name for option in dataclasses.fields(GenerationOptions))}
    assert {"pad_token_id", "prefix_allowed_tokens_fn"} < names
    for name in sorted(name for name in names if not name.startswith("_")):
        with pytest.raises(OptionError, match=f"^Transformers' option '{name}' is not"):
            SUMMARIZER.merge({name: 0})


@pytest.mark.parametrize("overrides", [{"temperature": 0.7}, {"prompt_lookup_num_tokens": 4}])
def test_an_option_without_effect_warns(overrides):
    with pytest.warns(Seq2OnnxWarning, match=next(iter(overrides))):
        SUMMARIZER.merge(overrides)

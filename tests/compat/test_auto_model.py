"""`AutoModelForSeq2SeqLM` against Transformers' own, with the same arguments."""

import threading
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

import seq2onnx
from seq2onnx.errors import InputError, OptionError, Seq2OnnxWarning
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*cut at the length limit")

TEXTS = ["the house is small and the garden is large", "a cat", "it is raining in the town"]
SEARCHES = {"greedy": {}, "beams": {"num_beams": 3, "num_return_sequences": 2}}


@cache
def pair(name):
    """Their model, ours, and a padded batch."""
    source = tiny.checkpoint(name) if "/" not in name else name
    batch = transformers.AutoTokenizer.from_pretrained(source)(TEXTS, padding=True, return_tensors="pt")
    models = [each.AutoModelForSeq2SeqLM.from_pretrained(source) for each in (transformers, seq2onnx)]
    return *(model.to("cpu").eval() for model in models), batch


def assert_same(name, make_arguments):
    theirs, ours, batch = pair(name)
    expected, found = (model.generate(**batch, **make_arguments()) for model in (theirs, ours))
    assert found.dtype == expected.dtype and found.tolist() == expected.tolist()
    return found.tolist()


class BanByRowAndStep(transformers.LogitsProcessor):
    """Relies on seeing the whole batch, once a step."""

    steps = 0

    def __call__(self, input_ids, scores):
        self.steps += 1
        for index, rows in enumerate(scores.chunk(len(TEXTS))):
            rows[:, 3 + (index + self.steps) % 3 :: 3] -= 20
        return scores


class StopByRow(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores):
        return 3 + torch.arange(len(TEXTS)).repeat_interleave(len(input_ids) // 3) <= input_ids.shape[1]


def processors(*each):
    return {"logits_processor": LogitsProcessorList(each)}


ARGUMENTS = {
    "max_length": lambda batch: {"max_length": 6, "min_length": 9, "use_cache": True, "pad_token_id": 7},
    "config": lambda batch: {"generation_config": GenerationConfig(max_new_tokens=5, repetition_penalty=2.0)},
    "prompts": lambda batch: {"decoder_input_ids": torch.tensor([[7, 8], [9, 10], [11, 12]])},
    "stateful": lambda batch: processors(BanByRowAndStep()),
    "whole batch": lambda batch: processors(
        transformers.EncoderNoRepeatNGramLogitsProcessor(
            1, batch.input_ids.clamp(min=3)
        )  # all but the end token
    ),
    "criteria": lambda batch: {"stopping_criteria": StoppingCriteriaList([StopByRow()])},
    "allowed": lambda batch: {
        "prefix_allowed_tokens_fn": lambda row, ids: [*range(1, 20 + 9 * row + len(ids))]
    },
}


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("arguments", ARGUMENTS)
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_argument_changes_the_sequences_as_in_transformers(family, arguments, search):
    plain = assert_same(family, lambda: SEARCHES[search])
    assert assert_same(family, lambda: SEARCHES[search] | ARGUMENTS[arguments](pair(family)[2])) != plain


@pytest.mark.parametrize("name", ["google-t5/t5-small", "facebook/bart-base"])
def test_published_models_give_the_same_sequences(name):
    assert_same(name, dict)
    assert_same(name, lambda: {"num_beams": 2, "max_length": 8} | processors(BanByRowAndStep()))
    assert_same(name, lambda: {"generation_config": GenerationConfig(max_new_tokens=6)})


def test_a_language_is_chosen_as_in_transformers():
    code = transformers.AutoTokenizer.from_pretrained(tiny.checkpoint("nllb")).convert_tokens_to_ids(
        "deu_Latn"
    )
    assert_same("nllb", lambda: {"forced_bos_token_id": code})
    assert_same(
        "nllb", lambda: {"forced_bos_token_id": 9, "decoder_input_ids": torch.tensor([[2, code]] * 3)}
    )


@pytest.mark.parametrize("search", [*SEARCHES.values(), {"num_beams": 2, "renormalize_logits": True}])
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_scores_are_laid_out_as_in_transformers(family, search):
    theirs, ours, batch = pair(family)
    arguments = dict.fromkeys(["return_dict_in_generate", "output_scores", "output_logits"], True)
    arguments |= search | {"no_repeat_ngram_size": 2, "min_new_tokens": 6, "max_new_tokens": 6}
    expected, found = (model.generate(**batch, **arguments) for model in (theirs, ours))
    assert list(found) == [key for key in expected if key != "past_key_values"]
    assert found[0] is found.sequences is found["sequences"] and found.cross_attentions is None
    for key in found:
        torch.testing.assert_close(found[key], expected[key], atol=1e-4, rtol=1e-4)

    # Here the inputs end at different steps.
    arguments |= {"min_new_tokens": 0, "max_new_tokens": 20}
    transitions = []
    for model in (theirs, ours):
        output = model.generate(**batch, **arguments)
        scores = model.compute_transition_scores(
            output.sequences, output.scores, output.get("beam_indices"), True
        )
        transitions.append(scores.where(output.sequences[:, 1:] != model.config.pad_token_id, 0))
    torch.testing.assert_close(*transitions, atol=1e-4, rtol=1e-4)


def test_samples_follow_torchs_seed_and_report_the_filtered_scores():
    theirs, ours, batch = pair("t5")
    arguments = {"do_sample": True, "temperature": 3.0, "top_k": 9, "num_return_sequences": 4}
    arguments |= {"return_dict_in_generate": True, "output_scores": True}

    def sample(model, seed):
        torch.manual_seed(seed)
        return model.generate(**batch, **arguments, **processors(BanByRowAndStep()))

    first = sample(ours, 1)
    assert (
        first.sequences.tolist() == sample(ours, 1).sequences.tolist() != sample(ours, 2).sequences.tolist()
    )
    assert len(set(map(tuple, first.sequences.tolist()))) == 12
    torch.testing.assert_close(first.scores[0], sample(theirs, 1).scores[0], atol=1e-4, rtol=1e-4)


def test_numpy_is_answered_in_kind_and_padding_needs_no_mask():
    _, ours, batch = pair("t5")
    kinds = set()
    given = [lambda ids, scores: kinds.add(type(scores)) or scores, BanByRowAndStep()]
    found = ours.generate(batch.input_ids.numpy(), logits_processor=given)
    assert type(found) is np.ndarray and kinds == {np.ndarray}
    assert found.tolist() == ours.generate(**batch, **processors(BanByRowAndStep())).tolist()


def test_a_streamer_gets_the_same_calls():
    class Streamer(list):
        def put(self, value):
            self.append(value.tolist())

        def end(self):
            self.append("end")

    *models, batch = pair("bart")
    streamers = Streamer(), Streamer()
    for model, streamer in zip(models, streamers, strict=True):
        model.generate(batch.input_ids[:1], streamer=streamer, decoder_input_ids=torch.tensor([[7]]))
    assert streamers[0] == streamers[1] and len(streamers[0]) > 2


def test_changes_to_the_models_generation_config_apply(monkeypatch):
    for model in pair("t5")[:2]:
        monkeypatch.setattr(model.generation_config, "num_beams", 2)
        monkeypatch.setattr(model.generation_config, "max_new_tokens", 4)
    with pytest.warns(Seq2OnnxWarning, match="max_length=9 has no effect"):
        assert len(assert_same("t5", lambda: {"max_length": 9})[0]) == 5


@pytest.mark.parametrize("hook", ["logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"])
def test_a_callbacks_exception_reaches_the_caller_and_leaves_the_model_usable(hook):
    def fail(*_):
        raise KeyError("mine")

    _, ours, batch = pair("t5")
    with pytest.raises(KeyError, match="mine"):
        ours.generate(**batch, **{hook: fail})
    assert not [each for each in threading.enumerate() if each.name.startswith("seq2onnx-lockstep")]
    assert_same("t5", dict)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"output_attentions": True}, OptionError, "'output_attentions' is not supported"),
        ({"generation_config": GenerationConfig(guidance_scale=2.0)}, OptionError, "'guidance_scale'"),
        ({"num_beam": 2}, OptionError, "Did you mean 'num_beams'"),
        ({"generation_config": 3}, OptionError, "Pass a GenerationConfig"),
        ({"streamer": []}, OptionError, "streamer takes one input"),
        ({"logits_processor": [lambda ids, scores: scores - np.inf]}, OptionError, "ban every token"),
        ({"logits_processor": [lambda ids, scores: None]}, OptionError, "must return scores"),
        ({"stopping_criteria": [lambda ids, scores: [True] * 2]}, OptionError, "one for each"),
        ({"input_ids": None}, InputError, "input_ids once"),
        ({"input_ids": [[5], [5, 6]]}, InputError, "padding=True"),
        ({"input_ids": "text"}, InputError, "must be integers"),
        ({"attention_mask": [[1]]}, InputError, "attention_mask has the shape"),
        ({"input_ids": [[5], [6]], "attention_mask": [[1], [0]]}, InputError, "At index 1.*no tokens"),
        ({"decoder_input_ids": [[5]]}, InputError, "1 rows for 3 inputs"),
        ({"decoder_input_ids": [[10**6]] * 3}, OptionError, "decoder_input_ids holds the token id 1000000"),
        (
            {"decoder_input_ids": [[5] * 9] * 3, "max_length": 5},
            OptionError,
            "decoder_input_ids leaves no room",
        ),
        ({"decoder_input_ids": [[5]] * 3, "decoder_attention_mask": [[0]] * 3}, InputError, "hides tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(arguments, error, message):
    _, ours, batch = pair("t5")
    with pytest.raises(error, match=message):
        ours.generate(**{**batch, **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"token": "x"}, "'token' is not supported. Set HF_TOKEN"),
        ({"dtype": torch.bfloat16}, "dtype is torch.bfloat16"),
        ({"device_map": "mps"}, "device_map must be"),
        ({"dropout_rate": 0.5}, "'dropout_rate' is not supported"),
    ],
)
def test_a_way_of_loading_that_we_lack_is_refused_by_name(arguments, message):
    with pytest.raises(OptionError, match=message):
        seq2onnx.AutoModelForSeq2SeqLM.from_pretrained(tiny.checkpoint("t5"), **arguments)

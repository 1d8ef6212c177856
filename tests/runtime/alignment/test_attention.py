"""The attention that the native engine records, against Transformers' and through every search."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

import seq2onnx
from seq2onnx.runtime.decoding.attention import Heads, Recorder, given_attention
from seq2onnx.runtime.decoding.pool import Pool
from tests.support import tiny


@pytest.mark.parametrize(
    ("family", "precision", "tolerance"),
    [("t5", "fp32", 1e-4), ("t5", "int8", 0.15), ("bart", "fp32", 1e-4), ("t5gemma", "fp32", 1e-4)],
)
def test_every_head_has_the_weights_that_transformers_gives(family, precision, tolerance):
    engine = seq2onnx.load(tiny.export(family), precision=precision, threads=2).runner.engine
    source, target = tiny.random_ids(0, 37, 70)
    reference = AutoModelForSeq2SeqLM.from_pretrained(tiny.checkpoint(family), attn_implementation="eager")
    with torch.no_grad():
        layers = reference.eval()(
            input_ids=torch.tensor([source]),
            decoder_input_ids=torch.tensor([[2, *target]]),
            output_attentions=True,
            use_cache=False,
        ).cross_attentions
    expected = torch.cat(layers, 1)[0].transpose(0, 1).numpy()
    count = engine.limits.attention_heads
    assert count == expected.shape[1]
    for delay in (0, 1):
        found = given_attention(engine, Heads(tuple(range(count)), (delay,) * count), source, 2, target)
        np.testing.assert_allclose(found, expected[delay : delay + len(target)], atol=tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_prefix": "the house"},
        {"prompt_lookup_num_tokens": 4, "encoder_repetition_penalty": 50.0},
        {"do_sample": True, "seed": 1, "num_return_sequences": 3},
        {"num_beams": 4, "num_return_sequences": 4},
        {"num_beams": 3, "do_sample": True, "seed": 1},
        {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0, "num_return_sequences": 4},
        {"force_words_ids": [[7, 8]], "num_return_sequences": 2},
    ],
    ids=str,
)
def test_a_search_records_the_attention_of_its_own_outputs(options):
    """The requests share a batch, though they record different heads or none."""
    runner = seq2onnx.load(tiny.export("t5"), precision="fp32", threads=1).runner
    settings = runner.settings(options | {"max_new_tokens": 14})
    sources = tiny.random_ids(1, 9, 30, 4, 17, 21, 12)
    expected = [group.requests[0] for group in runner.groups(sources, settings)]
    requests = [group.requests[0] for group in runner.groups(sources, settings)]
    for number, request in enumerate(requests[:-1]):
        request.recorder = Recorder(Heads((number, 5, 5), (1, 0, 1)), len(request.source))
    for batch in (expected, requests):
        list(Pool(runner.engine, settings.beam_size, lambda *_: None).run(batch))

    assert [request.outputs for request in requests] == [request.outputs for request in expected]
    for request in requests[:-1]:
        for tokens, *_ in request.outputs:
            each = given_attention(runner.engine, request.recorder.heads, request.source, 0, tokens)
            each[-1, [0, 2]] = 0  # no step reads the last token
            np.testing.assert_allclose(request.recorder.outputs[tuple(tokens)], each.sum(1), atol=1e-4)

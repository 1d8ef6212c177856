from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import (
    EpsilonLogitsWarper,
    EtaLogitsWarper,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.decoding.sampling import draw, drawable
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.groups import RequestGroup
from seq2onnx.runtime.protocol import Limits
from seq2onnx.runtime.runner import Runner
from tests.support.engines import ScriptedEngine, decode, make_request, random_engine


def filtered(logits, options, at_least=1):
    warpers = [TemperatureLogitsWarper(options.temperature)]
    if options.top_k:
        warpers.append(TopKLogitsWarper(options.top_k, min_tokens_to_keep=at_least))
    if options.top_p < 1:
        warpers.append(TopPLogitsWarper(options.top_p, min_tokens_to_keep=at_least))
    warpers.append(MinPLogitsWarper(options.min_p, min_tokens_to_keep=at_least))
    if options.typical_p < 1:
        warpers.append(TypicalLogitsWarper(options.typical_p, min_tokens_to_keep=at_least))
    if options.epsilon_cutoff:
        warpers.append(EpsilonLogitsWarper(options.epsilon_cutoff, min_tokens_to_keep=at_least))
    if options.eta_cutoff:
        warpers.append(EtaLogitsWarper(options.eta_cutoff, min_tokens_to_keep=at_least))
    scores = torch.tensor(logits, dtype=torch.float64)[None]
    for warper in warpers:
        scores = warper(None, scores)
    return scores[0]


@pytest.mark.parametrize("seed", range(150))
def test_filters_leave_what_transformers_leaves(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, 200).astype(np.float32)
    logits[rng.integers(200, size=20)] = -np.inf
    options = GenerationOptions(
        temperature=rng.choice([0.3, 1.0, 1.7]),
        top_k=rng.choice([0, 1, 5, 50, 190, 999]),
        top_p=rng.choice([0.0, 0.3, 0.9, 1.0]),
        min_p=rng.choice([0.0, 0.05, 1.0]),
        typical_p=rng.choice([1.0, 1.0, 0.2, 0.9]),
        epsilon_cutoff=rng.choice([0.0, 0.0, 0.01, 0.6]),
        eta_cutoff=rng.choice([0.0, 0.0, 0.002, 0.3]),
    )
    at_least = int(rng.integers(1, 4))
    expected = filtered(logits, options, at_least).numpy()
    ids, scores = drawable(logits, options, at_least)
    assert ids.tolist() == np.flatnonzero(expected > -np.inf).tolist()
    assert scores == pytest.approx(expected[ids])


def test_draws_follow_the_filtered_distribution():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1, 30).astype(np.float32)
    options = GenerationOptions(temperature=0.8, top_k=10, top_p=0.85)
    expected = filtered(logits, options).softmax(-1).numpy()
    shares = np.bincount([draw(logits, options, rng) for _ in range(10_000)], minlength=30) / 10_000
    assert shares == pytest.approx(expected, abs=0.015)
    assert not shares[expected == 0].any()


def test_beam_sampling_draws_without_replacement():
    """With one step and two beams, the hypotheses are the first two draws."""
    chances = np.array([0.05, 0.5, 0.3, 0.15])
    engine = ScriptedEngine(lambda source, fed: 2 * np.log(chances) + 3, Limits(4, 4), capacity=50)
    options = {"num_beams": 2, "num_return_sequences": 2, "max_new_tokens": 1, "temperature": 2.0}
    results = decode(engine, [[n] for n in range(3000)], do_sample=True, seed=0, **options)
    pairs = Counter(tuple(output.token_ids[0] for output in outputs) for outputs in results)
    for first, second in [(1, 2), (1, 3), (2, 3), (1, 0)]:
        p, q = chances[first], chances[second]
        assert pairs[first, second] / 3000 == pytest.approx(p * q / (1 - p) + p * q / (1 - q), abs=0.03)
    best = results[0][0]
    assert best.score == pytest.approx(
        np.log(chances**2 / (chances**2).sum())[best.token_ids[0]] / 2, abs=1e-5
    )


@pytest.mark.parametrize("options", [{}, {"num_return_sequences": 3}, {"num_beams": 3}])
def test_a_seeded_sample_ignores_neighbours_and_workers(options):
    sources = [[3] * length for length in range(1, 13)]

    def sample(inputs, seed=7, **engine):
        return decode(random_engine(**engine), inputs, do_sample=True, seed=seed, **options)

    together = sample(sources, capacity=5)
    assert together == sample(sources, capacity=2, workers=3) == [sample([one])[0] for one in sources]
    assert together != sample(sources, seed=8)
    assert sample(sources, seed=None) != sample(sources, seed=None)


def test_several_samples_differ_and_come_best_first():
    engine = random_engine()
    request = make_request(engine, [4], do_sample=True, seed=1, num_return_sequences=5, output_scores=True)
    [result] = Runner(
        engine,
        SimpleNamespace(
            unknown_id=lambda target=False: None, decode=lambda ids, _: str(ids), missing_ids=lambda ids: []
        ),
        None,
    ).run([RequestGroup([request], request.settings.options)])
    outputs = result.hypotheses
    assert len({tuple(output.token_ids) for output in outputs}) > 2
    assert all(output.token_ids.index(1) == len(output.token_ids) - 1 for output in outputs)
    scores = [output.score for output in outputs]
    assert scores == sorted(scores, reverse=True)


def test_sampling_from_one_token_is_greedy_under_the_same_rules():
    rules = {"repetition_penalty": 1.5, "min_new_tokens": 9, "forced_bos_token_id": 4}
    sampled = decode(random_engine(), [[2], [5]], do_sample=True, top_k=1, **rules)
    assert sampled == decode(random_engine(), [[2], [5]], **rules)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 5, "num_return_sequences": 3},
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.5, "min_new_tokens": 3},
        {"do_sample": True, "top_k": 1, "num_beams": 3, "no_repeat_ngram_size": 1},
        {"num_beams": 6, "num_beam_groups": 6, "diversity_penalty": 9.0, "num_return_sequences": 6},
        {"num_beams": 6, "num_beam_groups": 2, "diversity_penalty": 0.7, "repetition_penalty": 1.5},
    ],
)
def test_a_top_k_gives_the_outputs_of_whole_rows(options, monkeypatch):
    engine, sources = random_engine(200), [[source, 5] for source in range(6)]
    if options.get("do_sample"):
        options, script = options | {"seed": 0}, engine.script
        engine.script = lambda *row: np.round(4 * script(*row)) / 4  # with many ties
    found = decode(engine, sources, max_new_tokens=8, **options)
    assert all(need.top_k for _, need in engine.batches[0].steps)
    monkeypatch.setattr(DecodingSettings, "_top_k", lambda _: 0)
    assert decode(engine, sources, max_new_tokens=8, **options) == found

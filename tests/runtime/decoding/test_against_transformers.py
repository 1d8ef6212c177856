"""Every deterministic option, in random combinations, against `generate` on the same tiny model."""

import random
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from transformers import EncoderRepetitionPenaltyLogitsProcessor, T5Config, T5ForConditionalGeneration
from transformers.generation import utils as generation_utils
from transformers.generation.beam_search import BeamSearchScorer
from transformers.generation.logits_process import (
    HammingDiversityLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
)

from tests.support.engines import decode, transformers_engine

VOCABULARY = 48
# Favouring a few tokens makes repeats, bad words and early endings common.
COMMON = range(1, 7)


@pytest.fixture(scope="module")
def reference():
    torch.manual_seed(0)
    config = T5Config(
        vocab_size=VOCABULARY,
        d_model=16,
        d_kv=8,
        d_ff=16,
        num_layers=1,
        num_heads=2,
        tie_word_embeddings=False,
        decoder_start_token_id=0,
    )
    model = T5ForConditionalGeneration(config).eval()
    model.lm_head = torch.nn.Linear(16, VOCABULARY)
    with torch.no_grad():
        model.lm_head.weight *= 2
        model.lm_head.bias[list(COMMON)] += 2.5
    return model


@pytest.fixture(scope="module")
def engine(reference):
    return transformers_engine(reference, capacity=2)


def random_options(rng, beams):
    def common(count):
        return [rng.choice(COMMON) for _ in range(count)]

    choices = {
        rng.choice(["min_length", "min_new_tokens"]): rng.randint(1, 7),
        "repetition_penalty": rng.choice([0.7, 1.3, 2.5]),
        "no_repeat_ngram_size": rng.randint(1, 3),
        "encoder_no_repeat_ngram_size": rng.randint(1, 3),
        "bad_words_ids": [common(rng.randint(1, 3)) for _ in range(3)] + [[0, rng.choice(COMMON)]],
        # Transformers bans every token when a forced one is also suppressed, so 1, 2 and 7 never are.
        "suppress_tokens": rng.sample([*range(3, 7), *range(8, VOCABULARY)], rng.choice([2, 12, 33])),
        "begin_suppress_tokens": rng.sample(range(3, 7), 2),
        "forced_bos_token_id": 7,
        "forced_eos_token_id": 1,
        "eos_token_id": [1, 2],
        "renormalize_logits": True,
        "sequence_bias": [[common(size), rng.choice([-3.0, 1.5])] for size in (1, 1, 2, 3)],
        "encoder_repetition_penalty": rng.choice([0.7, 1.6]),
        "exponential_decay_length_penalty": (rng.randint(0, 4), rng.choice([0.8, 1.4])),
    }
    options = {name: value for name, value in choices.items() if rng.random() < 0.3}
    if len(options.get("suppress_tokens", ())) > 30:  # few tokens are left, so these could ban them all
        options.pop("no_repeat_ngram_size", None)
        options.pop("encoder_no_repeat_ngram_size", None)
    if options.keys() & {
        "min_length",
        "min_new_tokens",
        "no_repeat_ngram_size",
        "encoder_no_repeat_ngram_size",
        "forced_bos_token_id",
        "forced_eos_token_id",
        "bad_words_ids",
    }:
        options.pop("exponential_decay_length_penalty", None)  # Transformers makes NaN of a banned end token
    options |= rng.choice([{"max_new_tokens": rng.randint(3, 10)}, {"max_length": rng.randint(6, 12)}])
    if beams:
        options["num_beams"] = width = rng.randint(2, 4)
        options["num_return_sequences"] = rng.randint(1, width)
        options["length_penalty"] = rng.choice([1.0, 0.0, 2.0, -0.5, 0.6])
        options["early_stopping"] = rng.choice([True, False, "never"])
    return options


def expected_outputs(reference, source, prefix, options):
    prompt = [0, options["forced_bos_token_id"]] if prefix and "forced_bos_token_id" in options else [0]
    prompt += prefix
    if penalty := options.get("encoder_repetition_penalty"):
        # Transformers' own gives each input's ids to one row, and so reaches only its first beam.
        rows = torch.tensor([source] * options.get("num_beams", 1))
        patch = mock.patch.object(
            generation_utils,
            "EncoderRepetitionPenaltyLogitsProcessor",
            lambda **_: EncoderRepetitionPenaltyLogitsProcessor(penalty, rows),
        )
    else:
        patch = nullcontext()
    with patch:
        return generated(reference, source, prompt, options)


def generated(reference, source, prompt, options):
    output = reference.generate(
        torch.tensor([source]),
        decoder_input_ids=torch.tensor([prompt]),
        output_scores=True,
        return_dict_in_generate=True,
        **options,
    )
    ends = options.get("eos_token_id", [1])
    sequences = []
    for row in output.sequences.tolist():
        end = next((at for at in range(len(prompt), len(row)) if row[at] in ends), len(row))
        sequences.append(row[1 : end + 1])
    return sequences, output.sequences_scores.tolist() if "num_beams" in options else [None]


@pytest.mark.filterwarnings("ignore:Unfeasible length constraints")
@pytest.mark.parametrize("beams", [False, True], ids=["greedy", "beams"])
@pytest.mark.parametrize("seed", range(40))
def test_random_options_give_the_same_tokens_and_scores(reference, engine, seed, beams):
    rng = random.Random(2 * seed + beams)
    options = random_options(rng, beams)
    sources = [[rng.randrange(1, 12) for _ in range(rng.randint(1, 9))] for _ in range(3)]
    prefix = [rng.choice(COMMON) for _ in range(rng.randint(1, 2))] if rng.random() < 0.25 else []
    lookup = 0 if beams else rng.choice([0, 4])
    results = decode(engine, sources, prefix, prompt_lookup_num_tokens=lookup, **options)
    for source, outputs in zip(sources, results, strict=True):
        sequences, scores = expected_outputs(reference, source, prefix, options)
        assert [output.token_ids for output in outputs] == sequences, options
        expected = pytest.approx(scores, rel=1e-4, abs=1e-4) if beams else scores
        assert [output.score for output in outputs] == expected, options


@pytest.mark.parametrize("seed", range(6))
def test_exponential_decay_gives_the_same_tokens(reference, engine, seed):
    rng = random.Random(seed)
    options = {"exponential_decay_length_penalty": (rng.randint(0, 3), 1.3), "max_new_tokens": 12}
    options |= {"num_beams": 3} if seed % 2 else {}
    source = [rng.randrange(1, 12) for _ in range(6)]
    [outputs] = decode(engine, [source], **options)
    assert [output.token_ids for output in outputs] == expected_outputs(reference, source, [], options)[0]


@torch.no_grad()
def diverse_outputs(reference, source, beams, groups, penalty, repetition, steps, **ranking):
    """Transformers 4.57 has the parts of diverse beam search, but fetches their loop from the Hub."""
    size = beams // groups
    scorer = BeamSearchScorer(
        1, beams, "cpu", num_beam_hyps_to_keep=beams, num_beam_groups=groups, max_length=steps + 1, **ranking
    )
    hamming, repeats = (
        HammingDiversityLogitsProcessor(penalty, beams, groups),
        RepetitionPenaltyLogitsProcessor(repetition),
    )
    ids, totals = (
        torch.zeros((beams, 1), dtype=torch.long),
        torch.tensor([0.0, *[-1e9] * (size - 1)] * groups),
    )
    ends = {"pad_token_id": VOCABULARY - 1, "eos_token_id": 1, "decoder_prompt_len": 1}
    while ids.shape[1] <= steps and not scorer.is_done:
        logprobs = (
            reference(torch.tensor([source] * beams), decoder_input_ids=ids).logits[:, -1].log_softmax(-1)
        )
        taken = torch.zeros(beams, dtype=torch.long)
        for group in range(groups):
            rows = slice(group * size, (group + 1) * size)
            scores = repeats(ids[rows], hamming(ids[rows], logprobs[rows], taken, group)) + totals[rows, None]
            best, at = scores.view(1, -1).topk(2 * size)
            chosen = scorer.process(
                ids[rows], best, at % VOCABULARY, at // VOCABULARY, group_index=group, **ends
            )
            totals[rows], taken[rows] = chosen["next_beam_scores"], chosen["next_beam_tokens"]
            ids[rows] = ids[rows][chosen["next_beam_indices"]]
        ids = torch.cat([ids, taken[:, None]], 1)
    final = scorer.finalize(ids, totals, None, None, max_length=steps + 1, **ends)
    rows = [row[1:] for row in final["sequences"].tolist()]
    return [row[: row.index(1) + 1] if 1 in row else row for row in rows], final["sequence_scores"].tolist()


@pytest.mark.parametrize("seed", range(16))
def test_diverse_beams_give_the_same_tokens_and_scores(reference, engine, seed):
    rng = random.Random(seed)
    (beams, groups), source = (
        rng.choice([(2, 2), (4, 2), (6, 3), (3, 3)]),
        [rng.randrange(1, 12) for _ in range(5)],
    )
    penalty, repetition, length_penalty = (
        rng.choice([0.4, 2.0]),
        rng.choice([1.0, 1.4]),
        rng.choice([1.0, 0.5]),
    )
    sequences, scores = diverse_outputs(
        reference, source, beams, groups, penalty, repetition, 9, length_penalty=length_penalty
    )
    options = {
        "num_beams": beams,
        "num_return_sequences": beams,
        "num_beam_groups": groups,
        "max_new_tokens": 9,
    }
    [outputs] = decode(
        engine,
        [source],
        diversity_penalty=penalty,
        repetition_penalty=repetition,
        length_penalty=length_penalty,
        **options,
    )
    assert [output.score for output in outputs] == pytest.approx(scores, abs=1e-4)
    assert sorted(output.token_ids for output in outputs) == sorted(sequences)

"""Constrained beam search, on scores that have nothing to do with the phrases."""

import random

import pytest

from seq2onnx.runtime.decoding.phrases import Phrase, PhraseMatcher, Progress
from tests.support.engines import decode, make_request, random_engine, run_requests


def places(ids, phrase):
    return [
        at
        for spelling in phrase.spellings
        for at in range(len(ids))
        if tuple(ids[at : at + len(spelling)]) == spelling
    ]


def constrained(engine, phrases, **options):
    request = make_request(engine, [3, 4], **options)
    request.phrases = phrases
    run_requests(engine, [request], lambda _: None)
    return request.outputs


@pytest.mark.parametrize("seed", range(60))
def test_every_output_holds_every_phrase_however_tight_the_limit(seed):
    rng = random.Random(seed)

    def spelling():
        return tuple(
            rng.randrange(2, 6) for _ in range(rng.randint(1, 4))
        )  # few tokens, so that they overlap

    phrases = [Phrase(tuple(spelling() for _ in range(rng.randint(1, 2)))) for _ in range(rng.randint(1, 4))]
    limit, beams = sum(phrase.shortest for phrase in phrases) + rng.choice([1, 2, 30]), rng.randint(1, 5)
    options = {"no_repeat_ngram_size": rng.choice([0, 2]), "num_return_sequences": rng.randint(1, beams)}
    outputs = constrained(random_engine(), phrases, num_beams=beams, max_new_tokens=limit, **options)
    assert outputs and outputs == sorted(outputs, key=lambda output: -output.score)
    assert all(places(output.token_ids, phrase) for output in outputs for phrase in phrases)


@pytest.mark.parametrize("seed", range(20))
def test_stand_ins_come_once_and_in_order(seed):
    phrases = [Phrase(((2 + seed % 3, 7 + n),), once=True, after=n - 1 if n else None) for n in range(3)]
    [output] = constrained(random_engine(vocabulary=11 + seed), phrases, num_beams=1 + seed % 4)
    found = [places(output.token_ids, phrase) for phrase in phrases]
    assert [len(each) for each in found] == [1, 1, 1] and found == sorted(found)


TEXTS = {2: " click", 3: " Click", 4: " word", 5: ".", 6: ' "', 7: "0", 8: " X1"}


def progress_after(phrase, tokens):
    matcher, progress = PhraseMatcher([phrase], TEXTS.get), Progress()
    for token in tokens:
        progress = matcher.after(progress, token)
    return progress


@pytest.mark.parametrize(
    ("tokens", "met"), [([3], 1), ([4, 5, 6, 3], 1), ([4, 3], 0), ([4, 6, 3], 0), ([4, 2], 1)]
)
def test_a_capital_counts_only_at_the_start_of_a_sentence(tokens, met):
    assert progress_after(Phrase(((2,),), capitalized=((3,),)), tokens).met == met


def test_no_digit_extends_a_stand_in():
    stand_in = Phrase(((8,),), once=True)
    assert progress_after(stand_in, [8, 7]) is None and progress_after(stand_in, [8, 4, 7]).met


def test_plain_and_constrained_requests_share_a_batch():
    engine = random_engine()
    plain, steered = (make_request(engine, [3, 4], num_beams=3) for _ in range(2))
    steered.phrases = [Phrase(((20, 21, 22),))]
    run_requests(engine, [plain, steered], lambda _: None)
    assert engine.batches[0].steps[0][0] == (6, 1)
    assert plain.outputs == decode(engine, [[3, 4]], num_beams=3)[0]
    assert steered.outputs == constrained(engine, steered.phrases, num_beams=3) != plain.outputs

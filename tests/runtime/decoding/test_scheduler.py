import threading
from collections import deque

import numpy as np
import pytest

from seq2onnx.errors import FolderError, OptionError
from seq2onnx.runtime.decoding import scheduler as scheduling
from seq2onnx.runtime.decoding.pool import Pool
from seq2onnx.runtime.decoding.scheduler import WINDOW
from seq2onnx.runtime.decoding.scoring import score_targets
from seq2onnx.runtime.protocol import Limits
from tests.support.engines import ScriptedEngine, decode, make_request, random_engine, run_requests

SOURCES = [[2 + index] * (1 + index % 5) for index in range(12)]
MIXES = {
    1: [{}, {"do_sample": True, "seed": 1}, {"repetition_penalty": 2.0}, {"output_scores": True}],
    3: [
        {"num_beams": 3},
        {"do_sample": True, "seed": 1, "num_return_sequences": 3},
        {"num_beams": 3, "eos_token_id": [1, 2, 3], "no_repeat_ngram_size": 1, "renormalize_logits": True},
        {"num_beams": 3, "do_sample": True, "seed": 2, "prefix_ids": [5, 1, 6]},
    ],
}


def copying_engine():
    """Copies its source, with 3 in the place of 9."""

    def script(source, fed):
        token = source[len(fed) - 1]
        return np.eye(30)[3 if token == 9 else token]

    return ScriptedEngine(script, Limits(30, 30))


class Scheduler(scheduling.Scheduler):
    """With a queue of its own, so that a test can drive it step by step."""

    def __init__(self, engine, beam_size):
        super().__init__(engine, beam_size)
        self.waiting = deque()
        self.add = self.waiting.append

    def __len__(self):
        return super().__len__() + len(self.waiting)

    def step(self):
        self.prefill(self.take(self.waiting))
        return super().step()


def drain(scheduler):
    return [request for _ in iter(scheduler.__len__, 0) for request in scheduler.step()]


@pytest.mark.parametrize("continuous", [True, False])
@pytest.mark.parametrize("width", MIXES)
def test_requests_with_mixed_options_give_what_they_give_alone(width, continuous):
    engine = random_engine(continuous=continuous)
    scheduler, cases = Scheduler(engine, width), list(zip(SOURCES, MIXES[width] * 3, strict=True))
    requests = [make_request(engine, source, **options) for source, options in cases]
    for request in requests:
        scheduler.add(request)
        scheduler.step()
    drain(scheduler)
    for request, (source, options) in zip(requests, cases, strict=True):
        # A neighbour that needs every logit changes the order in which a logsumexp is added up.
        [alone] = decode(random_engine(), [source], **options)
        assert request.outputs == [
            each._replace(score=each.score and pytest.approx(each.score, rel=1e-6)) for each in alone
        ]


def test_the_batch_stays_full_and_takes_the_longest_first():
    engine = random_engine(capacity=3)
    decode(engine, SOURCES)
    [batch] = engine.batches
    rows = [shape[0] for shape, _ in batch.steps]
    assert rows == sorted(rows, reverse=True) and rows[0] == 3
    assert [len(source) for source in batch.added] == sorted(map(len, SOURCES), reverse=True)


def test_cancelling_leaves_the_others_unchanged():
    engine = random_engine(capacity=3)
    requests = [make_request(engine, source, min_new_tokens=3) for source in SOURCES[:5]]
    finished = []
    pool = Pool(engine, 1, lambda _, left: finished.extend(r for r in left if r.outputs))
    steps = pool.run(requests)
    next(steps)
    assert requests[4].running and not requests[0].running  # one is running and one is waiting
    pool.cancel([requests[0], requests[4], requests[0]])
    list(steps)
    assert set(requests[1:4]) == set(finished)
    assert [r.outputs for r in requests] == [None, *decode(engine, SOURCES[1:4], min_new_tokens=3), None]


@pytest.mark.parametrize("beams", [1, 2, 4])
def test_settled_tokens_are_never_taken_back(beams):
    engine, early = random_engine(), 0
    for source in SOURCES:
        scheduler, request = Scheduler(engine, beams), make_request(engine, source, num_beams=beams)
        scheduler.add(request)
        seen = []
        while not scheduler.step():
            assert request.settled()[: len(seen)] == seen
            seen = request.settled()
        assert request.outputs[0].token_ids[: len(seen)] == seen
        early += len(seen)
    assert early


@pytest.mark.parametrize(
    ("options", "need"),
    [
        ({}, (1, False)),
        ({"min_new_tokens": 3, "bad_words_ids": [[4]], "forced_bos_token_id": 5}, (1, False)),
        ({"suppress_tokens": list(range(2, 20))}, (1, False)),
        ({"repetition_penalty": 1.2}, (1, False)),
        ({"do_sample": True}, (62, False)),
        ({"do_sample": True, "top_k": 0}, (0, False)),
        ({"num_beams": 2, "num_beam_groups": 2, "diversity_penalty": 1.0}, (4, True)),
        ({"output_scores": True}, (1, True)),
        ({"num_beams": 3}, (6, True)),
    ],
)
def test_a_step_asks_for_no_more_than_it_needs(options, need):
    decode(engine := random_engine(), SOURCES[:2], **options)
    assert {(asked.top_k, asked.logsumexp) for _, asked in engine.batches[0].steps} == {need}


def test_beams_need_no_fork_until_they_differ():
    decode(engine := random_engine(), SOURCES, num_beams=4, forced_bos_token_id=5)
    assert min(shared for _, _, shared in engine.batches[0].forks) == 2


def test_prompt_lookup_takes_fewer_steps_for_the_same_output():
    source = [*range(4, 26), 1]
    [[output]] = decode(engine := copying_engine(), [source[:-1] + [1] * 9], prompt_lookup_num_tokens=6)
    assert output.token_ids == [3 if token == 9 else token for token in source]
    assert len(engine.batches[0].steps) < 10


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 4}])
def test_output_stops_at_the_position_table(options):
    [[output]] = decode(
        random_engine(target_length=5), [[3]], min_length=99, forced_eos_token_id=1, **options
    )
    assert (len(output.token_ids), output.token_ids[-1], output.finish_reason) == (5, 1, "length")


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"do_sample": True}, {"do_sample": True, "num_beams": 2}]
)
def test_rules_that_run_out_of_tokens_do_not_break_the_batch(options):
    rules = {"no_repeat_ngram_size": 1, "min_new_tokens": 8, "max_new_tokens": 8, "renormalize_logits": True}
    [[output]] = decode(random_engine(vocabulary=5), [[3]], **rules, **options)
    assert sorted(output.token_ids[:3]) == [2, 3, 4] and output.finish_reason == "length"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bad_words_ids": [[3, 30]]}, "bad_words_ids holds the token id 30"),
        ({"suppress_tokens": list(range(30))}, "ban every token"),
        ({"prefix_ids": [3, 4], "max_length": 3}, "no room"),
        ({"decoder_start_token_id": None}, "no start token"),
    ],
)
def test_options_that_the_model_cannot_meet_are_refused(options, message):
    with pytest.raises(OptionError, match=message):
        make_request(random_engine(), [3], **options)


def test_output_scores_sums_the_models_own_log_probabilities():
    engine = random_engine()
    results = decode(engine, SOURCES, output_scores=True, repetition_penalty=0.5, forced_bos_token_id=4)
    rows = score_targets(engine, SOURCES, [outputs[0].token_ids for outputs in results], 0)
    assert [outputs[0].score for outputs in results] == pytest.approx(list(map(sum, rows)), abs=1e-4)


def test_workers_share_the_inputs_and_run_each_once():
    engine = random_engine(workers=3, capacity=2)
    assert decode(engine, SOURCES, num_beams=2) == decode(random_engine(), SOURCES, num_beams=2)
    assert len(engine.batches) == 3
    assert sorted(list(source) for batch in engine.batches for source in batch.added) == sorted(SOURCES)


def test_waiting_requests_hold_no_search_state():
    engine = random_engine(capacity=4)
    requests = [make_request(engine, [index], max_new_tokens=2) for index in range(2 * WINDOW)]
    started = []
    run_requests(engine, requests, lambda _: started.append(sum(r.running is not None for r in requests)))
    assert len(started) == len(requests) and max(started) <= 4


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("in_caller", [True, False])
def test_a_failure_in_one_worker_stops_them_all(error, in_caller):
    caller, failed = threading.current_thread(), threading.Event()

    def script(source, fed):
        if (threading.current_thread() is caller) == in_caller:
            failed.set()
            raise error
        assert failed.wait(30)
        return np.eye(3)[2]

    engine = ScriptedEngine(script, Limits(3, 3), workers=2)
    with pytest.raises(error):
        decode(engine, [[2]] * 200)
    assert sum(len(batch.added) for batch in engine.batches) < 100
    assert "seq2onnx-worker" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True}])
def test_nan_scores_are_an_error(options):
    engine = ScriptedEngine(lambda source, fed: np.full(5, np.nan), Limits(5, 5))
    with pytest.raises(FolderError, match="NaN"):
        decode(engine, [[3]], **options)


def test_source_ids_beyond_the_target_vocabulary_ban_nothing():
    [[output]] = decode(random_engine(vocabulary=5), [[3, 90]], encoder_no_repeat_ngram_size=1)
    assert output.token_ids and 3 not in output.token_ids


def test_a_step_names_the_tokens_that_it_bans():
    decode(engine := random_engine(), [[3]], suppress_tokens=[4, 5], min_new_tokens=2)
    assert [need.named.tolist() for _, need in engine.batches[0].steps[:3]] == [
        [[1, 4, 5]],
        [[1, 4, 5]],
        [[4, 5]],
    ]


def test_a_huge_length_limit_does_not_overflow_the_penalty():
    engine = ScriptedEngine(
        lambda source, fed: np.array([-np.inf, 0, 0 if len(fed) < 4 else -np.inf]), Limits(3, 3)
    )
    options = {"num_beams": 2, "early_stopping": "never", "length_penalty": 20.0, "max_new_tokens": 2**62}
    [[output]] = decode(engine, [[2]], **options)
    assert output.token_ids == [2, 2, 2, 1]

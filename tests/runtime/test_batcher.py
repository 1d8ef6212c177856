import queue
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from seq2onnx.runtime.batcher import Batcher
from seq2onnx.runtime.groups import RequestGroup
from seq2onnx.runtime.runner import Runner
from seq2onnx.server.fields import Completion
from seq2onnx.server.tasks import Task
from tests.support.engines import decode, make_request, random_engine

SOURCES = [[index, 1] for index in range(2, 26)]
PLAIN = Completion([], {}, {}, [], stream=False, stream_usage=False, generates=True)


class Bench:
    def __init__(self, engine):
        self.engine, self.sizes = engine, []
        tokenizer = SimpleNamespace(
            missing_ids=lambda ids: [], unknown_id=lambda target: None, decode=lambda ids, _: str(ids)
        )
        self.runner = Runner(engine, tokenizer, None)
        self.batcher = Batcher(engine, self.sizes.append)

    def submit(self, sources, **options):
        updates = queue.Queue()
        requests = [make_request(self.engine, source, **options) for source in sources]
        groups = [RequestGroup([request], request.settings.options) for request in requests]
        tasks = [Task(self.runner, group, i, PLAIN, updates.put) for i, group in enumerate(groups)]
        self.batcher.submit(tasks)
        return updates

    def run(self, sources):
        return collect(self.submit(sources), len(sources))


def collect(updates, count):
    """The texts in order, and then the errors."""
    updates = [updates.get(timeout=60) for _ in range(count)]
    choices = sorted(choice for update in updates for choice in update.choices)
    return [choice.text for choice in choices] + [update.error for update in updates if update.error]


@pytest.fixture
def bench():
    bench = Bench(random_engine(capacity=8))
    yield bench
    bench.batcher.close()
    assert bench.batcher.load() == (0, 0)


def expected(sources):
    return [str(outputs[0].token_ids) for outputs in decode(random_engine(), sources)]


def test_an_input_that_breaks_the_engine_fails_alone(bench):
    sound, fault = bench.engine.script, RuntimeError("poison")

    def script(source, fed):
        if source[0] == 5:
            raise fault
        return sound(source, fed)

    bench.engine.script = script
    assert bench.run(SOURCES) == [*expected([source for source in SOURCES if source[0] != 5]), fault]


def test_an_engine_that_cannot_open_a_batch_fails_requests_and_recovers(bench):
    sound, bench.engine.open = bench.engine.open, lambda width: 1 / 0
    assert [type(error) for error in bench.run(SOURCES[:3])] == [ZeroDivisionError] * 3
    bench.engine.open = sound
    assert bench.run(SOURCES) == expected(SOURCES)


def test_a_request_that_samples_does_not_take_the_shortlist_from_others(bench):
    bench.engine.limits = replace(bench.engine.limits, has_shortlist=True)
    for updates in [bench.submit(SOURCES[:2]), bench.submit(SOURCES[:2], do_sample=True)]:
        collect(updates, 2)
    uses = [sorted({need.shortlist for _, need in batch.steps}) for batch in bench.engine.batches]
    assert sorted(uses) == [[False], [True]]


def test_a_team_works_under_load(bench):
    sound = bench.engine.script
    bench.engine.workers = lambda lengths, width: 3 if len(lengths) >= 16 else 1
    together, arrived = threading.Barrier(3), set()

    def script(source, fed):
        if threading.current_thread() not in arrived:
            arrived.add(threading.current_thread())
            together.wait(60)
        return sound(source, fed)

    bench.engine.script = script
    assert bench.run(SOURCES) == expected(SOURCES)
    assert (len(bench.engine.batches), max(bench.sizes)) == (3, 8)
    bench.engine.script = sound
    assert bench.run(SOURCES[:1]) == expected(SOURCES[:1])
    assert len(bench.engine.batches) == 4


def hold(engine, source):
    """Stops the batch that takes this source. Gives the events that it has stopped, and that frees it."""
    sound, reached, freed = engine.script, threading.Event(), threading.Event()

    def script(given, fed):
        if list(given) == source:
            reached.set()
            freed.wait(120)
        return sound(given, fed)

    engine.script = script
    return reached, freed


@pytest.mark.parametrize("bulk", [[[3] * 2000], SOURCES], ids=["long", "many"])
def test_a_short_request_runs_beside_a_bulk_one(bench, bulk):
    reached, freed = hold(bench.engine, bulk[0])
    updates = bench.submit(bulk)
    try:
        assert reached.wait(60)
        assert bench.run([[9, 9, 1]]) == expected([[9, 9, 1]]) and updates.empty()
    finally:
        freed.set()
    assert collect(updates, len(bulk)) == expected(bulk)


def test_requests_take_turns(bench):
    bench.engine.capacity = 1
    first, second = SOURCES[:12], SOURCES[12:]
    reached, freed = hold(bench.engine, first[2])
    queues = [bench.submit(first)]
    assert reached.wait(60)
    queues.append(bench.submit(second))
    freed.set()
    assert [collect(updates, 12) for updates in queues] == [expected(first), expected(second)]
    owners = "".join("a" if list(source) in first else "b" for source in bench.engine.batches[0].added)
    assert owners == "aaa" + "ab" * 9 + "bbb"

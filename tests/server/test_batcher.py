import queue
import threading
from types import SimpleNamespace

import pytest

from seq2onnx.runtime.runner import RequestGroup, Runner
from seq2onnx.server.batcher import Batcher
from seq2onnx.server.tasks import Task
from tests.support.engines import decode, make_request, random_engine

SOURCES = [[index, 1] for index in range(2, 26)]


class Bench:
    def __init__(self, engine):
        self.engine, self.updates, self.sizes = engine, queue.Queue(), []
        self.runner = Runner(engine, SimpleNamespace(missing_ids=lambda ids: [], decode=str), None)
        self.batcher = Batcher(engine, self.sizes.append)

    def submit(self, sources):
        requests = [make_request(self.engine, source) for source in sources]
        groups = [RequestGroup([request], request.settings.options) for request in requests]
        self.batcher.submit(
            [Task(self.runner, group, i, [], False, self.updates.put) for i, group in enumerate(groups)]
        )

    def run(self, sources):
        self.submit(sources)
        updates = sorted((self.updates.get(timeout=60) for _ in sources), key=lambda update: update.prompt)
        return [update.error or update.choices[0].text for update in updates]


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
    assert bench.run(SOURCES) == [
        fault if s[0] == 5 else text for s, text in zip(SOURCES, expected(SOURCES), strict=True)
    ]


def test_an_engine_that_cannot_open_a_batch_fails_requests_and_recovers(bench):
    sound, bench.engine.open = bench.engine.open, lambda width, workers: 1 / 0
    assert [type(error) for error in bench.run(SOURCES[:3])] == [ZeroDivisionError] * 3
    bench.engine.open = sound
    assert bench.run(SOURCES) == expected(SOURCES)


def test_a_team_works_under_load_and_one_worker_otherwise(bench):
    sound, open_batch, teams = bench.engine.script, bench.engine.open, []
    bench.engine.workers = lambda lengths, width: 3 if len(lengths) >= 16 else 1
    bench.engine.open = lambda width, workers: teams.append(workers) or open_batch(width, workers)
    together, arrived = threading.Barrier(3), set()

    def script(source, fed):
        if threading.current_thread() not in arrived:
            arrived.add(threading.current_thread())
            together.wait(60)
        return sound(source, fed)

    bench.engine.script = script
    assert bench.run(SOURCES) == expected(SOURCES)
    assert (teams, max(bench.sizes)) == ([3, 3, 3], 8)
    bench.engine.script = sound
    assert bench.run(SOURCES[:1]) == expected(SOURCES[:1])
    assert teams[3:] == [1]

"""How a model's threads are shared between calls."""

import threading
from types import SimpleNamespace

import pytest

from seq2onnx.runtime.native import abi, threads
from seq2onnx.runtime.native.engine import NativeEngine
from seq2onnx.runtime.native.threads import Threads


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def share(pool, most=64):
    pool.run((abi.Operation * 0)(), call := abi.Call(), most)
    return call.threads


def elsewhere(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def eight_threads():
    return Threads(SimpleNamespace(run=lambda *_: None), 8)


def test_a_paused_caller_gives_its_threads_to_the_others(clock):
    pool = eight_threads()
    elsewhere(lambda: share(pool))
    assert share(pool) == 4
    clock.now = 0.1
    assert share(pool) == 8


def test_a_caller_that_has_finished_gives_them_at_once(clock):
    pool = eight_threads()
    elsewhere(lambda: (share(pool), pool.leave()))
    assert share(pool) == 8


def test_a_call_takes_no_more_threads_than_it_has_work_for():
    assert share(eight_threads(), most=3) == 3


@pytest.mark.parametrize(
    ("cores", "rows", "workers"), [(2, 31, 1), (2, 32, 2), (24, 999, 24), (8, 80, 4), (96, 9999, 32)]
)
def test_workers_are_sized_from_the_cores(cores, rows, workers):
    engine = SimpleNamespace(threads=SimpleNamespace(count=cores))
    assert NativeEngine.workers(engine, [10] * rows, 1) == workers

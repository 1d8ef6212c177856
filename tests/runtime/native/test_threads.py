"""How a model's threads are shared between calls."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from seq2onnx.formats.manifest import Manifest
from seq2onnx.runtime.engines import open_native
from seq2onnx.runtime.native import abi, engine, threads
from seq2onnx.runtime.native.threads import Threads
from tests.support import tiny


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


def eight_threads(cpus=8):
    with mock.patch("os.cpu_count", return_value=cpus):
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


def test_no_more_threads_run_than_the_machine_has_cpus():
    assert share(eight_threads(cpus=2)) == 2


@pytest.mark.parametrize(
    ("cores", "count", "rows", "workers"),
    [(2, 2, 31, 1), (2, 2, 32, 2), (2, 8, 999, 2), (24, 24, 999, 24), (8, 8, 80, 4), (96, 96, 9999, 32)],
)
def test_workers_are_sized_from_the_cores(monkeypatch, cores, count, rows, workers):
    monkeypatch.setattr(engine, "usable_cores", lambda: cores)
    folder = tiny.export("t5")
    assert open_native(folder, Manifest.read(folder), "int8", count).workers([10] * rows, 1) == workers

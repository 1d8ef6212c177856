"""A fork while another thread computes a cached property."""

import multiprocessing
import threading
from pathlib import Path

import pytest

import seq2onnx
from seq2onnx.caching import cached_property


class Slow:
    def __init__(self, wait):
        self.wait = wait

    @cached_property
    def value(self):
        return self.wait()


def test_it_is_computed_once():
    slow = Slow(iter(range(9)).__next__)
    assert (slow.value, slow.value) == (0, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_thread():
    entered, leave = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: Slow(lambda: (entered.set(), leave.wait())).value)
    thread.start()
    entered.wait()
    child = multiprocessing.get_context("fork").Process(target=lambda: Slow(int).value, daemon=True)
    child.start()
    child.join(20)
    leave.set()
    child.kill()
    assert child.exitcode == 0


def test_the_standard_librarys_is_not_used():
    paths = [path for path in Path(seq2onnx.__file__).parent.rglob("*.py") if path.name != "caching.py"]
    lines = [line for path in paths for line in path.read_text().splitlines()]
    assert not [line for line in lines if "functools" in line and "cached_property" in line]

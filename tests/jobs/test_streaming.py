from contextlib import closing
from itertools import count

import pytest

import seq2onnx
from seq2onnx.errors import InputError
from seq2onnx.jobs.lines import Line
from seq2onnx.jobs.streaming import LineStream
from seq2onnx.runtime import calls
from seq2onnx.runtime.decoding.scheduler import Scheduler
from tests.support.workloads import sentences, tiny_export

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")


@pytest.fixture(scope="module")
def model():
    return seq2onnx.load(tiny_export(), threads=2)


def numbered(texts):
    return (Line(number, text, None) for number, text in enumerate(texts, 1))


def answers(model, lines, **options):
    batches = LineStream(lines).answers(model.runner, model.runner.settings({"max_new_tokens": 5, **options}))
    with closing(batches):
        for batch in batches:
            yield from batch


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"split_sentences": True}, {"do_sample": True, "seed": 3}]
)
def test_answers_are_generates_and_in_order(model, monkeypatch, options):
    monkeypatch.setattr(calls, "WINDOW_INPUTS", 8)
    texts = [*sentences(40), "", "The house is red. The cat is old."]
    expected = [result.text for result in model.generate(texts, max_new_tokens=5, **options)]
    assert [answer.result.text for answer in answers(model, numbered(texts), **options)] == expected


def test_an_endless_producer_fills_batches_and_is_held_back(model, monkeypatch):
    monkeypatch.setattr(calls, "WINDOW_INPUTS", 64)
    produced, sizes, step = count(), [], Scheduler.step
    monkeypatch.setattr(Scheduler, "step", lambda batch: sizes.append(len(batch)) or step(batch))
    with closing(answers(model, numbered("the house" for _ in produced))) as endless:
        assert [next(endless).line for _ in range(1000)] == list(range(1, 1001))
    assert next(produced) <= 1000 + 5 * 64
    assert sum(sizes) / len(sizes) > 8


def test_a_line_that_runs_out_of_memory_fails_alone(model, monkeypatch):
    def prefill(batch, requests, original=Scheduler.prefill):
        if any(len(request.source) > 40 for request in requests):
            raise MemoryError
        original(batch, requests)

    monkeypatch.setattr(Scheduler, "prefill", prefill)
    first, failed, last = answers(model, numbered(["a", "a " * 50, "a"]))
    assert first.result.text == last.result.text and "memory" in failed.problem


def test_what_was_read_is_answered_before_a_read_fails(model):
    def lines():
        yield Line(1, "a", None)
        raise InputError("cannot be read")

    stream = answers(model, lines())
    assert next(stream).result
    with pytest.raises(InputError, match="cannot be read"):
        next(stream)

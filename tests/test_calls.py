"""Concurrent calls from tasks and threads, and lazy ones."""

import asyncio
import gc
import multiprocessing
import pickle
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing
from itertools import count, islice

import pytest

import seq2onnx
from seq2onnx.errors import InputError, OptionError, Seq2OnnxWarning
from seq2onnx.runtime import calls
from seq2onnx.runtime.decoding import pool
from seq2onnx.runtime.decoding.scheduler import Scheduler
from seq2onnx.runtime.protocol import ENGINES
from seq2onnx.runtime.runner import Runner
from tests.support.workloads import sentences, tiny_export

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")

TEXTS = sentences(12)
SHORT = {"max_new_tokens": 6}
LONG = {"min_new_tokens": 200, "max_new_tokens": 200}
KINDS_OF_OUTPUT = [
    {},
    {"num_beams": 2},
    {"do_sample": True, "seed": 1},
    {"split_sentences": True},
    {"choices": ["red", "old"]},
]


@pytest.fixture
def model():
    model = seq2onnx.load(tiny_export(), threads=1)
    yield model
    model.runner.batcher.close()


class Gate:
    """Holds every decoder step after the first few until it is opened, and records the batches' sizes."""

    def __init__(self, monkeypatch, free_steps=0):
        self.sizes, self.reached, self.opened, step = [], threading.Event(), threading.Event(), Scheduler.step

        def held_step(batch):
            self.sizes.append(len(batch))
            if len(self.sizes) > free_steps:
                self.reached.set()
                assert self.opened.wait(60)
            return step(batch)

        monkeypatch.setattr(Scheduler, "step", held_step)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def holds(model, requests):
    wait_until(lambda: sum(model.runner.batcher.load()) == requests)


async def gather(*coroutines):
    return await asyncio.gather(*coroutines, return_exceptions=True)


async def joined(pieces):
    return "".join([piece async for piece in pieces])


def texts_of(results):
    return [result.text for result in results]


@pytest.mark.parametrize("engine", ENGINES)
def test_concurrent_calls_with_any_options_give_what_generate_does(engine):
    model, text = seq2onnx.load(tiny_export(), engine=engine), "The house is red. The cat is old."
    each = [SHORT | options for options in KINDS_OF_OUTPUT]
    expected = [model.generate(text, **options).text for options in each]
    assert texts_of(asyncio.run(gather(*(model.agenerate(text, **options) for options in each)))) == expected
    assert asyncio.run(gather(*(joined(model.astream(text, **options)) for options in each))) == expected
    inputs = [*TEXTS, "", None]
    assert asyncio.run(model.agenerate(inputs, **SHORT)) == model.generate(inputs, **SHORT)
    assert asyncio.run(model.agenerate([])) == []


def test_markup_and_alignments_come_through_every_call(model):
    pages = ["<p>The <b>old</b> house is <code>x</code>.</p><p>We see a tree.</p>", "<br>", "the <i>cat</i>"]
    for inputs, options in ((pages, SHORT | {"format": "html"}), (TEXTS, SHORT | {"alignments": True})):
        expected = [(result.text, result.alignments) for result in model.generate(inputs, **options)]
        assert "<code>x</code>" in expected[0][0] or expected[0][1]
        for results in (
            asyncio.run(gather(*(model.agenerate(text, **options) for text in inputs))),
            model.generate_iter(inputs, **options),
        ):
            assert [(result.text, result.alignments) for result in results] == expected
    streamed = asyncio.run(joined(model.astream(pages[0], format="html", **SHORT)))
    assert streamed == model.generate(pages[0], format="html", **SHORT).text


def test_tasks_and_threads_join_one_batch(model, monkeypatch):
    options = {"min_new_tokens": 6, **SHORT}
    expected, gate = texts_of(model.generate(TEXTS, **options)), Gate(monkeypatch)

    async def tasks():
        waiting = [model.agenerate(text, **options) for text in TEXTS[:4]]
        return texts_of(await gather(*waiting))

    with ThreadPoolExecutor(9) as threads:
        from_tasks = threads.submit(asyncio.run, tasks())
        holds(model, 4)
        whole = threads.map(lambda text: model.generate(text, **options).text, TEXTS[4:8])
        streamed = threads.map(lambda text: "".join(model.stream(text, **options)), TEXTS[8:])
        holds(model, 12)
        gate.opened.set()
        assert [*from_tasks.result(), *whole, *streamed] == expected
    assert max(gate.sizes) == 12


def test_a_lone_call_starts_no_thread(model, monkeypatch):
    monkeypatch.delattr(threading.Thread, "start")
    assert model.generate(TEXTS[0], **SHORT).text == "".join(model.stream(TEXTS[0], **SHORT))


def test_the_event_loop_neither_tokenizes_nor_decodes(model, monkeypatch):
    threads = {}
    for owner, name in ((Runner, "settings"), (Runner, "groups"), (Scheduler, "step"), (Runner, "result")):
        original = getattr(owner, name)

        def recorded(*arguments, name=name, original=original, **keywords):
            threads.setdefault(name, set()).add(threading.current_thread())
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, recorded)
    asyncio.run(model.agenerate(TEXTS, **SHORT))
    asyncio.run(joined(model.astream(TEXTS[0], split_sentences=True, **SHORT)))
    assert len(threads) == 4 and threading.main_thread() not in set().union(*threads.values())


@pytest.mark.parametrize("options", [{}, {"logits_processor": lambda ids, scores: scores}])
def test_cancelling_stops_the_work_at_the_next_step(model, monkeypatch, options):
    gate = Gate(monkeypatch, free_steps=2)

    async def cancel():
        call = asyncio.create_task(model.agenerate(sentences(100), **LONG, **options))
        await asyncio.to_thread(gate.reached.wait, 60)
        call.cancel()
        return await gather(call)

    monkeypatch.setattr(pool, "_IDLE_SECONDS", 0.01)
    before = set(threading.enumerate())
    assert isinstance(asyncio.run(cancel())[0], asyncio.CancelledError)
    gate.opened.set()
    wait_until(lambda: set(threading.enumerate()) <= before)
    assert (len(gate.sizes), model.runner.batcher.load()) == (3, (0, 0))


def test_closing_a_stream_stops_it_and_spares_the_others(model, monkeypatch):
    expected, gate = model.generate(TEXTS[1], **SHORT), Gate(monkeypatch, free_steps=20)

    async def leave_early():
        async with aclosing(model.astream(TEXTS[0], **LONG)) as pieces:
            assert await anext(pieces)
            await asyncio.to_thread(gate.reached.wait, 60)
            other = asyncio.create_task(model.agenerate(TEXTS[1], **SHORT))
            await asyncio.to_thread(holds, model, 2)
        gate.opened.set()
        return await other

    assert asyncio.run(leave_early()) == expected
    assert len(gate.sizes) == 21 + len(expected.token_ids)


def test_one_callers_fault_never_fails_another(model, monkeypatch):
    expected, prefill = model.generate(TEXTS, **SHORT), Scheduler.prefill

    def short_of_memory(batch, requests):
        if any(len(request.source) > 40 for request in requests):
            raise MemoryError
        prefill(batch, requests)

    monkeypatch.setattr(Scheduler, "prefill", short_of_memory)
    faulty = {
        InputError: model.agenerate([10**9]),
        OptionError: model.agenerate("a", num_beams=0),
        MemoryError: model.agenerate("a " * 50),
        ZeroDivisionError: model.agenerate("a", logits_processor=lambda ids, scores: 1 / 0),
    }
    found = asyncio.run(gather(*faulty.values(), *(model.agenerate(text, **SHORT) for text in TEXTS)))
    assert list(map(type, found[:4])) == list(faulty)
    assert found[4:] == expected


def test_a_logits_processor_may_call_the_model(model):
    inner = []

    def processor(ids, scores):
        inner.append(model.generate(TEXTS[1], **SHORT))
        return scores

    outer = asyncio.run(model.agenerate(TEXTS[0], logits_processor=processor, **SHORT))
    assert inner == [model.generate(TEXTS[1], **SHORT)] * len(outer.token_ids)


def test_a_sampled_stream_survives_the_failure_of_its_batch(model, monkeypatch):
    steps, step, requests = count(), Scheduler.step, set()

    def failing_once(batch):
        requests.update(batch.requests())
        return 1 / 0 if next(steps) == 20 else step(batch)

    monkeypatch.setattr(Scheduler, "step", failing_once)
    text = asyncio.run(joined(model.astream("a", do_sample=True, min_new_tokens=30, max_new_tokens=30)))
    assert [text] == [model.tokenizer.decode(request.outputs[0].token_ids) for request in requests]


def test_async_calls_warn_as_the_others_do(model):
    for call in (model.agenerate("a", min_new_tokens=256), joined(model.astream("a", **LONG))):
        with pytest.warns(Seq2OnnxWarning, match="cut at the length limit"):
            asyncio.run(call)


def test_ctrl_c_cancels_a_call_that_waits_in_a_shared_batch(model, monkeypatch):
    expected, gate = model.generate(TEXTS[0], **SHORT), Gate(monkeypatch)

    def interrupt():
        holds(model, 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor(2) as threads:
        other = threads.submit(asyncio.run, model.agenerate(TEXTS[0], **SHORT))
        assert gate.reached.wait(60)
        try:
            with pytest.raises(KeyboardInterrupt):
                threads.submit(interrupt)
                model.generate(TEXTS[1], **LONG)
        finally:
            signal.signal(signal.SIGINT, inherited)
            gate.opened.set()
        assert other.result() == expected
    assert set(gate.sizes) == {1}


def test_a_model_that_has_shared_batches_can_be_forked_and_pickled(model):
    def answer(model):
        return asyncio.run(model.agenerate(TEXTS[0], **SHORT))

    expected, context = answer(model), multiprocessing.get_context("fork")  # a worker now waits for more
    receiver, sender = context.Pipe()
    child = context.Process(target=lambda: sender.send(answer(model)), daemon=True)
    child.start()
    try:
        assert receiver.poll(60), "the child hangs"
        assert receiver.recv() == expected == answer(pickle.loads(pickle.dumps(model)))
    finally:
        child.kill()


def test_a_dropped_model_frees_its_engine(monkeypatch):
    monkeypatch.setattr(pool, "_IDLE_SECONDS", 0.01)
    model = seq2onnx.load(tiny_export())
    engine = weakref.ref(model.runner.engine)
    gc.disable()
    try:
        asyncio.run(model.agenerate(TEXTS, **SHORT))
        list(model.generate_iter(TEXTS, **SHORT))
        del model
        wait_until(lambda: engine() is None)
    finally:
        gc.enable()


@pytest.mark.parametrize("engine", ENGINES)
def test_the_interpreter_exits_cleanly_while_a_batch_runs(engine):
    program = (
        f"import itertools, seq2onnx; model = seq2onnx.load({str(tiny_export())!r}, engine={engine!r})\n"
        "results = model.generate_iter(itertools.repeat('the house'), min_new_tokens=50, max_new_tokens=50)\n"
        "next(results)"
    )
    ended = subprocess.run([sys.executable, "-W", "ignore", "-c", program], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, b"")


@pytest.mark.parametrize("options", KINDS_OF_OUTPUT)
def test_generate_iter_gives_generates_results_in_order(model, monkeypatch, options):
    monkeypatch.setattr(calls, "WINDOW_INPUTS", 4)
    inputs, options = [*TEXTS, "", None, "the cat"], SHORT | options
    expected = texts_of(model.generate(inputs, **options))
    assert texts_of(model.generate_iter(iter(inputs), **options)) == expected
    assert list(model.generate_iter([], **options)) == []


def test_generate_iter_reads_a_bounded_way_ahead_and_keeps_nothing(model, monkeypatch):
    monkeypatch.setattr(calls, "WINDOW_INPUTS", 16)
    read = []
    endless = (read.append(number) or "the house" for number in count())
    with closing(model.generate_iter(endless, max_new_tokens=2)) as results:
        assert not read
        assert max(len(read) - given for given, _ in enumerate(islice(results, 500))) <= 32
        gc.collect()
        assert (
            sum(
                type(each) is calls.Task and each._batcher is model.runner.batcher
                for each in gc.get_objects()
            )
            <= 48
        )
    holds(model, 0)


def test_generate_iter_reads_on_the_callers_thread(model):
    with closing(sqlite3.connect(":memory:")) as database:
        rows = database.execute("select 'the cat' union all select 'a tree'")
        found = list(model.generate_iter((text for (text,) in rows), **SHORT))
    assert found == model.generate(["the cat", "a tree"], **SHORT)


def test_generate_iter_gives_callbacks_each_inputs_index(model, monkeypatch):
    monkeypatch.setattr(calls, "WINDOW_INPUTS", 4)
    results = model.generate_iter(TEXTS, prefix_allowed_tokens_fn=lambda at, _: [5 + at], max_new_tokens=1)
    assert [result.token_ids for result in results] == [[5 + at] for at in range(len(TEXTS))]


def failing_source():
    yield from TEXTS[:6]
    raise ConnectionError("the source broke")


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        (lambda: [*TEXTS[:6], 1.5, *TEXTS], InputError, "At index 6: The input is a float"),
        (failing_source, ConnectionError, "the source broke"),
    ],
)
def test_generate_iter_raises_after_the_results_before_the_fault(model, monkeypatch, inputs, error, message):
    monkeypatch.setattr(calls, "WINDOW_INPUTS", 4)
    found = []
    with pytest.raises(error, match=message):
        for result in model.generate_iter(inputs(), **SHORT):
            found.append(result)
    assert found == model.generate(TEXTS[:6], **SHORT)


def test_generate_iter_refuses_bad_arguments_at_once(model):
    with pytest.raises(InputError, match="For one string, call generate"):
        model.generate_iter("the house")
    with pytest.raises(InputError, match="Cannot read a dict"):
        model.generate_iter({"text": TEXTS})
    with pytest.raises(OptionError, match="num_beams"):
        model.generate_iter(TEXTS, num_beams=0)


def test_generate_iter_gives_each_warning_once(model):
    with pytest.warns(Seq2OnnxWarning) as caught:
        list(model.generate_iter(["a ☃"] * 3, min_new_tokens=256))
    messages = [str(warning.message) for warning in caught]
    assert sum("cut at the length limit" in message for message in messages) == 1
    assert sum(message.startswith("3 of 3 inputs had characters") for message in messages) == 1

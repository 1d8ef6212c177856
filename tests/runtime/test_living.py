"""A loaded model goes on working whatever becomes of its folder or its process."""

import multiprocessing
import pickle
import shutil
import signal
import threading

import pytest

import seq2onnx
from seq2onnx.errors import FolderError
from seq2onnx.runtime.native.library import Kernels
from seq2onnx.runtime.protocol import ENGINES
from tests.support import tiny

SOURCES = tiny.random_ids(1, *range(1, 60))
both_engines = pytest.mark.parametrize("engine", ENGINES)
pytestmark = pytest.mark.filterwarnings("ignore:.*length limit")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny.export("t5"), tmp_path / "copy")


def answers(model):
    return model.generate(SOURCES, max_new_tokens=6), model.generate(SOURCES[5], max_new_tokens=6)


def overwrite(folder):
    """As cp does: into the same files."""
    shutil.copytree(tiny.export("mt5"), folder, dirs_exist_ok=True)


def truncate(folder):
    for path in folder.glob("onnx/*"):
        path.write_bytes(b"")


@both_engines
@pytest.mark.parametrize("change", [overwrite, truncate, shutil.rmtree])
def test_a_model_outlives_its_folder(folder, engine, change):
    expected = answers(seq2onnx.load(tiny.export("t5"), engine=engine, threads=1))
    model = seq2onnx.load(folder, engine=engine, threads=2)
    change(folder)
    assert answers(model) == expected


@both_engines
def test_a_model_works_in_a_forked_process(folder, engine):
    model = seq2onnx.load(folder, engine=engine, threads=2)
    expected = answers(model)  # its threads have now run
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    child = context.Process(target=lambda: sender.send(answers(model)), daemon=True)
    child.start()
    try:
        assert receiver.poll(120), "the child hangs"
        assert receiver.recv() == expected == answers(model)
        child.join(120)
        assert child.exitcode == 0
    finally:
        child.kill()


@both_engines
def test_a_pickled_model_is_the_same_model_from_any_directory(folder, engine, monkeypatch):
    monkeypatch.chdir(folder.parent)
    model = seq2onnx.load(folder.name, "int8", engine=engine)
    pickled = pickle.dumps(model)
    monkeypatch.chdir(folder)
    again = pickle.loads(pickled)
    assert len(pickled) < 1000
    assert (again.engine, answers(again)) == (engine, answers(model))


def test_a_model_loaded_from_a_checkpoint_can_be_pickled():
    model = seq2onnx.load(tiny.checkpoint("t5"))
    assert answers(pickle.loads(pickle.dumps(model))) == answers(model)


def test_a_pickle_never_becomes_another_model(folder):
    model = seq2onnx.load(folder)
    overwrite(folder)
    with pytest.raises(FolderError, match="has changed"):
        pickle.loads(pickle.dumps(model))


def test_ctrl_c_stops_a_long_prefill_and_leaves_the_model_usable(folder, monkeypatch):
    model, run, calls = seq2onnx.load(folder, threads=2), Kernels.run, []
    expected = answers(model)

    def interrupt_third(*arguments):
        calls.append(len(arguments[1]))
        run(*arguments)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Kernels, "run", interrupt_third)
    # A shell's background job starts with the signal ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.generate(tiny.random_ids(0, 3000)[0])
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert calls == [1, 1, 1], "Python has a turn after each operation"
    assert answers(model) == expected


def test_threads_share_a_model(folder):
    model, found = seq2onnx.load(folder, threads=2), []
    callers = [threading.Thread(target=lambda: found.append(answers(model))) for _ in range(5)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert found == [answers(model)] * 5

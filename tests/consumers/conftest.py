"""Checkpoints, exports and JavaScript processes that the consumer tests share."""

import contextlib
import os
import warnings
from pathlib import Path

import pytest
from filelock import FileLock

from seq2onnx import Seq2OnnxWarning
from tests.conftest import SHARED_VARIABLE
from tests.consumers.javascript import Library, Worker, find_chromium
from tests.consumers.oracle import LANGUAGES, PRECISIONS, T5
from tests.support.checkpoints import make_checkpoint

# More threads would only wait for the cores that the other test workers use.
_ONE_THREAD = {"session_options": {"intraOpNumThreads": 1}}


@pytest.fixture(scope="session")
def checkpoint_of():
    """A tiny random checkpoint of a family. A Hub id stands for itself."""

    def make_once(name):
        if "/" in name:
            return name
        folder = Path(os.environ[SHARED_VARIABLE], f"consumers-{name}")
        with FileLock(folder.with_suffix(".lock")):
            return folder if folder.exists() else make_checkpoint(folder, name)

    return make_once


@pytest.fixture(scope="session")
def folder_of(checkpoint_of, exported):
    """An export of a family or a Hub id. A family's holds every precision unless told otherwise."""

    def export(name, precision=None, **options):
        with warnings.catch_warnings():
            # Random weights quantize poorly, and the export says so.
            warnings.simplefilter("ignore", Seq2OnnxWarning)
            if name == T5:  # One export in each precision serves every test.
                options |= {"single_file": True, "with_tokenizer": True, "required_inputs": True}
            precision = precision or ("fp32" if "/" in name else PRECISIONS)
            return exported(checkpoint_of(name), precision, **LANGUAGES.get(name, {}), **options)

    return export


@pytest.fixture(scope="session")
def chromium(external):
    with contextlib.closing(Worker(find_chromium())) as worker:
        yield worker


@pytest.fixture(scope="session")
def node_libraries():
    """A process for each library, since two releases of ONNX Runtime cannot share one."""
    workers = {name: Worker() for name in ("v4", "v3", "ort")}
    yield {name: Library(worker, name, _ONE_THREAD) for name, worker in workers.items()}
    for worker in workers.values():
        worker.close()


@pytest.fixture
def js(request, external):
    """Parametrized with a place and a library, such as "node-v4" or "chromium-ort"."""
    place, name = request.param.split("-")
    if place == "node":
        return request.getfixturevalue("node_libraries")[name]
    return Library(request.getfixturevalue("chromium"), name)

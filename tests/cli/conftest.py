import io
import sys
from typing import NamedTuple

import pytest

from seq2onnx.cli.app import run
from tests.support.checkpoints import make_checkpoint


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command line in this process."""

    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as ending:
            run([str(argument) for argument in arguments])
        return Outcome(ending.value.code, *capsys.readouterr())

    return call

"""The real command line in a process of its own."""

import subprocess
import sys
import time
from contextlib import contextmanager

SEQ2ONNX = [sys.executable, "-m", "seq2onnx"]


@contextmanager
def started(*arguments, **keywords):
    command = [*SEQ2ONNX, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **keywords) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, seconds=180, pause=0.01):
    """The condition's first true value. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return value

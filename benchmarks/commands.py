"""Time and memory of a whole command, start-up and child processes included."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SEQ2ONNX = [sys.executable, "-m", "seq2onnx"]
_SAMPLE_SECONDS = 0.02


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_megabytes: float  # resident, mapped files included
    private_megabytes: float  # resident, mapped files aside; the same where the system does not tell
    output: str


def measure(command: list[str | Path]) -> Cost:
    peak = private = 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as messages:
        started = time.perf_counter()
        process = psutil.Popen(command, stdout=output, stderr=messages)
        while process.poll() is None:
            with suppress(psutil.Error):
                usage = [each.memory_info() for each in [process, *process.children(recursive=True)]]
                peak = max(peak, sum(each.rss for each in usage))
                private = max(private, sum(each.rss - getattr(each, "shared", 0) for each in usage))
            time.sleep(_SAMPLE_SECONDS)
        seconds = time.perf_counter() - started
        output.seek(0)
        messages.seek(0)
        if process.returncode:
            print(messages.read(), file=sys.stderr)
            raise subprocess.CalledProcessError(process.returncode, command)
        return Cost(seconds, peak / 1e6, private / 1e6, output.read().strip())

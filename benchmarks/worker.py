"""One engine in a process of its own, which keeps its model loaded and sleeps between requests."""

import ctypes
import gc
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.engines import OPENERS


class EngineError(Exception):
    pass


@dataclass(frozen=True)
class Run:
    seconds: float
    texts: list[str]
    lengths: list[int]
    peak_megabytes: float  # of the process, since it started

    @property
    def rate(self) -> float:
        return sum(self.lengths) / self.seconds


class Worker:
    """Starts an engine's process. With `python_only`, seq2onnx's runs are timed by `_python_clock`."""

    def __init__(
        self,
        engine: str,
        path: str | Path,
        precision: str,
        environment: dict[str, str] | None = None,
        *,
        python_only: bool = False,
        **options: Any,
    ) -> None:
        request = json.dumps(
            [engine, {"path": str(Path(path)), "precision": precision, **options}, python_only]
        )
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", request],
            env=os.environ | (environment or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, texts: list[str], settings: dict[str, Any], one_per_call: bool = False) -> Run:
        try:
            print(json.dumps([texts, settings, one_per_call]), file=self._process.stdin, flush=True)
            answer = json.loads(self._process.stdout.readline())
        except (BrokenPipeError, json.JSONDecodeError):
            raise EngineError(f"its process ended with status {self._process.wait()}") from None
        if "error" in answer:
            raise EngineError(answer["error"])
        return Run(**answer)

    def warm_up(self, texts: list[str], settings: dict[str, Any], one_per_call: bool) -> Run:
        """Waits for the model to load, and gets every thread through its first call."""
        short = settings | {"max_new_tokens": 4, "min_new_tokens": 4}
        return self.run([text[:80] for text in texts[: 2 if one_per_call else 16]], short, one_per_call)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()


def peak_megabytes() -> float:
    # On Linux, ru_maxrss starts from the parent's peak.
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _python_clock() -> Callable[[], float]:
    """Return a clock of the CPU time spent outside the kernels, for a loaded model with one thread."""
    in_kernels = 0.0

    def timed(run_program: Callable[..., object], *arguments: object) -> object:
        nonlocal in_kernels
        started = time.thread_time()
        result = run_program(*arguments)
        in_kernels += time.thread_time() - started
        return result

    # Commits differ in where they keep the kernels' library, so it is found by its type.
    libraries = [
        each for each in gc.get_objects() if type(each) is ctypes.CDLL and "run_program" in vars(each)
    ]
    if not libraries:
        raise EngineError("the native engine is not loaded")
    for library in libraries:
        library.run_program = partial(timed, library.run_program)
    return lambda: time.process_time() - in_kernels


def _serve(engine: str, options: dict[str, Any], python_only: bool) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints must stay out of the answers
    generate = OPENERS[engine](**options)
    clock = _python_clock() if python_only else time.perf_counter
    for line in sys.stdin:
        texts, settings, one_per_call = json.loads(line)
        calls = [[text] for text in texts] if one_per_call else [texts]
        started = clock()
        try:
            outputs = [output for call in calls for output in generate(call, settings)]
        except Exception as error:  # a rival's failure is a result too
            answer = {"error": " ".join(str(error).split())[:200]}
        else:
            seconds = clock() - started
            answer = asdict(Run(seconds, *zip(*outputs, strict=True), peak_megabytes()))
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))

"""Runs a job on a Ray cluster for `--ray`. Chunks of texts go to actors, and come back in order."""

from __future__ import annotations

import logging
import socket
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from seq2onnx.errors import OptionError, Seq2OnnxError, Seq2OnnxWarning, message_of, notify
from seq2onnx.jobs.generating import Backend, Generator, Outcome, local_backend
from seq2onnx.loading.api import ModelChoice
from seq2onnx.runtime.cores import usable_cores
from seq2onnx.runtime.devices import is_cuda
from seq2onnx.runtime.runner import OnDone

try:
    import ray
    from ray.exceptions import RayError, RayTaskError
except ImportError as missing:
    raise Seq2OnnxError("--ray needs Ray. Run: pip install 'seq2onnx[ray]'") from missing

_CHUNKS_AHEAD_PER_WORKER = 4  # bounds memory while one chunk is slow
_MAX_ATTEMPTS = 4
_CONNECT_SECONDS, _PATIENCE_SECONDS = 10, 60


@contextmanager
def open_cluster(
    address: str, workers: int | None, model: ModelChoice, options: Mapping[str, Any]
) -> Iterator[Backend]:
    """Join a Ray cluster, start workers on it, and yield a backend that generates texts on them.

    It yields once one worker has loaded the model and accepted the options.
    """
    _connect(address)
    try:
        uses_gpu = is_cuda(model.device)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call, unused-ignore]
        workers, cpus = plan_workers(nodes, workers, model.threads, uses_gpu)
        model = replace(model.with_absolute_paths(), threads=cpus, device=device_on_worker(model.device))
        worker: Any = ray.remote(num_cpus=cpus, num_gpus=int(uses_gpu))(ChunkWorker)
        pool = _Pool(lambda: worker.remote(model, dict(options)), workers)
        pool.wait_for_a_worker()
        yield pool
    finally:
        ray.shutdown()


def plan_workers(
    nodes: list[dict[str, float]], workers: int | None, threads: int | None, uses_gpu: bool
) -> tuple[int, int]:
    """Choose the number of workers and the CPUs of each.

    By default a worker fills the smallest node, or takes one GPU.
    """
    sizes = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if threads is not None and (threads < 1 or (sizes and threads > max(sizes))):
        raise OptionError(f"--threads is {threads}. Choose from 1 to the CPUs of the largest node.")
    if uses_gpu:
        return workers or max(1, int(sum(node.get("GPU", 0) for node in nodes))), threads or 1
    cpus = threads or min(sizes, default=1)
    while not threads and workers and cpus > 1 and sum(size // cpus for size in sizes) < workers:
        cpus -= 1
    return workers or max(1, sum(size // cpus for size in sizes)), cpus


def device_on_worker(device: str) -> str:
    """Return the device that a worker should open, since Ray shows a worker's one GPU as device 0."""
    kind, _, index = device.partition(":")
    if not (is_cuda(device) and index.isdecimal() and int(index)):
        return device
    notify(
        f"Ray chooses each worker's GPU, so the number in {device} is not used. To keep Ray off some GPUs, "
        "start their node with CUDA_VISIBLE_DEVICES."
    )
    return kind


def _connect(address: str) -> None:
    host, _, value = address.removeprefix("ray://").rpartition(":")
    if address != "auto" and not (host and value.isdecimal() and int(value) < 1 << 16):
        raise OptionError(f"--ray takes HOST:PORT of a running cluster, or auto, not {address!r}.")
    try:
        if address != "auto":  # Ray would go on trying for minutes
            socket.create_connection((host.strip("[]"), int(value)), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError, RayError) as error:
        raise Seq2OnnxError(
            f"Cannot join the Ray cluster at {address} ({error}). Check `ray status`."
        ) from error


class ChunkWorker:
    """A Ray actor that holds a model and generates for chunks of texts.

    It loads the model in a method, because Ray buries a constructor's error in its own.
    """

    def __init__(self, model: ModelChoice, options: dict[str, Any]) -> None:
        self._model = replace(model, threads=min(model.threads or 1, usable_cores()))
        self._options = options
        self._generator: Generator | None = None

    def get_ready(self) -> list[str]:
        """Load the model, and return the warnings that loading gave."""
        with warnings.catch_warnings(record=True) as caught:
            self.generate([])
        return [message_of(notice.message) for notice in caught if notice.category is Seq2OnnxWarning]

    def generate(self, texts: list[str]) -> list[Outcome]:
        """Generate on this Ray worker, and return each input text's output or error."""
        if self._generator is None:
            self._generator = local_backend(self._model.load(), self._options)
        return self._generator.generate(texts)


class _Pool:
    """A backend that spreads chunks over Ray actors, and replaces the actors that die.

    A chunk goes only to an actor that has answered. Ray's own `ActorPool` retries a call on the same actor,
    so a job would fail or wait for ever when that actor's node does not come back.
    """

    def __init__(self, start_actor: Callable[[], Any], size: int) -> None:
        self._start_actor = start_actor
        self._window = _CHUNKS_AHEAD_PER_WORKER * size
        self._idle: list[Any] = []
        self._calls: dict[Any, tuple[Any, int | None]] = {}  # the actor, and its chunk unless it is loading
        self._unsent: list[int] = []
        self._texts: dict[int, list[str]] = {}
        self._outcomes: dict[int, list[Outcome]] = {}
        self._losses: Counter[int | None] = Counter()
        self._most_losses_loading = _MAX_ATTEMPTS * size
        for _ in range(size):
            self._add_worker()

    def wait_for_a_worker(self) -> None:
        """Wait until one worker has loaded the model."""
        while not self._idle:
            self._collect()

    def __call__(self, chunks: Iterator[list[str]], progress: OnDone) -> Iterator[list[Outcome]]:
        numbered = enumerate(chunks)
        while True:
            while len(self._texts) < self._window and (chunk := next(numbered, None)):
                self._texts[chunk[0]] = chunk[1]
                self._unsent.append(chunk[0])
            if not self._texts:
                return
            while self._idle and self._unsent:
                actor, number = self._idle.pop(), self._unsent.pop(0)
                self._calls[actor.generate.remote(self._texts[number])] = (actor, number)
            if (first := min(self._texts)) in self._outcomes:
                del self._texts[first]
                yield self._outcomes.pop(first)
            else:
                self._collect()

    def _add_worker(self) -> None:
        actor = self._start_actor()
        self._calls[actor.get_ready.remote()] = (actor, None)

    def _collect(self) -> None:
        """Wait for one Ray actor's pending call to end, and store its result or recover from its failure."""
        ended, _ = ray.wait(list(self._calls), timeout=_PATIENCE_SECONDS)
        if not ended:
            if all(number is None for _, number in self._calls.values()):
                notify("No Ray worker is ready. If none is loading the model, free some CPUs.")
            return
        actor, number = self._calls.pop(ended[0])
        try:
            answer = ray.get(ended[0])
        except RayTaskError as error:
            kind = type(error.cause) if isinstance(error.cause, Seq2OnnxError) else Seq2OnnxError
            raise kind.naming("On a Ray worker: {}", error.cause) from error
        except RayError as error:
            self._recover(actor, number, error)
            return
        if number is None:
            for notice in answer:
                notify(notice)
        else:
            self._outcomes[number] = answer
            self._losses[None] = 0
        self._idle.append(actor)

    def _recover(self, actor: Any, number: int | None, error: RayError) -> None:
        """Replace a lost actor and queue its chunk again, unless too many have been lost."""
        self._losses[number] += 1
        if self._losses[number] >= (self._most_losses_loading if number is None else _MAX_ATTEMPTS):
            raise Seq2OnnxError(
                "Ray workers keep dying. Check that each node has this seq2onnx and enough memory, then "
                f"go on with --resume. Ray says: {error}"
            ) from error
        if number is not None:
            notify("A Ray worker was lost. Its rows go to another.")
            self._unsent = sorted([number, *self._unsent])
        # Calls to an actor that Ray is restarting fail, whereas a new one waits for a node with room.
        ray.kill(actor)
        self._add_worker()

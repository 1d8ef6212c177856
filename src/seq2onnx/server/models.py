"""Keeps the server's models: it finds one by name, limits its queue, and loads and unloads it."""

from __future__ import annotations

import asyncio
import gc
import reprlib
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from starlette.requests import Request

from seq2onnx.errors import Seq2OnnxError
from seq2onnx.runtime.native.engine import NativeEngine
from seq2onnx.runtime.runner import Runner
from seq2onnx.server.config import ApiError, Config, queue_full
from seq2onnx.server.languages import ModelLanguages
from seq2onnx.server.loaded import LoadedModel
from seq2onnx.server.metrics import Metrics, Registry

Loaders = Mapping[str, Callable[[], Runner]]  # by name, in the order in which the models were listed


@dataclass(eq=False)
class ServedModel:
    """A model that the server offers, whether or not it is in memory now."""

    name: str
    load: Callable[[], Runner]
    metrics: Metrics
    languages: ModelLanguages = field(init=False)  # known from its first load
    queued: int = 0  # requests that are running or waiting


@dataclass
class _Stay:
    """One stay of a model in memory, from the request that asks for it until it is unloaded."""

    loaded: LoadedModel | None = None
    loading: asyncio.Task[None] | None = None
    users: int = 0
    last_used: float = 0.0
    ended_use: asyncio.Event = field(default_factory=asyncio.Event)


class Models:
    """Holds the server's models, of which at most `max_loaded` are in memory. Use it from the event loop."""

    def __init__(self, loaders: Loaders, config: Config) -> None:
        """Load every model once, so that one which cannot be served stops the start and not a request."""
        self.registry, self._config = Registry(by_model=len(loaders) > 1), config
        self.served = {
            name: ServedModel(name, load, Metrics(self.registry, name)) for name, load in loaders.items()
        }
        self._most = config.max_loaded or len(loaders)
        self._stays: dict[ServedModel, _Stay] = {}
        self._swapping = asyncio.Lock()
        self._callers: dict[int, float] = {}  # all the models' running batches, which divide the cores
        listed = list(self.served.values())
        for model in listed[self._most :]:
            _unload(_Stay(self._load(model)))
        for model in listed[: self._most]:
            self._stays[model] = _Stay(self._load(model))

    def find(self, name: object) -> ServedModel:
        """Return the model that a request names. A lone model that was given no name answers to any."""
        if not isinstance(name, str | None):
            raise ApiError("model must be a string.", "model")
        if len(self.served) == 1 and (name is None or not self._config.checks_name):
            return next(iter(self.served.values()))
        if name in self.served:
            return self.served[name]
        known = f"This server has {', '.join(map(repr, self.served))}."
        if name is None:
            raise ApiError(f"model is missing. {known}", "model")
        raise ApiError(f"There is no model {reprlib.repr(name)}. {known}", "model", 404, "model_not_found")

    @asynccontextmanager
    async def use(self, model: ServedModel, request: Request) -> AsyncIterator[LoadedModel]:
        """Queue a request for a model, load the model if need be, and keep it in memory for this context."""
        request.state.model = model
        if model.queued >= self._config.max_queue:
            raise queue_full(self._config)
        stay = self._stays.setdefault(model, _Stay())
        model.queued += 1
        stay.users += 1
        try:
            with model.metrics.in_progress.track_inprogress():
                if stay.loaded is None:
                    stay.loading = stay.loading or asyncio.create_task(self._swap_in(model, stay))
                    await asyncio.shield(stay.loading)  # other requests may be waiting for it too
                assert stay.loaded
                yield stay.loaded
        finally:
            model.queued -= 1
            stay.users -= 1
            stay.last_used = time.monotonic()
            stay.ended_use.set()

    def close(self) -> None:
        """Cancel all remaining work, and wait for every model's threads to end."""
        for stay in list(self._stays.values()):
            if stay.loaded:
                stay.loaded.close()

    async def _swap_in(self, model: ServedModel, stay: _Stay) -> None:
        """Load a model, after unloading the least recently used one if there is no room."""
        async with self._swapping:
            in_memory = {each: other for each, other in self._stays.items() if other.loaded}
            if len(in_memory) >= self._most:
                oldest = min(in_memory, key=lambda each: (each.queued > 0, in_memory[each].last_used))
                # Its next requests wait for a new stay, or else steady use would keep others out for ever.
                leaving = self._stays.pop(oldest)
                while leaving.users:
                    leaving.ended_use.clear()
                    await leaving.ended_use.wait()
                await asyncio.to_thread(_unload, leaving)
            try:
                stay.loaded = await asyncio.to_thread(self._load, model)
            except Exception:
                del self._stays[model]  # so that the next request tries again
                raise

    def _load(self, model: ServedModel) -> LoadedModel:
        runner = model.load()
        if isinstance(runner.engine, NativeEngine):
            runner.engine.threads.share(self._callers)
        try:
            model.languages = ModelLanguages(runner, self._config.languages.get(model.name, ()))
            if runner.is_classifier:  # an mBART has language codes, and still translates nothing
                model.languages.targets_of.clear()
            return LoadedModel(model.name, runner, self._config, model.metrics)
        except Seq2OnnxError as error:
            raise type(error).naming("Cannot serve {}. {}", model.name, error) from None


def _unload(stay: _Stay) -> None:
    if stay.loaded:
        stay.loaded.close()
    stay.loaded = None
    gc.collect()  # a model's parts refer to one another, and its memory is needed now

"""Defines `LoadedModel`, which holds everything that a served model needs only while it is in memory."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.types import Send

from seq2onnx.runtime.batcher import Batcher
from seq2onnx.runtime.runner import Runner
from seq2onnx.server.chat import ChatBody, parse_chat
from seq2onnx.server.completions import Completions
from seq2onnx.server.config import Config
from seq2onnx.server.fields import CompletionBody, parse_completion
from seq2onnx.server.metrics import Metrics
from seq2onnx.server.planning import Planner
from seq2onnx.server.replies import ChatReply, TextReply
from seq2onnx.server.scores import ClassifyBody, ScoreBody, Scores
from seq2onnx.server.validation import Body

Handler = Callable[[dict[str, Any], Request, Send], Awaitable[int]]  # it returns the status that it sent

# The routes on which a request's `model` picks the model, with the body that each takes.
MODEL_ROUTES: dict[str, type[Body]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/score": ScoreBody,
    "/v1/classify": ClassifyBody,
}


class LoadedModel:
    """A model in memory, with its own decoding threads and a handler for each of `MODEL_ROUTES`."""

    def __init__(self, name: str, runner: Runner, config: Config, metrics: Metrics) -> None:
        self.planner, self._metrics = Planner(runner, config), metrics
        self.batcher = Batcher(runner.engine, metrics.batch_inputs.observe)
        completions = Completions(name, self.planner, config, self.batcher, metrics)
        self._scores = Scores(name, self.planner, config, metrics)
        self.handlers: dict[str, Handler] = {
            "/v1/completions": partial(completions.answer, parse_completion, TextReply),
            "/v1/chat/completions": partial(completions.answer, parse_chat, ChatReply),
            "/v1/score": self._scores.answer,
            "/v1/classify": self._scores.classify,
        }
        metrics.running.set_function(lambda: self.batcher.load()[0])
        metrics.waiting.set_function(lambda: self.batcher.load()[1])
        metrics.loaded.set(1)

    def close(self) -> None:
        """Cancel the model's remaining work, and wait for its threads to end."""
        self.batcher.close()
        self._scores.close()
        for gauge in (self._metrics.running, self._metrics.waiting):
            gauge.set_function(lambda: 0)  # the functions above would keep the weights in memory
        self._metrics.loaded.set(0)

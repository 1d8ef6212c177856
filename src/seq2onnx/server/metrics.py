"""Defines the Prometheus metrics that `/metrics` reports."""

from __future__ import annotations

from functools import partial
from typing import Any, TypeVar, cast

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_SOURCES = (1, 2, 4, 8, 16, 32, 64)

_Metric = TypeVar("_Metric", Counter, Gauge, Histogram)


class Registry(CollectorRegistry):
    """Holds one server's metrics. If the server has several models, each metric has a `model` label."""

    def __init__(self, by_model: bool) -> None:
        super().__init__()
        ProcessCollector(registry=self)
        self._by_model = by_model
        self._families: dict[str, Counter | Gauge | Histogram] = {}

    def metric(
        self, kind: type[_Metric], name: str, text: str, *, labels: dict[str, Any], **settings: Any
    ) -> _Metric:
        """Return the metric that has this name and these labels, and register it if it is new."""
        labels = {label: value for label, value in labels.items() if label != "model" or self._by_model}
        if name not in self._families:
            self._families[name] = kind(name, text, labels, "seq2onnx", registry=self, **settings)
        family = cast(_Metric, self._families[name])
        return family.labels(**labels) if labels else family

    def count_request(self, model: str, status: int) -> None:
        """Count a request that has ended. `model` is empty if the request never reached one."""
        text = "POST requests by status; 499 is a disconnect."
        self.metric(Counter, "requests", text, labels={"model": model, "status": status}).inc()


class Metrics:
    """Holds one model's counters, gauges and histograms."""

    def __init__(self, registry: Registry, model: str) -> None:
        counter = partial(registry.metric, Counter, labels={"model": model})
        gauge = partial(registry.metric, Gauge, labels={"model": model})
        histogram = partial(registry.metric, Histogram, labels={"model": model})
        self.seconds = histogram("request_seconds", "Time to complete a request.", buckets=_SECONDS)
        self.input_tokens = counter("input_tokens", "Tokens in completed prompts.")
        self.output_tokens = counter("output_tokens", "Tokens in completed choices.")
        self.in_progress = gauge("requests_in_progress", "Requests in the queue.")
        self.running = gauge("inputs_running", "Inputs being decoded.")
        self.waiting = gauge("inputs_waiting", "Inputs waiting for a batch.")
        self.batch_inputs = histogram("batch_inputs", "Inputs in each decoding step.", buckets=_SOURCES)
        self.loaded = gauge("model_loaded", "1 while the model is in memory.")

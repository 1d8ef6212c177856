"""Defines the Prometheus metrics that `/metrics` reports."""

from __future__ import annotations

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_SOURCES = (1, 2, 4, 8, 16, 32, 64)


class Metrics:
    """Holds one server's counters, gauges and histograms, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="seq2onnx", registry=self.registry)
        gauge = partial(Gauge, namespace="seq2onnx", registry=self.registry)
        histogram = partial(Histogram, namespace="seq2onnx", registry=self.registry)
        self.requests = counter("requests", "POST requests by status; 499 is a disconnect.", ["status"])
        self.seconds = histogram("request_seconds", "Time to complete a request.", buckets=_SECONDS)
        self.input_tokens = counter("input_tokens", "Tokens in completed prompts.")
        self.output_tokens = counter("output_tokens", "Tokens in completed choices.")
        self.in_progress = gauge("requests_in_progress", "Requests in the queue.")
        self.running = gauge("inputs_running", "Inputs being decoded.")
        self.waiting = gauge("inputs_waiting", "Inputs waiting for a batch.")
        self.batch_inputs = histogram("batch_inputs", "Inputs in each decoding step.", buckets=_SOURCES)

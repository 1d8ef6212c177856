"""What `/metrics` reports."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_SOURCES = (1, 2, 4, 8, 16, 32, 64)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "seq2onnx_requests",
            "Completion and score requests by status; 499 is a disconnect.",
            ["status"],
            registry=registry,
        )
        self.seconds = Histogram(
            "seq2onnx_request_seconds", "Time to complete a request.", buckets=_SECONDS, registry=registry
        )
        self.input_tokens = Counter(
            "seq2onnx_input_tokens", "Tokens in completed prompts.", registry=registry
        )
        self.output_tokens = Counter(
            "seq2onnx_output_tokens", "Tokens in completed choices.", registry=registry
        )
        self.in_progress = Gauge("seq2onnx_requests_in_progress", "Requests in the queue.", registry=registry)
        self.running = Gauge("seq2onnx_inputs_running", "Inputs being decoded.", registry=registry)
        self.waiting = Gauge("seq2onnx_inputs_waiting", "Inputs waiting for a batch.", registry=registry)
        self.batch_inputs = Histogram(
            "seq2onnx_batch_inputs", "Inputs in each decoding step.", buckets=_SOURCES, registry=registry
        )

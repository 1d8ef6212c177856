"""Measurements behind the figures in the docs. Run each as `python -m benchmarks.NAME --help`."""

import os

# For the rivals' processes too: ONNX Runtime would otherwise report usage over the network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

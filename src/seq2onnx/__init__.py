"""Export encoder-decoder text models to ONNX without PyTorch, and run them fast."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from seq2onnx.errors import Seq2OnnxError, Seq2OnnxWarning
from seq2onnx.version import __version__

# ONNX Runtime's official builds report to Microsoft unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "AutoModelForSeq2SeqLM",
    "GenerationOptions",
    "Model",
    "Result",
    "Seq2OnnxError",
    "Seq2OnnxWarning",
    "__version__",
    "export",
    "load",
    "pipeline",
]

if TYPE_CHECKING:
    from seq2onnx.compat.auto_model import AutoModelForSeq2SeqLM
    from seq2onnx.compat.pipelines import pipeline
    from seq2onnx.exporting.api import export
    from seq2onnx.loading.api import load
    from seq2onnx.model import Model
    from seq2onnx.options import GenerationOptions
    from seq2onnx.results import Result
else:
    # Imported on first use, so that running a model never pays for the exporter's libraries.
    _HOMES = {
        "AutoModelForSeq2SeqLM": "compat.auto_model",
        "GenerationOptions": "options",
        "Model": "model",
        "Result": "results",
        "export": "exporting.api",
        "load": "loading.api",
        "pipeline": "compat.pipelines",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__

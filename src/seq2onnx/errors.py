"""Expected failures. Each message names the cause and the remedy."""

import sys
import warnings


class Seq2OnnxError(Exception):
    """Base of every failure that seq2onnx expects."""


class HubError(Seq2OnnxError):
    """A model could not be found or fetched."""


class CheckpointError(Seq2OnnxError):
    """A checkpoint is damaged, incomplete or of a kind that cannot be exported."""


class TokenizerError(Seq2OnnxError):
    """A tokenizer is missing or cannot be read."""


class ExportError(Seq2OnnxError):
    """An export could not be written."""


class CheckError(ExportError):
    """The written graphs do not give the checkpoint's output."""


class FolderError(Seq2OnnxError):
    """Exported files are damaged, too new, or cannot be run."""


class DeviceError(Seq2OnnxError):
    """The requested device is not available."""


class OptionError(Seq2OnnxError, ValueError):
    """An option is unknown or has an impossible value."""


class InputError(Seq2OnnxError, ValueError):
    """A text, a list of token ids or an input file cannot be used."""


class Seq2OnnxWarning(UserWarning):
    """The work goes on, but the user should know something about it."""


def notify(message: str) -> None:
    """Warn, as from the nearest caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("seq2onnx."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, Seq2OnnxWarning, stacklevel=level)

"""Defines seq2onnx's errors and its warning. Each message names the cause and the remedy."""

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

_Error = TypeVar("_Error", bound="Seq2OnnxError")
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


class OptionMessage(str):
    """An error or warning message that records which generation options it mentions.

    It reads with their Python keywords, and `respell` gives it with the flags or HTTP fields instead.
    In the template a keyword stands between backticks, and each {} takes one of the values. A user's text
    belongs among the values, where it is left as it is. So does another message, which keeps its names.
    """

    template: str
    values: tuple[object, ...]

    def __new__(cls, template: str, *values: object) -> "OptionMessage":
        message = super().__new__(cls, _fill(template, values, {}))
        message.template, message.values = template, values
        return message

    def __str__(self) -> str:
        """Return this object and not a plain string, so that `str(error)` keeps the option names."""
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return OptionMessage, (self.template, *self.values)


def options_in(message: object) -> list[str]:
    """List the keywords of the options that a message, an error or a warning mentions."""
    text = message_of(message)
    if not isinstance(text, OptionMessage):
        return []
    return text.template.split("`")[1::2] + [name for value in text.values for name in options_in(value)]


def respell(message: object, names: Mapping[str, str]) -> str:
    """Return the text of a message, an error or a warning, with each option's keyword replaced by `names`."""
    text = message_of(message)
    return _fill(text.template, text.values, names) if isinstance(text, OptionMessage) else text


def message_of(message: object) -> str:
    """Return the text of a message, an error or a warning, still with the names of its options."""
    return str(message.args[0] if isinstance(message, Seq2OnnxWarning) else message)


def _fill(template: str, values: tuple[object, ...], names: Mapping[str, str]) -> str:
    parts = template.split("`")
    parts[1::2] = [names.get(keyword, keyword) for keyword in parts[1::2]]
    shown = [respell(value, names) if options_in(value) else value for value in values]
    return "".join(parts).format(*shown) if values else "".join(parts)


class Seq2OnnxError(Exception):
    """The base class of every failure that seq2onnx expects."""

    @classmethod
    def naming(cls: type[_Error], template: str, *values: object) -> _Error:
        """Make an error whose message mentions options. The arguments are those of `OptionMessage`."""
        return cls(OptionMessage(template, *values))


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
    """Warns of something that the user should know about, but that does not stop seq2onnx."""

    def __str__(self) -> str:
        """Return the message as a plain string, which tools such as pytest-xdist can serialize."""
        return str.__str__(super().__str__())


@contextmanager
def collect_warnings(found: list[str]) -> Iterator[None]:
    """Append this thread's warnings to a list instead of issuing them, inside this context.

    `warnings.catch_warnings` would take those of every other thread too.
    """
    earlier = _collected.set(found)
    try:
        yield
    finally:
        _collected.reset(earlier)


def notify(message: str) -> None:
    """Issue a `Seq2OnnxWarning`, attributed to the nearest caller outside this package."""
    if (found := _collected.get()) is not None:
        found.append(message)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("seq2onnx."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, Seq2OnnxWarning, stacklevel=level)

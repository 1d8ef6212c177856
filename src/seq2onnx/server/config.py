"""Holds the server's settings, and the error that refuses a request."""

from __future__ import annotations

import hmac
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from seq2onnx.errors import options_in, respell

_ERROR_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings and limits that the server was started with."""

    checks_name: bool = False  # a lone model answers only to its name
    api_key: str | None = None
    allowed_origins: Sequence[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)  # over the checkpoint's, under a request's
    languages: Mapping[str, Sequence[tuple[str, str]]] = field(default_factory=dict)  # pairs, by model
    max_loaded: int | None = None  # models in memory
    max_queue: int = 256  # each model's requests, running or waiting
    max_body_bytes: int = 1 << 20
    max_file_bytes: int = 5 << 20
    max_inputs: int = 256  # prompts or sentences in a request
    max_output_tokens: int = 1024
    max_width: int = 16  # beams or samples of an input
    client_timeout: float = 30.0  # seconds to send headers or a body, to take a reply, and to stop

    def admits(self, key: object) -> bool:
        """Tell whether a request that has this API key, or none, may be answered."""
        if not self.api_key:
            return True
        return isinstance(key, str) and hmac.compare_digest(ascii(key), ascii(self.api_key))


class ApiError(Exception):
    """An error that is sent to the client, with its HTTP status and the field (`param`) at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None):
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @classmethod
    def from_error(cls, error: Exception, names: Mapping[str, str]) -> ApiError:
        """Restate an error in the client's words. `names` gives the client's field for each option."""
        named = (name for name in options_in(error) if name in names)
        at_fault = getattr(error, "param", None) or next(named, None)
        return cls(respell(error, names), at_fault and names.get(at_fault, at_fault))

    def body(self) -> dict[str, Any]:
        """Return the error as a JSON object in OpenAI's shape."""
        kind = _ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def queue_full(config: Config) -> ApiError:
    """Make the error for a request that the server has no room for."""
    message = f"The queue is full: it holds {config.max_queue:,}. Try again in a moment."
    return ApiError(message, status=429, code="queue_full")

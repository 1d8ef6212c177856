"""Asking the Hub again when it is busy. huggingface_hub before 1.0 gives up at the first 429."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from seq2onnx.errors import notify

TOO_MANY_REQUESTS = 429
SERVER_ERRORS = (500, 502, 503, 504)

_WAIT_SECONDS = (1, 2, 4, 8)
_LONGEST_WAIT_SECONDS = 60

T = TypeVar("T")


def with_retries(request: Callable[[], T], statuses: Collection[int]) -> T:
    for usual_wait in _WAIT_SECONDS:
        try:
            return request()
        except Exception as error:  # The HTTP library, and so the error types, differ between versions.
            if (status := http_status(error)) not in statuses:
                raise
            asked = _response(error).headers.get("Retry-After", "")
            wait = int(asked) if asked.isdecimal() else usual_wait
            if wait > _LONGEST_WAIT_SECONDS:
                raise
        if wait > _WAIT_SECONDS[1]:
            notify(f"The Hub is busy (HTTP {status}). Trying again in {wait} s.")
        time.sleep(wait)
    return request()


def http_status(error: BaseException) -> int | None:
    return getattr(_response(error), "status_code", None)


def _response(error: BaseException) -> Any:
    response = getattr(error, "response", None)
    return _response(error.__cause__) if response is None and error.__cause__ else response

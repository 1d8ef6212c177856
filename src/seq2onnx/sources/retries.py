"""Reads the Hub's refusals, and asks again when it is busy and huggingface_hub would not."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from seq2onnx.errors import notify

TOO_MANY_REQUESTS = 429
SERVER_ERRORS = (500, 502, 503, 504)

_WAIT_SECONDS = (1, 2, 4, 8)
_LONGEST_WAIT_SECONDS = 301  # the Hub counts requests in windows of five minutes
_LONGEST_MESSAGE = 1000
# In a RateLimit header, r counts the requests that remain, and t the seconds until the window ends.
_SPENT_LIMIT = re.compile(r"; ?r=0; ?t=([0-9]{1,9})")

T = TypeVar("T")


def with_retries(request: Callable[[], T], statuses: Collection[int]) -> T:
    """Make the request, and repeat it a few times while it fails with one of these HTTP statuses."""
    for usual_wait in _WAIT_SECONDS:
        try:
            return request()
        except Exception as error:  # The HTTP library, and so the error types, differ between versions.
            if (status := http_status(error)) not in statuses:
                raise
            wait = requested_wait(error) or usual_wait
            if wait > _LONGEST_WAIT_SECONDS:
                raise
        if wait > _WAIT_SECONDS[1]:
            notify(f"The Hub is busy (HTTP {status}). Trying again in {wait} s.")
        time.sleep(wait)
    return request()


def library_retries_downloads() -> bool:
    """Whether this huggingface_hub waits out a rate limit itself. Older ones give up at the first 429."""
    from huggingface_hub import utils

    return hasattr(utils, "parse_ratelimit_headers")


def requested_wait(error: BaseException) -> int | None:
    """Give the seconds that the Hub asked for before the next request, if it named any."""
    headers = _http_error(error).response.headers
    if spent := _SPENT_LIMIT.search(headers.get("RateLimit", "")):
        return int(spent[1]) + 1  # the Hub rounds the seconds
    asked = headers.get("Retry-After", "")
    return int(asked) if asked.isdecimal() else None


def http_status(error: BaseException) -> int | None:
    refusal = _http_error(error)
    return None if refusal is None else int(refusal.response.status_code)


def hub_message(error: BaseException) -> str:
    """Give the Hub's own explanation of a refusal, on one line. It is empty if there was none."""
    return " ".join((getattr(_http_error(error), "server_message", None) or "").split())[:_LONGEST_MESSAGE]


def _http_error(error: BaseException | None) -> Any:
    """Find the first error in a chain of causes that has an HTTP response, or None."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return error

"""Explains why a request to the Hub failed, and repeats the requests that huggingface_hub would not."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from seq2onnx.errors import HubError, notify
from seq2onnx.sources.disks import suggest_folder

TOO_MANY_REQUESTS = 429
SERVER_ERRORS = (500, 502, 503, 504)

_WAIT_SECONDS = (1, 2, 4, 8)
_LONGEST_WAIT_SECONDS = 301  # the Hub counts requests in windows of five minutes
_LONGEST_MESSAGE = 1000
# In a RateLimit header, r counts the requests that remain, and t the seconds until the window ends.
_SPENT_LIMIT = re.compile(r"; ?r=0; ?t=([0-9]{1,9})")
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"

T = TypeVar("T")


class Refusal:
    """A failed request to the Hub, with the status, message and wait that the Hub gave, if it answered."""

    def __init__(self, error: Exception) -> None:
        # The HTTP library, and so the error types, differ between versions of huggingface_hub.
        answered: Any = error
        while answered is not None and getattr(answered, "response", None) is None:
            answered = answered.__cause__
        self._error = error
        self._headers = {} if answered is None else answered.response.headers
        self._message = " ".join((getattr(answered, "server_message", None) or "").split())[:_LONGEST_MESSAGE]
        self.status: int | None = None if answered is None else answered.response.status_code

    @property
    def wait(self) -> int | None:
        """Return the seconds that the Hub asked for before the next request, if it named any."""
        if spent := _SPENT_LIMIT.search(self._headers.get("RateLimit", "")):
            return int(spent[1]) + 1  # the Hub rounds the seconds
        asked = self._headers.get("Retry-After", "")
        return int(asked) if asked.isdecimal() else None

    @property
    def reason(self) -> str:
        """Return why the request failed in a few words, such as "HTTP 503"."""
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:
            return "HF_HUB_OFFLINE is set"
        if self.status:
            return f"HTTP {self.status}: {self._message}" if self._message else f"HTTP {self.status}"
        return type(self._error.__cause__ or self._error).__name__

    def explain(self, name: str, revision: str | None, file: str = "", outage: str | None = None) -> HubError:
        """Build the user's error for a failed look-up of a repository, or a failed download of its `file`."""
        from huggingface_hub import constants, errors

        error, status, reason = self._error, self.status, outage or self.reason
        subject = f"{file} of {name}" if file else name
        if isinstance(error, errors.GatedRepoError):
            message = f"{name} is gated. Ask for access at https://huggingface.co/{name}, then {_LOG_IN}."
        elif isinstance(error, errors.RevisionNotFoundError):
            message = f"{name} has no revision {revision!r}. Name one of its branches, tags or commits."
        elif file and status in (401, 403, 404):
            message = f"The Hub would not serve {subject} ({reason}). If it is private, {_LOG_IN}."
        elif status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            answer = f" ({reason})" if self._message else ""
            message = (
                f"{name} is neither a local folder nor a Hub model that you can access{answer}."
                f"{suggest_folder(Path(name))} Check the spelling; for a private model, {_LOG_IN}."
            )
        elif (
            isinstance(error, OSError)
            and error.errno
            and not isinstance(error, ConnectionError | TimeoutError)
        ):
            message = (
                f"Cannot save {subject} in {constants.HF_HUB_CACHE}: {error.strerror}. "
                "Make room there, or set HF_HUB_CACHE to another folder."
            )
        elif constants.HF_HUB_OFFLINE:
            message = f"{subject} is not cached, and HF_HUB_OFFLINE is set. Unset it, or pass a folder."
        elif status == TOO_MANY_REQUESTS:
            wait = f"{self.wait:,} seconds" if self.wait else "a few minutes"
            message = (
                f"The Hub would not serve {subject}, because it has had too many requests from here "
                f"({reason}). Wait {wait}, or {_LOG_IN} for a higher limit."
            )
        elif status and status not in SERVER_ERRORS:  # such as 402, for a download quota that is spent
            message = (
                f"The Hub would not serve {subject} ({reason}). Try again later, or pass a local folder."
            )
        else:
            message = (
                f"{subject} is not on this machine, and the Hub cannot be reached ({reason})."
                f"{suggest_folder(Path(name))} Check the connection and try again, or pass a local folder."
            )
        return HubError(message)


def with_retries(request: Callable[[], T], statuses: Collection[int]) -> T:
    """Make a request to the Hub, and repeat it a few times while it fails with one of these HTTP statuses."""
    for usual_wait in _WAIT_SECONDS:
        try:
            return request()
        except Exception as error:
            refusal = Refusal(error)
            wait = refusal.wait or usual_wait
            if refusal.status not in statuses or wait > _LONGEST_WAIT_SECONDS:
                raise
        if wait > _WAIT_SECONDS[1]:
            notify(f"The Hub is busy (HTTP {refusal.status}). Trying again in {wait} s.")
        time.sleep(wait)
    return request()

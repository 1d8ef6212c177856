"""Stopping criteria other than the end token and the length limit."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from seq2onnx.runtime.decoding.settings import DecodingSettings, FinishReason

# A character has at most 4 bytes, so no more tokens than that.
_TOKENS_PER_CHARACTER = 4


class StopStrings:
    """Tells whether an output's last token completes a stop string. As in Transformers, the string stays."""

    def __init__(self, strings: Sequence[str], text_of: Callable[[Sequence[int]], str]) -> None:
        self._strings, self._text_of = strings, text_of
        self._context = _TOKENS_PER_CHARACTER * max(map(len, strings))

    def __call__(self, tokens: list[int]) -> bool:
        recent = tokens[-self._context - 1 :]
        text = self._text_of(recent)
        if not any(string in text for string in self._strings):
            return False
        before = len(self._text_of(recent[:-1]).rstrip("\ufffd"))
        return any(string in text[max(0, before - len(string) + 1) :] for string in self._strings)


class Stopping:
    """Decides when one request's outputs end. Its time limit starts when it is made."""

    def __init__(self, settings: DecodingSettings) -> None:
        self._settings, seconds = settings, settings.max_time
        self._deadline = None if seconds is None else time.monotonic() + seconds
        self._is_late = False
        self.has_criteria = bool(settings.stopping_criteria) or seconds is not None

    def look_at_clock(self) -> None:
        """Check the time limit. A search does so once a step, so that all its candidates get one answer."""
        self._is_late = self._deadline is not None and time.monotonic() > self._deadline

    def reason(self, tokens: list[int], token: int) -> FinishReason | None:
        """Tell why the output ends if `token` follows `tokens`, if it does."""
        reason = self._settings.finish_reason(token, len(tokens) + 1)
        if not self.has_criteria or reason == "stop":
            return reason
        if any(stops([*tokens, token]) for stops in self._settings.stopping_criteria):
            return "stop"
        return reason or ("length" if self._is_late else None)

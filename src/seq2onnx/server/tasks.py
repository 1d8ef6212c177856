"""One prompt on its way through the batcher, and what it tells the request that is waiting for it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from seq2onnx.results import Hypothesis
from seq2onnx.runtime.notices import Notice
from seq2onnx.runtime.runner import RequestGroup, Runner, TextStream


class Choice(NamedTuple):
    text: str  # in a stream, only what has not been sent yet
    finish_reason: str | None = None
    tokens: int = 0
    score: float | None = None


@dataclass(frozen=True)
class Update:
    """A piece of a stream, a prompt's final choices, or its failure."""

    prompt: int
    choices: list[Choice] = field(default_factory=list)
    is_last: bool = False
    error: Exception | None = None
    notices: Sequence[Notice] = ()


class Task:
    """Worker threads call `advance`, `finish_one` and `fail`."""

    def __init__(
        self,
        runner: Runner,
        group: RequestGroup,
        index: int,
        stops: Sequence[str],
        streams: bool,
        notify: Callable[[Update], None],
    ) -> None:
        self.group, self.is_over = group, False
        self._runner, self._index, self._notify = runner, index, notify
        self._stops, self._streams = stops, streams
        self._left, self._lock = len(group.requests), threading.Lock()
        # A document's sentences may be on several threads, so it is read only when all have finished.
        is_one_text = group.join is None and group.options.num_return_sequences == 1
        self._stream = TextStream(runner, group) if is_one_text and (streams or stops) else None
        self._text, self._sent = "", 0

    def advance(self) -> None:
        """After each step: pass on new text, and end at a stop string."""
        if self._stream is None or not (piece := self._stream.read()):
            return
        self._text += piece
        end = _first_stop(self._text, self._stops)
        request = self.group.requests[0]
        # A score belongs to the whole output, so a request for one runs to the end.
        if end is not None and not request.settings.options.output_scores:
            self._end([Choice(self._text[self._sent : end], "stop", len(request.settled()))])
        elif self._streams:
            unsent = self._text[self._sent :]
            safe = self._sent + _before_possible_stop(unsent, self._stops) if end is None else end
            if safe > self._sent:
                self._notify(Update(self._index, [Choice(self._text[self._sent : safe])]))
                self._sent = safe

    def finish_one(self) -> None:
        """One of the group's requests has finished."""
        with self._lock:
            self._left -= 1
            if self._left > 0:
                return
        self._end([self._choice(hypothesis) for hypothesis in self._runner.result(self.group).hypotheses])

    def fail(self, error: Exception) -> None:
        self._end([], error)

    def _choice(self, hypothesis: Hypothesis) -> Choice:
        end = _first_stop(hypothesis.text, self._stops)
        reason = hypothesis.finish_reason if end is None else "stop"
        return Choice(hypothesis.text[self._sent : end], reason, len(hypothesis.token_ids), hypothesis.score)

    def _end(self, choices: list[Choice], error: Exception | None = None) -> None:
        if not self.is_over:
            self.is_over = True
            for request in self.group.requests:
                request.cancelled = True
            notices = self.group.notices + self._runner.output_notices(self.group)
            self._notify(Update(self._index, choices, True, error, notices))


def _first_stop(text: str, stops: Sequence[str]) -> int | None:
    """Where the stop string that is complete first begins, however the text was cut into pieces."""
    found = [(start + len(stop), start) for stop in stops if (start := text.find(stop)) >= 0]
    return min(found)[1] if found else None


def _before_possible_stop(text: str, stops: Sequence[str]) -> int:
    """How much of the text cannot turn out to be the start of a stop string."""
    first = max(0, len(text) - max(map(len, stops), default=0))
    starts = (start for start in range(first, len(text)) if any(s.startswith(text[start:]) for s in stops))
    return next(starts, len(text))

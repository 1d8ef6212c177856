"""Follows each prompt while it is decoded, and reports its text to the HTTP request that waits for it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from seq2onnx.errors import OptionError
from seq2onnx.results import Hypothesis
from seq2onnx.runtime.groups import RequestGroup
from seq2onnx.runtime.notices import Notice
from seq2onnx.runtime.runner import Runner, TextStream
from seq2onnx.server.config import ApiError
from seq2onnx.server.fields import Completion
from seq2onnx.server.logprobs import TokenLogprob, token_logprobs


class Choice(NamedTuple):
    """One output of a prompt, or in a stream a piece of one."""

    index: int  # type: ignore[assignment]  # among those of all the request's prompts
    text: str  # in a stream, only what has not been sent yet
    finish_reason: str | None = None
    tokens: int = 0
    score: float | None = None
    logprobs: list[TokenLogprob] | None = None


@dataclass(frozen=True)
class Update:
    """A progress report on one prompt: newly streamed text, its final outputs, or an error."""

    choices: list[Choice] = field(default_factory=list)
    is_last: bool = False
    error: Exception | None = None
    notices: Sequence[Notice] = ()


class Task:
    """Tracks one prompt's decoding, reports its text to the HTTP handler, and applies stop strings.

    The workers' threads call `advance`, `finish_one` and `fail`.
    """

    def __init__(
        self,
        runner: Runner,
        group: RequestGroup,
        index: int,
        completion: Completion,
        notify: Callable[[Update], None],
    ) -> None:
        options = group.options
        self.requests = group.requests if completion.generates else []
        self.is_over = False
        self._runner, self._group, self._completion, self._notify = runner, group, completion, notify
        self._left, self._lock = len(self.requests), threading.Lock()
        first = index * options.num_return_sequences
        self._drafts = [_Draft(first + rank) for rank in range(options.num_return_sequences)]
        # Scores, log-probabilities and ranks belong to whole outputs, so those run on past a stop string.
        is_ranked = options.num_beams > 1 or options.num_return_sequences > 1
        self._ends_at_stop = not (is_ranked or options.output_scores or options.logprobs is not None)
        # A document's sentences may be on several threads, so it is read only when all have finished.
        is_followed = group.sentences is None and (
            completion.stream or (completion.stops and self._ends_at_stop)
        )
        self._streams = [TextStream(runner, group, at) for at in range(len(self._drafts)) if is_followed]

    def advance(self) -> None:
        """Stream the text that the last decoder step added, and end the prompt's output at a stop string."""
        if not self._streams:
            return
        stops, pieces = self._completion.stops, []
        for draft, stream in zip(self._drafts, self._streams, strict=True):
            if not (piece := stream.read()):
                continue
            draft.text += piece
            end = _first_stop(draft.text, stops)
            if end is not None and self._ends_at_stop:
                tokens = len(self.requests[0].settled())
                self._end([Choice(draft.index, draft.text[draft.sent : end], "stop", tokens)])
            elif self._completion.stream:
                safe = _before_possible_stop(draft.text, draft.sent, stops) if end is None else end
                if safe > draft.sent:
                    pieces.append(Choice(draft.index, draft.text[draft.sent : safe]))
                    draft.sent = safe
        if pieces:
            self._notify(Update(pieces))

    def finish_one(self) -> None:
        """Count one of a prompt's decoding requests as finished, and after the last send its outputs.

        A task without any request is finished by one call.
        """
        with self._lock:
            self._left -= 1
            if self._left > 0:
                return
        if self._completion.generates:
            outputs = self._runner.result(self._group, ranked=not self._completion.stream).hypotheses
        else:
            outputs = [Hypothesis("", [], None, "length")] * len(self._drafts)
        self._end(list(map(self._choice, self._drafts, outputs)))

    def fail(self, error: Exception) -> None:
        """End a prompt's decoding with an error, which is passed to its HTTP request."""
        # Only decoding can show that a request's options leave no token.
        if isinstance(error, OptionError):
            error = ApiError.from_error(error, self._completion.names)
        self._end([], error)

    def _choice(self, draft: _Draft, output: Hypothesis) -> Choice:
        end = _first_stop(output.text, self._completion.stops)
        reason = output.finish_reason if end is None else "stop"
        options, logprobs = self._group.options, None
        if options.logprobs is not None:
            logprobs = token_logprobs(self._runner.tokenizer, output, end, options.skip_special_tokens)
        text = output.text[draft.sent : end]
        return Choice(draft.index, text, reason, len(output.token_ids), output.score, logprobs)

    def _end(self, choices: list[Choice], error: Exception | None = None) -> None:
        if not self.is_over:
            self.is_over = True
            for request in self.requests:
                request.cancelled = True
            notices = self._group.notices + self._runner.output_notices(self._group)
            self._notify(Update(choices, True, error, notices))


@dataclass(slots=True)
class _Draft:
    """The text of a choice that is still being generated, and how much of it has been sent."""

    index: int
    text: str = ""
    sent: int = 0  # characters


def _first_stop(text: str, stops: Sequence[str]) -> int | None:
    """Return where the first stop string begins, or None if the text has none.

    The first is the one that ends earliest, so the answer does not depend on how the text arrived.
    """
    found = [(start + len(stop), start) for stop in stops if (start := text.find(stop)) >= 0]
    return min(found)[1] if found else None


def _before_possible_stop(text: str, sent: int, stops: Sequence[str]) -> int:
    """Return the length of the text that is safe to send, because no stop string can begin in it."""
    longest = max(map(len, stops), default=0)
    for start in range(max(sent, len(text) - longest), len(text)):
        if any(stop.startswith(text[start:]) for stop in stops):
            return start
    return len(text)

"""Follows each prompt while it is decoded, and reports its text to the HTTP request that waits for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from seq2onnx.errors import InputError, OptionError
from seq2onnx.results import Hypothesis, Link
from seq2onnx.runtime import batcher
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
    alignments: list[Link] | None = None


@dataclass(frozen=True)
class Update:
    """A progress report on one prompt: newly streamed text, its final outputs, or an error."""

    choices: list[Choice] = field(default_factory=list)
    is_last: bool = False
    error: BaseException | None = None
    notices: Sequence[Notice] = ()


class Task(batcher.Task):
    """Tracks one prompt's decoding, reports its text to the HTTP handler, and applies stop strings."""

    def __init__(
        self,
        runner: Runner,
        group: RequestGroup,
        index: int,
        completion: Completion,
        notify: Callable[[Update], None],
    ) -> None:
        options = group.options
        decoded = group if completion.generates else RequestGroup([], options)
        super().__init__(decoded, self._send_outputs, self._send_pieces)
        self._runner, self._group, self._completion, self._notify = runner, group, completion, notify
        first = index * options.num_return_sequences
        self._drafts = [_Draft(first + rank) for rank in range(options.num_return_sequences)]
        # Scores, alignments and ranks belong to whole outputs, so those run on past a stop string.
        is_ranked = options.num_beams > 1 or options.num_return_sequences > 1
        is_scored = options.output_scores or options.logprobs is not None
        self._ends_at_stop = not (is_ranked or is_scored or options.alignments)
        is_followed = completion.stream or (completion.stops and self._ends_at_stop)
        self._streams = [TextStream(runner, group, at) for at in range(len(self._drafts)) if is_followed]

    def _send_pieces(self) -> None:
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
                tokens = len(self.group.requests[0].settled())
                if self.cancel():
                    self._send_last([Choice(draft.index, draft.text[draft.sent : end], "stop", tokens)])
            elif self._completion.stream:
                safe = _before_possible_stop(draft.text, draft.sent, stops) if end is None else end
                if safe > draft.sent:
                    pieces.append(Choice(draft.index, draft.text[draft.sent : safe]))
                    draft.sent = safe
        if pieces:
            self._notify(Update(pieces))

    def _send_outputs(self, _: batcher.Task) -> None:
        """Send a prompt's finished outputs to its HTTP request, or the error that ended it."""
        try:
            if self.error:
                raise self.error
            if self._completion.generates:
                outputs = self._runner.result(self._group, ranked=not self._completion.stream).hypotheses
            else:
                outputs = [Hypothesis("", [], None, "length")] * len(self._drafts)
            self._send_last(list(map(self._choice, self._drafts, outputs)))
        except (OptionError, InputError) as error:  # only decoding can show that options leave no token
            self._notify(Update(error=ApiError.from_error(error, self._completion.names)))
        except BaseException as error:
            self._notify(Update(error=error))

    def _choice(self, draft: _Draft, output: Hypothesis) -> Choice:
        end = _first_stop(output.text, self._completion.stops)
        reason = output.finish_reason if end is None else "stop"
        options, logprobs = self._group.options, None
        if options.logprobs is not None:
            logprobs = token_logprobs(self._runner.tokenizer, output, end, options.skip_special_tokens)
        text = output.text[draft.sent : end]
        links = output.alignments and [link for link in output.alignments if end is None or link[-1] <= end]
        return Choice(draft.index, text, reason, len(output.token_ids), output.score, logprobs, links)

    def _send_last(self, choices: list[Choice]) -> None:
        notices = self._group.notices + self._runner.output_notices(self._group)
        self._notify(Update(choices, True, notices=notices))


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

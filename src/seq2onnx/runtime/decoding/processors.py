"""Which tokens a request forces, bans or penalizes next."""

from __future__ import annotations

from collections.abc import Sequence

from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.step import Step
from seq2onnx.runtime.protocol import Need

# With more bans than this, the best token left may be outside the few that Need.BEST keeps exact.
_FEW_BANS = 8


class Repeats:
    """Finds the tokens that would repeat an n-gram, without rescanning the output.

    One index serves all of a request's rows. It lists the positions at which any row had each context, and a
    row checks those against its own tokens, so forking a beam or dropping a draft copies nothing.
    """

    def __init__(self, size: int) -> None:
        self._context = size - 1
        self._positions: dict[tuple[int, ...], set[int]] = {}
        self.visit([])  # the start token is a 1-gram too

    def visit(self, tokens: list[int]) -> list[int]:
        """The tokens banned after `tokens`. Every shorter prefix must have been visited."""
        end, size = len(tokens), self._context
        if end < size:
            return []
        context = tokens[end - size :]
        positions = self._positions.setdefault(tuple(context), set())
        positions.add(end)
        if len(positions) == 1:
            return []
        return [tokens[at] for at in positions if at < end and tokens[at - size : at] == context]


class Copies:
    """Finds the tokens that would copy an n-gram of the source."""

    def __init__(self, size: int, source: Sequence[int], vocabulary: int) -> None:
        self._context = size - 1
        self._following: dict[tuple[int, ...], set[int]] = {}
        for at in range(size - 1, len(source)):
            if source[at] < vocabulary:  # the source's vocabulary may be a larger one
                self._following.setdefault(tuple(source[at - size + 1 : at]), set()).add(source[at])

    def after(self, tokens: list[int]) -> set[int]:
        start = len(tokens) - self._context
        return self._following.get(tuple(tokens[start:]), set()) if start >= 0 else set()


class Rules:
    """One request's rules. They depend on tokens alone, so they are planned before the step runs."""

    def __init__(self, request: Request) -> None:
        self._settings = settings = request.settings
        self._options = options = settings.options
        self._normalized = options.num_beams > 1
        self._repeats = Repeats(size) if (size := options.no_repeat_ngram_size) else None
        size = options.encoder_no_repeat_ngram_size
        self._copies = Copies(size, request.source, settings.vocabulary) if size else None
        self._first_free = len(settings.prompt) + (settings.forced_first is not None)
        always = (
            self._repeats
            or self._copies
            or settings.few_suppressed
            or settings.many_suppressed is not None
            or settings.bad_words
            or options.repetition_penalty != 1
        )
        opening = max(settings.min_length, self._first_free + bool(options.begin_suppress_tokens))
        # Lengths at which no rule applies, so that a search can skip `plan`.
        self.idle = range(0) if always else range(opening, settings.max_length - 1)

    def plan(self, step: Step, row: int, tokens: list[int]) -> None:
        """Add the edits for the row of logits that follows `tokens`."""
        settings = self._settings
        repeats = self._repeats.visit(tokens) if self._repeats else []
        if len(tokens) < len(settings.prompt):
            return
        if forced := self._forced(len(tokens)):
            step.forced.append((row, forced, self._normalized))
            return
        if self._options.repetition_penalty != 1:
            step.penalized.append((row, tokens, self._options.repetition_penalty, self._normalized))
            step.require(Need.LOGITS)
        if settings.many_suppressed is not None:
            step.suppressed.append((row, settings.many_suppressed))
            step.require(Need.LOGITS)
        if banned := self._banned(tokens, repeats):
            step.banned_rows += [row] * len(banned)
            step.banned_tokens += banned
            # A first token can be so certain that screening ranks the rest poorly.
            if len(banned) > (1 if len(tokens) == 1 else _FEW_BANS):
                step.require(Need.LOGITS)

    def _forced(self, length: int) -> Sequence[int]:
        if length == self._settings.max_length - 1 and self._options.forced_eos_token_id:
            return self._options.forced_eos_token_id
        if length == 1 and self._settings.forced_first is not None:
            return (self._settings.forced_first,)
        return ()

    def _banned(self, tokens: list[int], repeats: list[int]) -> set[int]:
        settings, length = self._settings, len(tokens)
        banned = {*settings.few_suppressed, *repeats}
        if length < settings.min_length:
            banned |= settings.end_tokens
        if length == self._first_free:
            banned.update(self._options.begin_suppress_tokens)
        if self._copies:
            banned |= self._copies.after(tokens)
        for word in settings.bad_words.get(tokens[-1], ()):
            # As in Transformers, the start token cannot be the beginning of a bad word.
            if len(word) <= length and tokens[1 - len(word) :] == word[:-1]:
                banned.add(word[-1])
        return banned

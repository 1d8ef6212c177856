"""One decoder step: what the searches ask of it, and the edits that logits processors make to its logits."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seq2onnx.caching import cached_property
from seq2onnx.errors import FolderError
from seq2onnx.runtime.decoding.candidates import Candidates, best_candidates, shortlisted_candidates
from seq2onnx.runtime.protocol import Floats, Ids, Need, Scores

_NO_SCORES = np.empty(0, np.float32)
# An edit of more tokens than this is cheaper to apply to a whole row of logits.
FEW_TOKENS = 128
_LARGEST_GAIN = np.float32(1e30)


class Step:
    """Searches fill in the first fields, the engine runs, and searches then read the scores.

    Edits are recorded first, so that the engine need give only the tokens that they name and the best others.
    Beam search processes log-probabilities, where the others process logits, so in `normalized` rows an edit
    writes log-probability + logsumexp.
    """

    logits = logsumexp = given_logsumexp = _NO_SCORES
    _ids: Ids | None = None

    def __init__(self, beam_size: int = 1, sources: int = 1) -> None:
        self.beam_size, self.sources = beam_size, sources
        self.tokens: list[int] = []  # the decoder's input ids, one for each row of logits
        self.top_k = 1
        self.needs_all_logits = self.needs_logsumexp = False
        self.banned: dict[int, set[int]] = {}
        self.suppressed: list[tuple[int, Ids]] = []  # bans that are too many to name
        self.biased: list[tuple[int, dict[int, float]]] = []
        self.penalized: list[tuple[int, Sequence[int], float]] = []  # row, tokens, penalty
        self.allowed: list[tuple[int, Sequence[int]]] = []  # every other token is banned
        self.forced: dict[int, Sequence[int]] = {}
        self.boosted: list[tuple[int, Sequence[int], float]] = []  # each gains this share of its magnitude
        self.watched: list[tuple[int, Iterable[int]]] = []  # not edited, but read whether likely or not
        # Functions that edit whole rows, each with its rows and their tokens so far.
        self.rewrites: dict[Callable[[Step, dict[int, list[int]]], None], dict[int, list[int]]] = {}
        self.normalized: set[int] = set()
        self.renormalized: list[int] = []
        self.unedited: dict[int, Floats] = {}
        self.beam_scores: dict[int, list[float]] = {}  # by a source's first row
        # What the searches then ask of the KV cache.
        self.forks: list[tuple[int, int, int]] = []  # row, parent row, tokens that they share
        self.rejected = 0  # speculated tokens to forget

    def ban(self, row: int, tokens: Iterable[int]) -> None:
        self.banned.setdefault(row, set()).update(tokens)

    def preserve(self, row: int) -> None:
        """Let `log_probability` see this row as the model gave it."""
        self.unedited[row] = _NO_SCORES

    def input_ids(self) -> Ids:
        return np.array(self.tokens, np.int64).reshape(self.sources * self.beam_size, -1)

    def need(self) -> Need:
        has_long_list = any(len(tokens) > FEW_TOKENS for _, tokens in self.allowed)
        if self.needs_all_logits or self.suppressed or self.rewrites or has_long_list:
            return Need(0, self.needs_logsumexp)
        named = {row: set(tokens) for row, tokens in self.banned.items()}
        edits: list[tuple[Any, ...]] = [*self.forced.items(), *self.biased, *self.penalized, *self.allowed]
        for row, tokens, *_ in (*edits, *self.boosted, *self.watched):
            named.setdefault(row, set()).update(tokens)
        self._named = {row: sorted(tokens) for row, tokens in named.items()}
        if not named:
            return Need(self.top_k, self.needs_logsumexp)
        ids = np.full((len(self.tokens), max(map(len, named.values()))), -1, np.int64)
        for row, tokens in self._named.items():
            ids[row, : len(tokens)] = tokens
        return Need(self.top_k, self.needs_logsumexp, ids)

    def process(self, scores: Scores) -> None:
        """Take the engine's scores and edit them in place."""
        self.logits, self._ids = scores.logits, scores.ids
        refuse_nan(self.logits.max(axis=1))
        if scores.logsumexp is not None:
            self.logsumexp = self.given_logsumexp = scores.logsumexp
        for row in self.unedited:
            self.unedited[row] = self.logits[row].copy()
        self._edit()
        for rewrite, rows in self.rewrites.items():
            rewrite(self, rows)
        if self.renormalized:
            self._renormalize(scores.unnamed_logsumexp)

    @cached_property
    def best_tokens(self) -> list[int]:
        best = self.logits.argmax(axis=1)
        tokens: list[int] = (best if self._ids is None else self._ids[np.arange(len(best)), best]).tolist()
        return tokens

    @cached_property
    def candidates(self) -> list[Candidates]:
        """For each source, its beams' `top_k` best continuations."""
        size = self.beam_size
        totals = [self.beam_scores.get(row, [0.0] * size) for row in range(0, len(self.logits), size)]
        beam_scores = np.array(totals, np.float32)
        if self._ids is None:
            return best_candidates(self.logits, self.logsumexp, beam_scores, self.top_k)
        return shortlisted_candidates(self.logits, self._ids, self.logsumexp, beam_scores, self.top_k)

    def log_probability(self, row: int, token: int) -> float:
        logits = self.unedited[row] if row in self.unedited else self.logits[row]
        column = token if self._ids is None else self._ids[row].tolist().index(token)
        return float(logits[column] - self.given_logsumexp[row])

    def likeliest(self, row: int, count: int) -> list[tuple[int, float]]:
        """Tokens and their log-probabilities, best first, as `log_probability` gives them."""
        return self._best(row, self.unedited.get(row, self.logits[row]), count, self.given_logsumexp[row])

    def continuations(self, row: int, count: int, also: Sequence[int]) -> dict[int, float]:
        """The same after the edits, with some named tokens too, and without the banned ones."""
        found = dict(self._best(row, self.logits[row], count, self.logsumexp[row]))
        if also:
            found.update(
                zip(
                    also,
                    (self.logits[row, self._columns(row, also)] - self.logsumexp[row]).tolist(),
                    strict=True,
                )
            )
        return {token: score for token, score in found.items() if score > -np.inf}

    def _best(self, row: int, logits: Floats, count: int, logsumexp: float) -> list[tuple[int, float]]:
        columns = np.argpartition(-logits, min(count, len(logits) - 1))[:count]
        columns = columns[np.lexsort((columns, -logits[columns]))]
        tokens = columns if self._ids is None else self._ids[row, columns]
        return list(zip(tokens.tolist(), (logits[columns] - logsumexp).tolist(), strict=True))

    def _columns(self, row: int, tokens: Iterable[int]) -> list[int]:
        """Where the logits of named tokens are."""
        return (
            list(tokens) if self._ids is None else [bisect_left(self._named[row], token) for token in tokens]
        )

    def _edit(self) -> None:
        logits = self.logits
        for row, biases in self.biased:
            logits[row, self._columns(row, biases)] += np.array(list(biases.values()), np.float32)
        for row, tokens, penalty in self.penalized:
            columns, shift = np.array(self._columns(row, tokens)), self.shift(row)
            values = logits[row, columns] - shift
            logits[row, columns] = np.where(values < 0, values * penalty, values / penalty) + shift
        if self.banned:
            rows = [row for row, tokens in self.banned.items() for _ in tokens]
            logits[
                rows, [at for row, tokens in self.banned.items() for at in self._columns(row, tokens)]
            ] = -np.inf
        for row, ids in self.suppressed:
            logits[row, ids] = -np.inf
        for row, allowed in self.allowed:
            kept = logits[row, listed := self._columns(row, allowed)]
            logits[row] = -np.inf
            logits[row, listed] = kept
        for row, allowed in self.forced.items():
            logits[row] = -np.inf
            logits[row, self._columns(row, allowed)] = self.shift(row)
        for row, tokens, share in self.boosted:
            values = logits[row, listed := self._columns(row, tokens)]
            with np.errstate(over="ignore"):
                gains = np.abs(np.nan_to_num(values - self.shift(row), neginf=0)) * np.float32(share)
            logits[row, listed] = values + np.minimum(gains, _LARGEST_GAIN)

    def shift(self, row: int) -> float:
        """What to take from a row's logits to get the scores that its logits processors see."""
        return float(self.logsumexp[row]) if row in self.normalized else 0.0

    def _renormalize(self, unnamed: Floats | None) -> None:
        rows, self.logsumexp = self.renormalized, self.logsumexp.copy()
        terms = self.logits[rows]
        if unnamed is not None:  # it covers the best tokens too
            terms[:, -self.top_k :] = -np.inf
            closed = {*self.forced, *(row for row, _ in self.allowed)}
            terms[:, -1] = np.where([row in closed for row in rows], -np.inf, unnamed[rows])
        self.logsumexp[rows] = logsumexp(terms)


def refuse_nan(scores: NDArray[np.floating]) -> None:
    if np.isnan(scores).any():
        raise FolderError(
            "The model gave NaN scores: its weights are damaged, or they overflow in fp16. "
            "Export it again from a sound checkpoint, in fp32."
        )


def logsumexp(values: NDArray[np.floating]) -> NDArray[np.floating]:
    """Along the last axis. It is 0 where every value is banned, so that subtracting it leaves them banned."""
    top = np.nan_to_num(values.max(axis=-1, initial=-np.inf), neginf=0)
    return np.asarray(top + np.log(np.maximum(np.exp(values - top[..., None]).sum(axis=-1), 1)))

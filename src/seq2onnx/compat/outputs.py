"""Lays out results as Transformers' `generate` gives them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from seq2onnx.compat.tensors import Array
from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.decoding.sampling import drawable

_ALWAYS_NONE = ("encoder_attentions", "encoder_hidden_states", "decoder_attentions", "cross_attentions")
_FIELDS = (
    *("sequences", "sequences_scores", "scores", "logits", "beam_indices"),
    *(*_ALWAYS_NONE, "decoder_hidden_states", "past_key_values"),
)


class GenerateOutput(dict[str, Any]):
    """The result of `generate` with `return_dict_in_generate`, read by attribute, key or position.

    A field that was not asked for is None, and has no key.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:
            raise AttributeError(name)
        return self.get(name)

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        """Return the fields that are present, in order."""
        return tuple(self.values())


def padding_id(options: GenerationOptions, pad_id: int | None) -> int:
    """Return the id that fills a row after its end. Transformers' beams take a pad id of 0 for none."""
    is_unset = pad_id is None or (pad_id == 0 and options.num_beams > 1)
    return options.eos_token_id[0] if is_unset and options.eos_token_id else pad_id or 0


def padded(rows: Sequence[Sequence[int]], fill: int) -> Array:
    """Stack rows of ids into one array, and pad the shorter ones on the right with `fill`."""
    array = np.full((len(rows), max(map(len, rows), default=0)), fill, np.int64)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return array


class ScoreHistory:
    """Records one input's scores and logits at each step, with beams best first as in Transformers."""

    def __init__(self, options: GenerationOptions, wanted: Collection[str]) -> None:
        self.scores: list[Array] = []
        self.logits: list[Array] = []
        self._options, self._wanted = options, wanted
        self._rows: list[dict[tuple[int, ...], int]] = []  # by step: the row of each beam's tokens
        self._totals: Array | None = None  # [beams, vocabulary]: each continuation's score at the last step

    def record(self, _: int, input_ids: Array, logits: Array, scores: Array) -> None:
        """Keep one step's scores and logits. This is the search's `on_scores` callback."""
        scores = self._as_searched(scores)
        order = self._best_first(input_ids, scores) if self._options.num_beams > 1 else np.arange(len(scores))
        if "output_scores" in self._wanted:
            self.scores.append(scores[order])
        if "output_logits" in self._wanted:
            self.logits.append(logits[order])

    def beam_indices(self, sequence: list[int], prompt_length: int) -> list[int]:
        """Return the beam from which each of a sequence's generated tokens was chosen."""
        steps = zip(range(prompt_length, len(sequence)), self._rows, strict=False)
        return [rows[tuple(sequence[:length])] for length, rows in steps]

    def _as_searched(self, scores: Array) -> Array:
        """Apply the sampling filters and renormalization, which Transformers' reported scores include."""
        options = self._options
        if options.do_sample:
            at_least = 1 if options.num_beams == 1 else max(2, 1 + len(options.eos_token_id))
            drawn_from = np.full_like(scores, -np.inf)
            for row, logits in zip(drawn_from, scores, strict=True):
                ids, kept = drawable(logits, options, at_least)
                row[ids] = kept
            scores = drawn_from
        return _log_softmax(scores) if options.renormalize_logits else scores

    def _best_first(self, input_ids: Array, scores: Array) -> Array:
        """Return the indices that sort the beams by score, best first, and keep them for the next step."""
        beams = [tuple(tokens) for tokens in input_ids.tolist()]
        totals = np.zeros(len(beams), np.float32)
        if self._totals is not None:
            for row, tokens in enumerate(beams):
                parent = self._rows[-1].get(tokens[:-1])
                totals[row] = -np.inf if parent is None else self._totals[parent, tokens[-1]]
        order = np.argsort(-totals, kind="stable")
        self._rows.append({beams[row]: rank for rank, row in reversed(list(enumerate(order)))})
        self._totals = (totals[:, None] + scores)[order]
        return order


def by_step(inputs: Sequence[list[Array]]) -> list[Array]:
    """Join the inputs' scores into one [rows, vocabulary] array for each step. Ended inputs give zeros."""
    longest = max(inputs, key=len)
    return [
        np.concatenate([each[step] if step < len(each) else np.zeros_like(rows) for each in inputs])
        for step, rows in enumerate(longest)
    ]


def transition_scores(
    sequences: Array, scores: Sequence[Array], beam_indices: Array | None, normalize_logits: bool
) -> Array:
    """Return each generated token's score, as [sequences, tokens]. With beams it is 0 after an end."""
    if beam_indices is None:
        beam_indices = np.repeat(np.arange(len(sequences))[:, None], len(scores), axis=1)
    steps = int((beam_indices >= 0).sum(axis=1).max())
    tokens, found = sequences[:, sequences.shape[1] - steps :], np.zeros((len(sequences), steps), np.float32)
    for step, rows in enumerate(scores[:steps]):
        rows = _log_softmax(rows) if normalize_logits else rows
        parents = beam_indices[:, step]
        found[:, step] = np.where(parents >= 0, rows[parents, tokens[:, step]], 0)
    return found


def _log_softmax(rows: Array) -> Array:
    shifted = rows - rows.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))

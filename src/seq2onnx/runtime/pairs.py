"""Tokenizes sources with given targets, and scores or aligns the targets."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from seq2onnx.errors import InputError
from seq2onnx.options import GenerationOptions
from seq2onnx.results import Link, TargetScore
from seq2onnx.runtime.decoding.scoring import score_targets
from seq2onnx.runtime.inputs import InputTokenizer, all_usable
from seq2onnx.runtime.notices import NO_HEAD_ALIGNS, Notice

if TYPE_CHECKING:
    from seq2onnx.runtime.runner import Runner

_TOKENS_IN_A_TURN = 2048


class Pair(NamedTuple):
    """A source and its given target, as token ids."""

    source: list[int]
    target: list[int]
    start: int  # the decoder's start token
    notices: list[Notice]
    items: tuple[object, object]  # the two as the caller gave them

    @property
    def tokens(self) -> int:
        return len(self.source) + len(self.target)


class Text(NamedTuple):
    """A text to classify, as token ids. A blank one has none."""

    source: list[int]
    tokens: int  # all that the model reads for it, with every label
    notices: list[Notice]


def tokenize_pairs(
    runner: Runner,
    sources: Sequence[object],
    targets: Sequence[object],
    options: GenerationOptions,
    given: Collection[str],
    *,
    single: bool,
) -> list[Pair]:
    """Tokenize sources and their targets. A lone one of either is paired with each of the others.

    `given` names the options that the caller chose. The error of a `single` pair has no index.
    """
    settings = runner.prepare(options, given)
    inputs = InputTokenizer(runner.tokenizer, runner.engine.limits, settings.options, can_split=False)
    labels = InputTokenizer(runner.tokenizer, runner.engine.limits, options, target=True)
    source_ids = all_usable(inputs.tokenize(sources), single)
    target_ids = all_usable(labels.tokenize(targets), single)
    read = [(item, ids, inputs.notices(item, ids)) for item, ids in zip(sources, source_ids, strict=True)]
    written = [(item, ids, labels.notices(item, ids)) for item, ids in zip(targets, target_ids, strict=True)]
    combined = product(read, written) if 1 in (len(read), len(written)) else zip(read, written, strict=True)
    return [
        Pair(source, target, settings.prompt[0], about_source + about_target, (first, second))
        for (first, source, about_source), (second, target, about_target) in combined
    ]


def align_pairs(runner: Runner, pairs: Sequence[Pair], options: GenerationOptions) -> list[list[Link]]:
    """Link the words of each pair. Any warning joins the pair's notices."""
    aligner, links = runner.aligner, []
    for source_ids, target_ids, _, notices, (source, target) in pairs:
        if not (isinstance(source, str) and isinstance(target, str)):
            raise InputError("Words can be aligned only in text. Pass strings, not token ids.")
        found, aligns = aligner.given_links(source, source_ids, target, target_ids, options)
        links.append(found)
        notices += [] if aligns else [NO_HEAD_ALIGNS]
    return links


def score_pairs(runner: Runner, pairs: Sequence[Pair]) -> list[TargetScore]:
    """Score the targets of pairs that were tokenized in one call."""
    if not pairs:
        return []
    targets = [pair.target for pair in pairs]
    rows = score_targets(runner.engine, [pair.source for pair in pairs], targets, pairs[0].start)
    return [TargetScore(ids, row, sum(row)) for ids, row in zip(targets, rows, strict=True)]


def in_turns(items: Sequence[Pair | Text]) -> Iterator[list[int]]:
    """Yield the indices of pairs or texts in small batches, longest first to reduce padding.

    Equal sources come together, so that they can share an encoder pass.
    """
    turn: list[int] = []
    tokens = 0
    for index in sorted(range(len(items)), key=lambda at: (-len(items[at].source), items[at].source)):
        item = items[index]
        is_shared = turn and isinstance(item, Pair) and item.source == items[turn[-1]].source
        tokens += item.tokens - (len(item.source) if is_shared else 0)
        if turn and tokens > _TOKENS_IN_A_TURN:
            yield turn
            turn, tokens = [], item.tokens
        turn.append(index)
    yield turn

"""Continuous batching: requests join a batch when it has room and leave it when they finish."""

from __future__ import annotations

from collections import deque
from itertools import islice
from math import inf

import numpy as np

from seq2onnx.runtime.decoding.beams import BeamSampling, BeamSearch
from seq2onnx.runtime.decoding.candidates import Candidates, best_candidates
from seq2onnx.runtime.decoding.constrained import ConstrainedBeams
from seq2onnx.runtime.decoding.diverse import DiverseBeams
from seq2onnx.runtime.decoding.greedy import GreedySearch, PromptLookup, Sampling
from seq2onnx.runtime.decoding.plan import Plan, Rules
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.scores import Scores
from seq2onnx.runtime.decoding.search import Search
from seq2onnx.runtime.decoding.sequences import Histories, Moves, Sequences
from seq2onnx.runtime.protocol import Batch, Engine, Floats, Ids

WINDOW = 256  # how many waiting sources an engine is shown at once


class Scheduler:
    """Decodes requests of one beam size and any options by continuous batching, on one thread.

    After `step` raises, the batch is in an unknown state: fail `requests()` and open a new scheduler.
    """

    def __init__(self, engine: Engine, beam_size: int) -> None:
        self._beam_size, self._vocabulary = beam_size, engine.limits.target_vocabulary
        self._batch = engine.open(beam_size)
        self._sequences = Sequences(beam_size)
        self._searches: list[Search] = []  # in the order of the batch's sources
        self._end_tokens: set[int] = set()  # of every request that has been here
        self._rows_by_rules: list[tuple[Rules, Ids | None]] = []  # empty when it has to be worked out again
        self._heads: tuple[int, ...] = ()  # those whose attention any request records

    def __len__(self) -> int:
        return len(self._searches)

    def requests(self) -> list[Request]:
        return [search.request for search in self._searches]

    def take(self, queue: deque[Request], most: int = WINDOW) -> list[Request]:
        """Pop as many requests as the batch has room for. They must go to `prefill` next."""
        count = self._batch.room([len(request.source) for request in islice(queue, min(most, WINDOW))])
        return [queue.popleft() for _ in range(count)]

    def prefill(self, requests: list[Request]) -> None:
        """Encode these requests' sources, and add them to the batch."""
        if not requests:
            return
        searches = [search_for(request)(request, self._sequences) for request in requests]
        for search in searches:
            search.source, search.request.running = len(self._searches), search
            self._searches.append(search)
            self._end_tokens |= search.request.settings.end_tokens
        starts = [request.settings.prompt[0] for request in requests]
        self._sequences.add(starts, [search.first_totals() for search in searches])
        self._rows_by_rules = []
        self._gather_heads()
        self._batch.add([request.source for request in requests])

    def step(self) -> list[Request]:
        """Move every request on by a token, and return those that left: the finished and the cancelled."""
        draft = self._searches[0].draft() if len(self._searches) == 1 else []
        tokens, histories, plan = self._ask(draft)
        logits = self._batch.step(tokens, plan.need._replace(heads=self._heads) if self._heads else plan.need)
        if logits.attention is not None:
            self._record(histories, logits.attention)
        moves, accepted = self._choose(plan.process(logits), plan.need.top_k)
        self._advance(moves, accepted, len(draft))
        return self._release()

    def _ask(self, draft: list[int]) -> tuple[Ids, Histories, Plan]:
        """Return the tokens to feed to the decoder, the sequences that they end, and their logits' plan."""
        sequences = self._sequences
        if draft:
            [known], rules = sequences.beams(0), self._searches[0].rules
            histories = Histories.of_prefixes(known + draft, len(known))
            plan = Plan([(rules, histories)], len(draft) + 1, self._vocabulary)
            return np.array([known[-1:] + draft]), histories, plan
        self._rows_by_rules = self._rows_by_rules or self._group_rows()
        every = sequences.histories()
        groups = [
            (rules, every if rows is None else every.select(rows)) for rules, rows in self._rows_by_rules
        ]
        watched = [
            edit for search in self._searches if not search.chooses_from and (edit := search.watched())
        ]
        return sequences.last_tokens[:, None], every, Plan(groups, len(every.rows), self._vocabulary, watched)

    def _record(self, histories: Histories, attention: Floats) -> None:
        """Give each request that records attention its own rows of a step's."""
        sequences, rows = histories.as_bytes(), len(attention) // len(self._searches)
        for search in self._searches:
            if recorder := search.request.recorder:
                own = slice(search.source * rows, (search.source + 1) * rows)
                recorder.record(sequences[own], attention[own], self._heads)

    def _gather_heads(self) -> None:
        recorders = (search.request.recorder for search in self._searches)
        self._heads = tuple({head for each in recorders if each for head in each.heads.numbers})

    def _choose(self, scores: Scores, top_k: int) -> tuple[Moves, list[int]]:
        """Choose every beam's next token and parent. Also return the draft tokens that were accepted."""
        sequences, size = self._sequences, self._beam_size
        if size == 1:
            tokens = scores.best_tokens()[:, None]
            candidates = Candidates(sequences.totals, np.zeros(tokens.shape, np.int64), tokens)
        else:
            count = top_k or size * max(each.request.settings.candidates_per_beam for each in self._searches)
            candidates = best_candidates(scores.values, scores.logits.ids, sequences.totals, count)
        moves, accepted = candidates.as_moves(len(self._searches), size), []
        lengths, ends = sequences.lengths[::size].tolist(), self._end_tokens
        best_totals = moves.totals[:, 0].tolist()
        for search, length, best, total in zip(
            self._searches, lengths, moves.tokens.tolist(), best_totals, strict=True
        ):
            if length >= search.chooses_from or total == -inf or not ends.isdisjoint(best):
                if move := search.choose(scores, candidates):
                    moves.set(search.source, move)
                    accepted = list(move.accepted)
                if search.idle_beams:
                    self._rows_by_rules = []
        return moves, accepted

    def _advance(self, moves: Moves, accepted: list[int], drafted: int) -> None:
        """Reorder the beams and their KV cache, append the chosen tokens, and drop rejected draft tokens."""
        sequences = self._sequences
        if self._beam_size > 1:
            self._batch.reorder(sequences.reorder(moves.parents))
        for token in accepted:
            sequences.append(np.array([token]))
        if len(accepted) < drafted:
            self._batch.rewind(drafted - len(accepted))
        sequences.append(moves.tokens.ravel())
        sequences.totals = moves.totals

    def _release(self) -> list[Request]:
        searches = self._searches
        left = [search for search in searches if search.outputs or search.request.cancelled]
        if not left:
            return []
        for search in left:
            if recorder := search.request.recorder:
                recorder.finish(output.token_ids for output in search.outputs)
            search.request.outputs, search.request.running = search.outputs or None, None
        order = drop_sources(self._batch, len(searches), [search.source for search in left])
        self._sequences.keep(np.array(order, np.int64))
        self._searches, self._rows_by_rules = [searches[source] for source in order], []
        for source, search in enumerate(self._searches):
            search.source = source
        if self._heads:
            self._gather_heads()
        return [search.request for search in left]

    def _group_rows(self) -> list[tuple[Rules, Ids | None]]:
        """Group the batch's rows by the logits processors that they use. None stands for all rows."""
        first = self._searches[0].rules
        if all(search.rules is first and not search.idle_beams for search in self._searches):
            return [(first, None)]
        groups: dict[int, tuple[Rules, list[int]]] = {}
        for search in self._searches:
            beams = (beam for beam in range(self._beam_size) if beam not in search.idle_beams)
            _, rows = groups.setdefault(id(search.rules), (search.rules, []))
            rows += [search.source * self._beam_size + beam for beam in beams]
        return [(rules, np.array(rows)) for rules, rows in groups.values()]


def search_for(request: Request) -> type[Search]:
    """Choose the kind of search that a request's options ask for."""
    options = request.settings.options
    if request.phrases:
        return ConstrainedBeams
    if options.num_beam_groups > 1:
        return DiverseBeams
    if options.num_beams > 1:
        return BeamSampling if options.do_sample else BeamSearch
    if options.do_sample:
        return Sampling
    # A caller's function should see each step once, and no drafted token.
    drafts = options.prompt_lookup_num_tokens and not request.settings.callbacks
    return PromptLookup if drafts else GreedySearch


def drop_sources(batch: Batch, size: int, dropped: list[int]) -> list[int]:
    """Drop sources, given in rising order, by moving the last ones into the gaps. Return the new order."""
    order = list(range(size))
    for index in reversed(dropped):
        order[index] = order[-1]
        order.pop()
    batch.keep(np.array(order, np.int64))
    return order

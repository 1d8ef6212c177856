"""The searches whose rows never depend on one another: greedy search, prompt lookup and sampling."""

from __future__ import annotations

from math import inf

from seq2onnx.errors import OptionError
from seq2onnx.runtime.decoding.candidates import Candidates
from seq2onnx.runtime.decoding.logprobs import Trail, extended, with_logprobs
from seq2onnx.runtime.decoding.request import Output, Request
from seq2onnx.runtime.decoding.sampling import draw, random_stream
from seq2onnx.runtime.decoding.scores import Scores
from seq2onnx.runtime.decoding.search import Search
from seq2onnx.runtime.decoding.sequences import Move, Sequences
from seq2onnx.runtime.decoding.settings import NO_TOKEN_LEFT

# Longest first. A single token matches too often, and every wrong draft costs time.
_MATCH_SIZES = (4, 2)


class GreedySearch(Search):
    """Takes the token of the highest score at every step."""

    def __init__(self, request: Request, sequences: Sequences) -> None:
        super().__init__(request, sequences)
        self._is_scored = self._options.output_scores or self._options.num_return_sequences > 1
        self._totals = self.first_totals()
        self._trails: list[Trail | None] = [None] * sequences.beam_size
        if self._is_scored:
            self.chooses_from = 0

    def choose(self, scores: Scores, candidates: Candidates) -> Move | None:
        token = candidates.tokens.item(self.source, 0)
        if output := self._take(0, self._beams()[0], token, scores, self.source):
            self.outputs = [output]
        return None

    def settled(self, index: int = 0) -> list[int]:
        return self._beams()[index][1:]

    def _take(self, beam: int, tokens: list[int], token: int, scores: Scores, row: int) -> Output | None:
        """Record a chosen token's score, and return the finished output if that token ends the sequence."""
        if self._settings.needs_a_token and scores.values[row].max() == -inf:
            raise OptionError(NO_TOKEN_LEFT)
        self._trails[beam] = extended(self._trails[beam], scores, row, token, self._options)
        if len(tokens) < len(self._settings.prompt):
            return None
        if self._is_scored:
            self._totals[beam] += scores.log_probability(row, token)
        self._stopping.look_at_clock()
        if reason := self._stopping.reason(tokens, token):
            output = Output([*tokens[1:], token], self._totals[beam] if self._is_scored else None, reason)
            return with_logprobs(output, self._trails[beam])
        return None


class PromptLookup(GreedySearch):
    """A greedy search that drafts what followed its last tokens in the input, when it is alone in a batch."""

    def __init__(self, request: Request, sequences: Sequences) -> None:
        super().__init__(request, sequences)
        self.chooses_from = 0
        self._drafted: list[int] = []
        source = request.source
        # Backwards, so that an n-gram's first occurrence is the one kept.
        self._continues_at = {
            tuple(source[end - size : end]): end
            for size in _MATCH_SIZES
            for end in range(len(source) - 1, size - 1, -1)
        }

    def draft(self) -> list[int]:
        [tokens], settings = self._beams(), self._settings
        count = min(self._options.prompt_lookup_num_tokens, settings.max_length - len(tokens) - 1)
        for size in _MATCH_SIZES:
            if start := self._continues_at.get(tuple(tokens[-size:])):
                # Where source and target have separate vocabularies, a source id may not be the target's.
                following = self.request.source[start : start + count]
                self._drafted = [token for token in following if token < settings.vocabulary]
                break
        return self._drafted

    def choose(self, scores: Scores, candidates: Candidates) -> Move | None:
        [tokens], drafted, self._drafted = self._beams(), self._drafted, []
        for count in range(len(drafted) + 1):
            token = candidates.tokens.item(self.source + count, 0)
            if output := self._take(0, tokens + drafted[:count], token, scores, self.source + count):
                self.outputs = [output]
            if output or drafted[count : count + 1] != [token]:
                break
        return Move([token], accepted=drafted[:count])


class Sampling(GreedySearch):
    """Draws independent samples, a row each. They share their source's encoding and leave together."""

    def __init__(self, request: Request, sequences: Sequences) -> None:
        super().__init__(request, sequences)
        self.chooses_from = 0
        self._random = random_stream(request)
        self._finished: dict[int, Output] = {}

    def choose(self, scores: Scores, candidates: Candidates) -> Move | None:
        chosen = []
        for beam, tokens in enumerate(self._beams()):
            token, row = tokens[-1], self._first_row + beam
            if beam not in self._finished:
                ids, values = scores.by_token(row)
                token = ids.item(draw(values, self._options, self._random))
                if output := self._take(beam, tokens, token, scores, row):
                    self._finished[beam] = output
            chosen.append(token)
        self.idle_beams = list(self._finished)
        if len(self._finished) == len(chosen):
            self.outputs = [self._finished[beam] for beam in range(len(chosen))]
        return Move(chosen, range(len(chosen)), self.first_totals())

    def settled(self, index: int = 0) -> list[int]:
        return self._finished[index].token_ids if index in self._finished else super().settled(index)

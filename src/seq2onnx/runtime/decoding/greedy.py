"""Searches whose rows never depend on one another: greedy and sampling."""

from __future__ import annotations

from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.decoding.processors import Rules
from seq2onnx.runtime.decoding.request import Output, Request
from seq2onnx.runtime.decoding.sampling import draw, random_stream
from seq2onnx.runtime.decoding.step import Step
from seq2onnx.runtime.protocol import Need


class Path:
    """One output, growing by a token a step. On its own it is the greedy search."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = request.settings.prompt[:1]
        self.outputs: list[Output] = []  # empty until finished
        self._settings = settings = request.settings
        self._rules = Rules(request)
        self._scored = settings.options.output_scores or settings.options.num_return_sequences > 1
        self._score = 0.0

    def plan(self, step: Step, row: int) -> None:
        self.plan_after(self.tokens, step, row)

    def plan_after(self, tokens: list[int], step: Step, row: int) -> None:
        step.tokens.append(tokens[-1])
        if len(tokens) not in self._rules.idle:
            self._rules.plan(step, row, tokens)
            if self._scored:
                step.preserve(row)
        if self._scored:
            step.need = Need.NORMALIZED

    def advance(self, step: Step, row: int, token: int) -> None:
        """Take `token`, unless the prompt is still being fed."""
        tokens, settings = self.tokens, self._settings
        if len(tokens) < len(settings.prompt):
            tokens.append(settings.prompt[len(tokens)])
            return
        tokens.append(token)
        if self._scored:
            self._score += step.log_probability(row, token)
        if reason := settings.finish_reason(token, len(tokens)):
            self.outputs = [Output(tokens[1:], self._score if self._scored else None, reason)]

    def settled(self) -> list[int]:
        return self.tokens[1:]


class Samples:
    """Independent samples of one source, a row each. They share its encoding and leave the batch together."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.outputs: list[Output] = []
        self._paths = [Path(request) for _ in range(request.settings.width)]
        self._random = random_stream(request)

    def plan(self, step: Step, first_row: int) -> None:
        step.require(Need.LOGITS)
        for row, path in enumerate(self._paths, first_row):
            if path.outputs:
                step.tokens.append(path.tokens[-1])
            else:
                path.plan(step, row)

    def advance(self, step: Step, first_row: int) -> None:
        options = self.request.settings.options
        for row, path in enumerate(self._paths, first_row):
            if not path.outputs:
                path.advance(step, row, draw(step.logits[row], options, self._random))
        if all(path.outputs for path in self._paths):
            outputs = [path.outputs[0] for path in self._paths]
            # Copies keep their scores, to be ranked once all have finished.
            self.outputs = outputs if self.request.settings.copies > 1 else ranked(outputs, options)

    def settled(self) -> list[int]:
        return self._paths[0].settled() if len(self._paths) == 1 else []


def ranked(samples: list[Output], options: GenerationOptions) -> list[Output]:
    """Best first, with their scores only if those were asked for."""
    best_first = sorted(samples, key=lambda sample: -(sample.score or 0))
    return best_first if options.output_scores else [sample._replace(score=None) for sample in best_first]

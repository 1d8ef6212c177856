"""Checks each decoding strategy and `score` on an engine, by recomputing the scores of their outputs.

A search may be given only some logits, and it forks, drops and rewinds the KV cache. The replay does neither.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import numpy as np

from seq2onnx.convert.reference import log_softmax
from seq2onnx.convert.tensor import Floats
from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.scheduler import Scheduler
from seq2onnx.runtime.decoding.scoring import score_targets
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.protocol import Engine
from seq2onnx.verify.cases import Cases
from seq2onnx.verify.limits import NEAR_TIES, SEARCH_TOLERANCES
from seq2onnx.verify.measures import judge_error
from seq2onnx.verify.replay import Generated, replay_error
from seq2onnx.verify.report import Finding
from seq2onnx.verify.steps import run_together
from seq2onnx.verify.subjects import StepGraphs

_BEAMS = {"num_beams": 3, "num_return_sequences": 3}
_SCORED = {"output_scores": True}
_SAMPLES = {"do_sample": True, "top_k": 8, "seed": 0, "num_return_sequences": 3, **_SCORED}
_PENALIZED = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "renormalize_logits": True}
_LOOKUP = {"prompt_lookup_num_tokens": 2, **_SCORED, **_PENALIZED}
_REPLAYED = 16  # outputs in one batch, whose logits are all held at once
_JOINING = 2  # requests admitted at a step, so that later ones join a running batch
# The searches that a GPU is compared with the CPU on, each with its number of sources and its options.
_COMPARED: dict[str, tuple[int, dict[str, Any]]] = {
    "greedy": (8, {}),
    "prompt lookup": (1, {"prompt_lookup_num_tokens": 2}),
    "beams": (8, {"num_beams": 4}),
    "penalized beams": (4, {"num_beams": 4, **_PENALIZED}),
    "diverse beams": (4, {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0}),
    "sampling": (8, {"do_sample": True, "seed": 0}),
}


def check_searches(graphs: StepGraphs, engine: Engine, cases: Cases) -> list[Finding]:
    """Run each decoding strategy on an engine, and check its outputs by recomputing their tokens' scores."""
    limit = (SEARCH_TOLERANCES if graphs.is_ours else NEAR_TIES)[graphs.precision]
    errors = _errors(engine, cases)
    return [judge_error(f"{search} against replay", errors[search], limit, "mean") for search in errors]


def compare_with_cpu(on_gpu: Engine, on_cpu: Engine, precision: str, cases: Cases) -> Iterator[Finding]:
    """Time each kind of search on both devices, and check the GPU's outputs against a replay on the CPU.

    Outputs that differ do not fail by themselves, because the devices may round a near tie differently.
    """
    for search, (count, options) in _COMPARED.items():
        found, gpu_speed = _Searches(on_gpu, cases).timed(count, options)
        expected, cpu_speed = _Searches(on_cpu, cases).timed(count, options)
        same = sum(one.tokens == other.tokens for one, other in zip(found, expected, strict=True))
        if "diversity_penalty" in options:  # a replay cannot know what the other groups took from a score
            found = [replace(output, score=None) for output in found]
        errors = list(map(replay_error, found, _replay(on_cpu, found)))
        finding = judge_error(f"{search} against the CPU", errors, NEAR_TIES[precision], "mean")
        speeds = f"{gpu_speed:,.0f} tokens/s, and {cpu_speed:,.0f} on the CPU"
        figures = {
            "exact_matches": same,
            "texts": count,
            "gpu_tokens_per_second": gpu_speed,
            "cpu_tokens_per_second": cpu_speed,
        }
        summary = f"{same} of {count} exact, {finding.summary}, {speeds}"
        yield replace(finding, summary=summary, figures=finding.figures | figures)


def _errors(engine: Engine, cases: Cases) -> dict[str, list[float]]:
    """Return how far each output's scores are from recomputed ones, by decoding strategy and for scoring."""
    searches = _Searches(engine, cases).outputs()
    errors: dict[str, list[float]] = {name: [] for name in (*searches, "scoring")}
    named = [(name, output) for name, outputs in searches.items() for output in outputs]
    scored = searches["greedy"] + searches["prompt lookup"]
    sources, targets = [each.source for each in scored], [each.tokens[1:] for each in scored]
    scores = dict(zip(map(id, scored), score_targets(engine, sources, targets, cases.prompt[0]), strict=True))
    for (name, output), logits in zip(named, _replay(engine, [each for _, each in named]), strict=True):
        errors[name].append(replay_error(output, logits))
        if found := scores.get(id(output)):
            expected = log_softmax(logits)[np.arange(len(logits)), output.tokens[1:]]
            relative = np.abs(expected - found) / np.maximum(1, -expected)
            errors["scoring"].append(float(relative[len(cases.prompt) - 1 :].mean()))
    return errors


def _replay(engine: Engine, outputs: list[Generated]) -> Iterator[Floats]:
    """Recompute and yield the logits at each position of generated outputs, a batch at a time."""
    while outputs:
        count = engine.open(1).room([len(each.source) for each in outputs[:_REPLAYED]])
        batch, outputs = outputs[:count], outputs[count:]
        yield from run_together(engine, [each.source for each in batch], [each.tokens[:-1] for each in batch])


class _Searches:
    """Runs a few short test requests with each decoding strategy, through the scheduler that users get."""

    def __init__(self, engine: Engine, cases: Cases) -> None:
        self._engine, self._cases = engine, cases

    def outputs(self) -> dict[str, list[Generated]]:
        """Run every decoding strategy, and return the outputs by the strategy's name."""
        sources, tokens, limits = self._cases.searched, self._cases.searched_tokens, self._engine.limits
        # Only a source that is decoded alone and without scores is sure to be screened.
        greedy = [self._run([self._request(source, tokens - 1)])[0] for source in sources]
        # A score would count a forced first token, which may be erratic, unless a prefix follows it.
        room = max(0, (limits.target_length or 5) - 3)
        prefix = greedy[0].tokens[2:3][:room] if len(self._cases.prompt) > 1 else []
        batched = self._varied(tokens, prefix, _SCORED, _PENALIZED)
        # An output that starts like its source is sure to be drafted from it.
        copied = [token for token in sources[0][: min(2, room)] if token < limits.target_vocabulary]
        return {
            "greedy": greedy,
            **({"batched greedy": self._run(batched)} if len(sources) > 1 else {}),
            "prompt lookup": self._run([self._request(sources[0], tokens - 1, copied, **_LOOKUP)]),
            "beams": self._run(self._varied(tokens, [], _BEAMS, _BEAMS | _PENALIZED)),
            "sampling": self._run(self._varied(tokens // 2, prefix, _SAMPLES, _SAMPLES | _BEAMS)),
        }

    def timed(self, count: int, options: dict[str, Any]) -> tuple[list[Generated], float]:
        """Run one search on a batch of `count` sources, and return its outputs and its tokens per second."""
        cases = self._cases
        tokens = cases.max_length - len(cases.prompt) + 1
        requests = [self._request(each, tokens, **options) for each in islice(cycle(cases.texts), count)]
        started = time.perf_counter()
        outputs = self._run(requests, count)
        return outputs, sum(len(each.tokens) - 1 for each in outputs) / (time.perf_counter() - started)

    def _varied(self, tokens: int, prefix: list[int], *variants: dict[str, Any]) -> list[Request]:
        """Build test requests that cover each source and option set. Half are one token shorter."""
        sources = self._cases.searched
        numbers = range(max(len(sources), len(variants)))
        return [
            self._request(source, tokens - (number + 1) % 2, prefix, **options)
            for number, source, options in zip(numbers, cycle(sources), cycle(variants))
        ]

    def _request(self, source: list[int], tokens: int, prefix: Sequence[int] = (), **options: Any) -> Request:
        # A shortlist is lossy by design, so its misses are counted apart.
        cases, limits = self._cases, replace(self._engine.limits, has_shortlist=False)
        start, *forced = cases.prompt
        chosen = GenerationOptions(
            decoder_start_token_id=start,
            forced_bos_token_id=forced[0] if forced else None,
            suppress_tokens=tuple(token for token in cases.stops if 0 <= token < limits.target_vocabulary),
            max_new_tokens=tokens + (0 if prefix else len(forced)),
            **options,
        )
        return Request(source, DecodingSettings(chosen, limits, prefix))

    def _run(self, requests: list[Request], joining: int = _JOINING) -> list[Generated]:
        scheduler, waiting = Scheduler(self._engine, requests[0].settings.beam_size), deque(requests)
        while waiting or scheduler:
            if waiting:
                scheduler.prefill(scheduler.take(waiting, joining))
            scheduler.step()
        start = self._cases.prompt[0]
        return [
            Generated(list(request.source), [start, *output.token_ids], output.score, request.settings)
            for request in requests
            for output in request.outputs or ()
        ]

"""Answers `POST /v1/score`, which is `Model.score` over HTTP."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from typing import ClassVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.types import Send

from seq2onnx.errors import Seq2OnnxError
from seq2onnx.results import TargetScore
from seq2onnx.runtime.batcher import is_bulk
from seq2onnx.runtime.notices import Notices
from seq2onnx.runtime.pairs import SCORE_OPTIONS, Pair, score_pairs, tokenize_pairs
from seq2onnx.server.config import ApiError, Config
from seq2onnx.server.metrics import Metrics
from seq2onnx.server.planning import Planner
from seq2onnx.server.replies import Json, finite, usage
from seq2onnx.server.responses import long_json_response
from seq2onnx.server.validation import Body, Inputs

_TOKENS_IN_A_TURN = 2048


class ScoreBody(Body):
    """Asks for the log-probability of each target, given its source."""

    option_of: ClassVar[Mapping[str, str]] = {name: name for name in SCORE_OPTIONS}

    sources: Inputs
    targets: Inputs


class Scores:
    """Answers `/v1/score` requests with the log-probability of each target, given its source.

    Requests take turns on a thread, a few pairs at a time. Bulk requests have a thread of their own.
    """

    def __init__(self, name: str, planner: Planner, config: Config, metrics: Metrics) -> None:
        self._name, self._planner, self._config, self._metrics = name, planner, config, metrics
        self._threads = {bulk: ThreadPoolExecutor(1, "seq2onnx-score") for bulk in (False, True)}

    async def answer(self, fields: Json, request: Request, send: Send) -> int:
        """Answer one scoring request, and return its HTTP status for the metrics."""
        pairs = await run_in_threadpool(self._plan, fields)
        thread = self._threads[is_bulk([pair.tokens for pair in pairs])]
        scores: dict[int, TargetScore] = {}
        for turn in _turns(pairs):
            work = thread.submit(score_pairs, self._planner.runner, [pairs[index] for index in turn])
            scores.update(zip(turn, await asyncio.wrap_future(work), strict=True))
            if await request.is_disconnected():
                raise ClientDisconnect
        tokens = sum(pair.tokens for pair in pairs)
        data = (_written(index, scores[index]) for index in range(len(pairs)))
        reply = {"object": "list", "model": self._name, "data": data, "usage": usage(tokens, 0)}
        if warnings := Notices(pair.notices for pair in pairs).messages():
            reply["warnings"] = warnings
        response = await long_json_response(reply)
        await response(request.scope, request.receive, send)
        self._metrics.input_tokens.inc(tokens)
        return 200

    def close(self) -> None:
        """Drop the work that is waiting, and wait for the scoring threads to end."""
        for thread in self._threads.values():
            thread.shutdown(cancel_futures=True)

    def _plan(self, fields: Json) -> list[Pair]:
        request, fields = ScoreBody.check(fields, self._config)
        sources, targets, planner = request.sources, request.targets, self._planner
        if len(sources) != len(targets) and 1 not in (len(sources), len(targets)):
            counts = f"There are {len(sources)} sources and {len(targets)} targets."
            raise ApiError(f"{counts} Send them in pairs, or send only one of either.", "targets")
        if unused := sorted(fields.keys() - set(SCORE_OPTIONS)):
            message = f"/v1/score does not use {unused[0][:100]}. It takes {', '.join(SCORE_OPTIONS)}."
            raise ApiError(message, unused[0][:100])
        given = request.convert(fields)
        count = max(len(sources), len(targets))
        try:
            options = planner.defaults.merge(given)
            planner.check_input_limit(options)
            ended = [planner.with_end_token(source, options) for source in sources]
            sources = [source for source, _ in ended]
            pairs = tokenize_pairs(planner.runner, sources, targets, options, given, single=count == 1)
        except Seq2OnnxError as error:
            raise ApiError.from_error(error, request.option_of) from None
        for pair, (_, notices) in zip(pairs, cycle(ended)):
            pair.notices.extend(notices)
        return pairs


def _turns(pairs: list[Pair]) -> Iterator[list[int]]:
    """Yield the indices of source-target pairs in small batches, longest first to reduce padding."""
    turn: list[int] = []
    tokens = 0
    for index in sorted(range(len(pairs)), key=lambda index: -len(pairs[index].source)):
        if turn and tokens + pairs[index].tokens > _TOKENS_IN_A_TURN:
            yield turn
            turn, tokens = [], 0
        turn.append(index)
        tokens += pairs[index].tokens
    yield turn


def _written(index: int, target: TargetScore) -> Json:
    return {
        "object": "score",
        "index": index,
        "score": finite(target.score),
        "token_ids": target.token_ids,
        "token_logprobs": list(map(finite, target.token_logprobs)),
    }

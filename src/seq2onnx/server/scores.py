"""Answers `POST /v1/score` and `/v1/classify`, which are `Model.score` and `Model.classify` over HTTP."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from typing import Annotated, ClassVar, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Send

from seq2onnx.errors import Seq2OnnxError
from seq2onnx.options.generation import SCORE_OPTIONS
from seq2onnx.results import TargetScore
from seq2onnx.runtime.batcher import is_bulk
from seq2onnx.runtime.classification import Classifier, Probabilities, classifier_for
from seq2onnx.runtime.inputs import all_usable
from seq2onnx.runtime.notices import Notices
from seq2onnx.runtime.pairs import Pair, Text, in_turns, score_pairs, tokenize_pairs
from seq2onnx.server.config import ApiError, Config
from seq2onnx.server.metrics import Metrics
from seq2onnx.server.planning import Planner
from seq2onnx.server.replies import Json, finite, usage
from seq2onnx.server.responses import long_json_response
from seq2onnx.server.threads import run_in_threadpool
from seq2onnx.server.validation import Body, Flag, Inputs, must_be, refuse_many_marks

_Item = TypeVar("_Item", Pair, Text)
_Result = TypeVar("_Result")


class ScoreBody(Body):
    """Asks for the log-probability of each target, given its source."""

    option_of: ClassVar[Mapping[str, str]] = {name: name for name in SCORE_OPTIONS}

    sources: Inputs
    targets: Inputs


class ClassifyBody(Body):
    """Asks for the probability of each label, for each text."""

    option_of: ClassVar[Mapping[str, str]] = ScoreBody.option_of

    texts: Inputs
    labels: Annotated[list[str] | None, must_be("a list of strings")] = None
    hypothesis_template: Annotated[str | None, must_be("a string")] = None
    multi_label: Flag = False


class Scores:
    """Answers `/v1/score` and `/v1/classify`, which run the model on given text and generate nothing.

    Requests take turns on a thread, a few pairs at a time. Bulk requests have a thread of their own.
    """

    def __init__(self, name: str, planner: Planner, config: Config, metrics: Metrics) -> None:
        self._name, self._planner, self._config, self._metrics = name, planner, config, metrics
        self._threads = {bulk: ThreadPoolExecutor(1, "seq2onnx-score") for bulk in (False, True)}

    async def answer(self, fields: Json, request: Request, send: Send) -> int:
        """Answer one scoring request, and return its HTTP status for the metrics."""
        pairs = await run_in_threadpool(self._plan, fields)
        return await self._reply(pairs, partial(score_pairs, self._planner.runner), _written, request, send)

    async def classify(self, fields: Json, request: Request, send: Send) -> int:
        """Answer one classification request, and return its HTTP status for the metrics."""
        classifier, texts = await run_in_threadpool(self._plan_labels, fields)
        return await self._reply(texts, classifier.run, _labelled, request, send)

    async def _reply(
        self,
        items: list[_Item],
        run: Callable[[list[_Item]], list[_Result]],
        write: Callable[[int, _Result], Json],
        request: Request,
        send: Send,
    ) -> int:
        """Run pairs or texts in turns, and send the JSON that `write` makes of each result."""
        thread = self._threads[is_bulk([item.tokens for item in items])]
        results: dict[int, _Result] = {}
        for turn in in_turns(items):
            work = thread.submit(run, [items[index] for index in turn])
            results.update(zip(turn, await asyncio.wrap_future(work), strict=True))
            if await request.is_disconnected():
                raise ClientDisconnect
        tokens = sum(item.tokens for item in items)
        data = (write(index, results[index]) for index in range(len(items)))
        reply = {"object": "list", "model": self._name, "data": data, "usage": usage(tokens, 0)}
        if warnings := Notices(item.notices for item in items).messages():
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
        given = _options(request, fields)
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

    def _plan_labels(self, fields: Json) -> tuple[Classifier, list[Text]]:
        request, fields = ClassifyBody.check(fields, self._config)
        texts, labels, planner = request.texts, request.labels, self._planner
        if (count := len(texts) * len(labels or ())) > (most := self._config.max_inputs):
            message = (
                f"There are {count:,} pairs of a text and a label, and this server takes {most:,} at once."
            )
            raise ApiError(f"{message} Send fewer texts.", "texts")
        refuse_many_marks([*(labels or ()), request.hypothesis_template], "labels")
        served, own = vars(planner.defaults), vars(planner.runner.defaults)
        flags = {name: served[name] for name in SCORE_OPTIONS if served[name] != own[name]}
        given = _options(request, fields)
        try:
            options = planner.defaults.merge(given)
            planner.check_input_limit(options)
            template, multi_label = request.hypothesis_template, request.multi_label
            classifier = classifier_for(planner.runner, labels, template, multi_label, **flags | given)
            ended = [planner.with_end_token(text, options)[0] for text in texts]
            return classifier, all_usable(classifier.tokenize(ended), single=len(texts) == 1)
        except Seq2OnnxError as error:
            raise ApiError.from_error(
                error, {name: name for name in (*SCORE_OPTIONS, *ClassifyBody.model_fields)}
            ) from None


def _options(request: Body, fields: Json) -> Json:
    """Validate a request's options, and refuse those that only generation uses."""
    if unused := sorted(fields.keys() - set(SCORE_OPTIONS)):
        message = f"This route does not use {unused[0][:100]}. It takes {', '.join(SCORE_OPTIONS)}."
        raise ApiError(message, unused[0][:100])
    return request.convert(fields)


def _labelled(index: int, result: Probabilities) -> Json:
    return {
        "object": "classification",
        "index": index,
        "labels": list(result),
        "scores": list(map(finite, result.values())),
    }


def _written(index: int, target: TargetScore) -> Json:
    return {
        "object": "score",
        "index": index,
        "score": finite(target.score),
        "token_ids": target.token_ids,
        "token_logprobs": list(map(finite, target.token_logprobs)),
    }

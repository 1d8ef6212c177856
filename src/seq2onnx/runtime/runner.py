"""The stages between an input and its result. Internal: `Model`, file jobs and the server build on it.

To run a known list, call `generate_each`. To drive batches yourself:

    settings = runner.settings({"num_beams": 4})    # raises OptionError
    job = runner.job(text, settings)                # raises InputError
    scheduler = runner.scheduler(settings.width)    # takes any requests of that width
    for request in job.requests:                    # several or none with split_sentences
        scheduler.add(request)                      # request.owner is the job
    while not job.finished:
        scheduler.step()                            # returns the requests that finished
    result = runner.result(job)

A runner may be used from any thread. A scheduler, and a `TextStream` of its jobs, belong to one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from seq2onnx.errors import InputError
from seq2onnx.options import GenerationOptions
from seq2onnx.results import Hypothesis, Result
from seq2onnx.runtime.decoding.greedy import ranked
from seq2onnx.runtime.decoding.pool import run_requests
from seq2onnx.runtime.decoding.request import Output, Request, Settings
from seq2onnx.runtime.decoding.scheduler import Scheduler
from seq2onnx.runtime.inputs import Reader
from seq2onnx.runtime.protocol import Engine

if TYPE_CHECKING:
    from seq2onnx.tokenizer import Tokenizer

Progress = Callable[[int, int], None]  # done, total

_TOKENIZED_AT_ONCE = 512


@dataclass(eq=False, slots=True)
class Job:
    """One input: a single request, or one for each of its sentences or of its many samples."""

    requests: list[Request] = field(default_factory=list)
    join: Callable[[list[str]], str] | None = None  # puts the sentences' outputs back into paragraphs

    @property
    def finished(self) -> bool:
        return all(request.outputs is not None for request in self.requests)

    @property
    def input_tokens(self) -> int:
        return sum(len(request.source) for request in self.requests if not request.copy)


class Runner:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, defaults: GenerationOptions) -> None:
        self.engine = engine
        self.tokenizer = tokenizer
        self.defaults = defaults

    def settings(self, overrides: Mapping[str, Any] | GenerationOptions) -> Settings:
        """A caller's options over the model's defaults, or complete options, checked against the model."""
        options = overrides if isinstance(overrides, GenerationOptions) else self.defaults.merge(overrides)
        if options.decoder_start_token_id is not None:
            start, first = self.tokenizer.target_start(
                options.tgt_lang, options.decoder_start_token_id, options.forced_bos_token_id
            )
            if (start, first) != (options.decoder_start_token_id, options.forced_bos_token_id):
                options = replace(options, decoder_start_token_id=start, forced_bos_token_id=first)
        prefix = self.tokenizer.encode_prefix(options.target_prefix) if options.target_prefix else []
        return Settings(options, self.engine.limits, prefix)

    def sources(self, options: GenerationOptions) -> Reader:
        limits, tokenizer = self.engine.limits, self.tokenizer
        return Reader(
            "input",
            lambda texts: tokenizer.encode(texts, options.src_lang, options.tgt_lang),
            tokenizer.truncate,
            limits.source_vocabulary,
            limits.source_length,
            options,
            options.prefix,
        )

    def job(self, item: object, settings: Settings) -> Job:
        job = next(self.jobs([item], settings))
        if isinstance(job, InputError):
            raise job
        return job

    def jobs(self, inputs: Sequence[object], settings: Settings) -> Iterator[Job | InputError]:
        """A job for each input, or what is wrong with that input."""
        reader = self.sources(settings.options)
        if settings.options.split_sentences:
            yield from (_document_job(item, reader, settings) for item in inputs)
            return
        for start in range(0, len(inputs), _TOKENIZED_AT_ONCE):
            for ids in reader.read(inputs[start : start + _TOKENIZED_AT_ONCE]):
                yield ids if isinstance(ids, InputError) else _job([ids], settings)

    def scheduler(self, width: int, workers: int = 1) -> Scheduler:
        return Scheduler(self.engine, width, workers)

    def run(self, jobs: Sequence[Job], progress: Progress | None = None) -> None:
        """Finish jobs of one width. Progress counts inputs or sentences, and comes from any thread."""
        requests = [request for job in jobs for request in job.requests]
        done = 0

        def count(_: Request) -> None:
            nonlocal done
            done += 1
            if progress:
                progress(done, len(requests))

        run_requests(self.engine, requests, count)

    def generate_each(
        self, inputs: Sequence[object], settings: Settings, progress: Progress | None = None
    ) -> list[Result | InputError]:
        """A result for each usable input, and an error in the place of each other one."""
        jobs = list(self.jobs(inputs, settings))
        self.run([job for job in jobs if isinstance(job, Job)], progress)
        return [self.result(job) if isinstance(job, Job) else job for job in jobs]

    def result(self, job: Job) -> Result:
        """The result of a finished job."""
        outputs = [output for request in job.requests for output in request.outputs or ()]
        if job.join is None and len(job.requests) > 1:
            outputs = ranked(outputs, job.requests[0].settings.options)
        hypotheses = [self._hypothesis(output) for output in outputs]
        if job.join is not None:
            hypotheses = [_joined(hypotheses, job.join)]
        best = hypotheses[0]
        return Result(best.text, best.token_ids, best.score, best.finish_reason, hypotheses)

    def _hypothesis(self, output: Output) -> Hypothesis:
        return Hypothesis(self.tokenizer.decode(output.token_ids), *output)


class TextStream:
    """A job's best output, piece by piece. A document split into sentences arrives whole."""

    def __init__(self, runner: Runner, job: Job) -> None:
        self._runner = runner
        self._job = job
        self._streamer = runner.tokenizer.streamer()
        self._seen = 0
        self._closed = False

    def read(self) -> str:
        """The text settled since the last call. Once the job has finished, all the rest."""
        job = self._job
        if self._closed:
            return ""
        self._closed = job.finished
        if job.join is not None:
            return self._runner.result(job).text if self._closed else ""
        tokens = job.requests[0].settled()[self._seen :]
        self._seen += len(tokens)
        text = "".join(map(self._streamer.push, tokens))
        return text + self._streamer.finish() if self._closed else text


def _job(sources: list[list[int]], settings: Settings, join: Callable[[list[str]], str] | None = None) -> Job:
    job = Job(join=join)
    job.requests = [Request(ids, settings, job, copy) for ids in sources for copy in range(settings.copies)]
    return job


def _document_job(item: object, reader: Reader, settings: Settings) -> Job | InputError:
    from seq2onnx.tokenizer.sentences import split_document

    if not isinstance(item, str):
        return InputError("split_sentences needs text. Pass a string, or turn the option off.")
    document = split_document(item, settings.options.src_lang)
    sources = []
    for number, ids in enumerate(reader.read(document.sentences), 1):
        if isinstance(ids, InputError):
            return InputError(f"Sentence {number}: {ids}")
        sources.append(ids)
    return _job(sources, settings, document.join)


def _joined(parts: list[Hypothesis], join: Callable[[list[str]], str]) -> Hypothesis:
    scores = [part.score for part in parts if part.score is not None]
    return Hypothesis(
        join([part.text for part in parts]),
        [token for part in parts for token in part.token_ids],
        sum(scores) if scores else None,
        "length" if any(part.finish_reason == "length" for part in parts) else "stop",
    )

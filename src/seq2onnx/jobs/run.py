"""Runs a file job: it reads a chunk of rows, generates, commits the results, and repeats."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from seq2onnx.errors import OptionError, notify
from seq2onnx.jobs.generating import Backend, Outcome
from seq2onnx.jobs.lines import open_input
from seq2onnx.jobs.output import AssembledFile, OutputFile, exclusive
from seq2onnx.jobs.reading import read_sheet
from seq2onnx.jobs.record import Identity, Tally
from seq2onnx.jobs.resuming import recorded_encoding, version_1_misread
from seq2onnx.jobs.rows import BINARY_FORMATS, Row, format_of
from seq2onnx.jobs.writing import ResultList, Writer, choose_writer
from seq2onnx.runtime.notices import Notices
from seq2onnx.runtime.runner import OnDone

# A chunk is what a kill can lose. It is several batches, so that few steps run half empty.
CHUNK_ROWS = 512
_CHUNK_TEXT = 100_000  # characters to generate from
_CHUNK_SIZE = 4_000_000  # characters in all fields
_FAILED_LINES_KEPT = 20


@dataclass(frozen=True)
class FileJob:
    """The files, columns and options that a user chose for a job."""

    input: Path
    output: Path
    column: str | None = None
    output_column: str | None = None
    encoding: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    resume: bool = False
    overwrite: bool = False
    quoting: str | None = None
    sheet: str | None = None

    def check(self) -> None:
        """Refuse combinations of flags that cannot work."""
        if self.resume and self.overwrite:
            raise OptionError("--resume continues a job and --overwrite starts it again. Pass only one.")
        with suppress(OSError):  # a file that is missing or out of reach is explained when it is opened
            if self.input.samefile(self.output):
                raise OptionError(f"{self.output} is the input. Choose another --output.")


@dataclass(frozen=True)
class Summary:
    """The counts and the time that are reported at the end of a job."""

    done: Tally  # the whole job; the rest describe this run
    resumed_rows: int
    tokens: int = 0
    seconds: float = 0.0


def run_job(
    job: FileJob,
    model_fingerprint: Callable[[], str],
    open_backend: Callable[[], AbstractContextManager[Backend]],
    progress: OnDone,
    report: Callable[[int, str], None],
) -> Summary:
    """Run or resume a file job, and return its summary.

    `report` is given each failed row's line and cause. Every refusal comes before the output is touched.
    """
    is_text = format_of(job.input) not in BINARY_FORMATS
    format_of(job.output)  # refuses a format that cannot be written
    if job.encoding and not is_text:
        raise OptionError(f"--encoding applies to text, and {job.input} is not text. Leave it out.")
    job.check()
    encoding = job.encoding or (recorded_encoding(job.output) if job.resume else None)
    file = open_input(job.input, encoding, is_text)
    sheet = read_sheet(file, job.column, job.quoting, job.sheet, format_of(job.output))
    result_name = job.output_column or "output"
    writer = choose_writer(format_of(job.output), file, sheet, result_name)
    reading = {"column": sheet.column, "output_column": result_name, "encoding": file.encoding}
    reading |= {name: value for name, value in (("quoting", job.quoting), ("sheet", job.sheet)) if value}
    last_line = sheet.last_row or file.line_count
    with exclusive(job.output):
        # A job from before there were formats read text.
        options = {name: value for name, value in job.options.items() if (name, value) != ("format", "text")}
        identity = Identity(file.sha256, model_fingerprint(), reading | options)
        if isinstance(writer, ResultList):
            output: OutputFile = AssembledFile(job.output, identity, writer.assemble)
        else:
            output = OutputFile(job.output, identity)
        if not job.overwrite:
            output.check_existing(job.resume)
        if output.done.finished:
            return Summary(output.done, output.done.rows)
        if output.resumed_version == 1 and version_1_misread(sheet, output.done.rows):
            notify(f"An earlier release may have misread rows of {job.input}, so the job starts from row 1.")
            output.start_again()
        resumed_rows, tokens = output.done.rows, 0
        with open_backend() as backend, Notices() as notices:
            output.begin(writer.header)
            started, chunks = time.perf_counter(), _chunks(islice(sheet.rows(), resumed_rows, None))
            for rows, outcomes in _generate(backend, chunks, lambda line: progress(line, last_line)):
                output.commit(_write(rows, outcomes, writer, output.done, report))
                tokens += sum(outcome.tokens for outcome in outcomes)
                notices.add(outcome.notices for outcome in outcomes)
                notices.warn(finished=False)
            output.finish()
            return Summary(output.done, resumed_rows, tokens, time.perf_counter() - started)


def _chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Group rows into chunks. The cuts depend on the rows alone, so a resumed job forms the same batches."""
    chunk: list[Row] = []
    text = size = 0
    for row in rows:
        chunk.append(row)
        text += len(row.text)
        size += len(row.json or "") + sum(map(len, row.cells))
        if len(chunk) == CHUNK_ROWS or text >= _CHUNK_TEXT or size >= _CHUNK_SIZE:
            yield chunk
            chunk, text, size = [], 0, 0
    if chunk:
        yield chunk


def _generate(
    backend: Backend, chunks: Iterator[list[Row]], reach_line: Callable[[int], None]
) -> Iterator[tuple[list[Row], list[Outcome]]]:
    """Generate for each chunk of rows, locally or on Ray, and yield it with each row's output or error."""
    sent: deque[list[Row]] = deque()

    def texts() -> Iterator[list[str]]:
        for chunk in chunks:
            sent.append(chunk)
            yield ["" if row.problem else row.text for row in chunk]

    def within_chunk(done: int, total: int) -> None:
        reach_line(sent[0][(len(sent[0]) - 1) * done // total].line)

    for outcomes in backend(texts(), within_chunk):
        within_chunk(1, 1)
        yield sent.popleft(), outcomes


def _write(
    rows: list[Row], outcomes: list[Outcome], writer: Writer, done: Tally, report: Callable[[int, str], None]
) -> str:
    """Return a chunk's rows and results as text for the output, and count them in `done`."""
    lines = []
    for row, outcome in zip(rows, outcomes, strict=True):
        if problem := row.problem or outcome.error or writer.refusal(outcome.text or ""):
            report(row.line, problem)
            done.failed_rows += 1
            if len(done.first_failed_lines) < _FAILED_LINES_KEPT:
                done.first_failed_lines.append(row.line)
        done.cut_rows += outcome.finish_reason == "length"
        lines.append(writer.row(row, None if problem else outcome.text))
    done.rows += len(rows)
    return "".join(lines)

"""Implements `seq2onnx generate --input FILE --output FILE`, with its flags and its summary."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from seq2onnx.cli.flags import flag
from seq2onnx.cli.terminal import ProgressBars, flag_for, say, warn, with_flags
from seq2onnx.errors import InputError, OptionError

if TYPE_CHECKING:
    from seq2onnx.jobs.generating import Backend
    from seq2onnx.jobs.run import FileJob, Summary
    from seq2onnx.loading.api import ModelChoice


_file = partial(flag, panel="Files")
Column = Annotated[str | None, _file("NAME", "The column that holds the inputs.")]
Quoting = Annotated[str | None, _file("csv|none", "Whether quotes are CSV's. Default: detect it.")]
SheetName = Annotated[str | None, _file("NAME", "The sheet, if several hold the column.")]


@dataclass(frozen=True)
class FileFlags:
    """The flags that describe a file job."""

    input: Annotated[Path | None, _file("FILE", "A table, a text file, or a document such as .md.")] = None
    output: Annotated[Path | None, _file("FILE", "The results, in the format of this extension.")] = None
    column: Column = None
    output_column: Annotated[str | None, _file("NAME", "The new column. Default: output.")] = None
    quoting: Quoting = None
    sheet: SheetName = None
    resume: Annotated[bool, _file(None, "Continue a job that was stopped.", "--resume")] = False
    overwrite: Annotated[bool, _file(None, "Replace an existing output.", "--overwrite")] = False


Encoding = Annotated[str | None, _file("NAME", "The input's encoding. Default: detect it.")]
RayAddress = Annotated[str | None, _file("ADDRESS", "Run on this Ray cluster: HOST:PORT or auto.")]
RayWorkers = Annotated[int | None, _file("N", "Copies of the model. Default: as many as fit.", min=1)]


def refuse_flags(reason: str, **flags: object) -> None:
    """Raise an error with `reason` if any of these flags is set. Capitals name a positional argument."""
    for name, value in flags.items():
        if value:
            raise OptionError(f"{name if name.isupper() else flag_for(name)} {reason}.")


def generate_file(job: "FileJob", model: "ModelChoice", ray: str | None, ray_workers: int | None) -> None:
    """Run a file job here or on a Ray cluster, and report its progress and its outcome."""
    from seq2onnx.jobs.generating import local_backend
    from seq2onnx.jobs.run import run_job

    # Arrow's own allocator keeps what it frees, so a Parquet job's memory would grow with the file.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if ray is None:
        refuse_flags("needs a cluster. Pass --ray ADDRESS too", ray_workers=ray_workers)

    def open_backend() -> AbstractContextManager["Backend"]:
        if ray is None:
            return nullcontext(local_backend(model.load(progress), job.options))
        from seq2onnx.jobs.cluster import open_cluster

        return open_cluster(ray, ray_workers, model, job.options)

    try:
        with ProgressBars() as progress:
            summary = run_job(
                job,
                model.fingerprint,
                open_backend,
                lambda done, total: progress("Generating", done, total),
                lambda line, problem: say(f"{job.input}, {_unit(job)} {line}: {with_flags(problem)}"),
            )
    except KeyboardInterrupt:
        say("Stopped. To go on, run the command again with --resume.")
        raise
    _summarize(summary, job)


def translate_document(job: "FileJob", kind: str, model: "ModelChoice") -> None:
    """Run the job of a document of this kind, and report its progress and its outcome."""
    from seq2onnx.jobs.documents import run_document_job

    with ProgressBars() as progress:
        load = partial(model.load, progress)
        total, failures = run_document_job(job, kind, load, partial(progress, "Translating"))
    for failure in failures:
        say(with_flags(failure))
    say(f"Wrote {job.output}, with {total - len(failures):,} of its {total:,} segments translated.")
    if failures:
        raise InputError(f"{len(failures):,} of {total:,} segments failed, and stay in the source language.")


def _unit(job: "FileJob") -> str:
    from seq2onnx.jobs.rows import BINARY_FORMATS, format_of

    return "row" if format_of(job.input) in BINARY_FORMATS else "line"


def _summarize(summary: "Summary", job: "FileJob") -> None:
    done = summary.done
    rows = f"{done.rows:,} row{'' if done.rows == 1 else 's'}"
    cut = "" if "labels" in job.options else f", {done.cut_rows:,} cut at the length limit"
    if summary.seconds:
        earlier = f" ({summary.resumed_rows:,} from an earlier run)" if summary.resumed_rows else ""
        speed = f"in {summary.seconds:.1f} s, {summary.tokens / summary.seconds:,.0f} tokens per second"
        say(f"Wrote {rows}{earlier} to {job.output} {speed}{cut}.")
    else:
        say(f"{job.output} is already finished: {rows}{cut}.")
    if done.cut_rows:
        warn("Raise --max-new-tokens to get the rest of the outputs that were cut.")
    if done.failed_rows:
        lines = ", ".join(map(str, done.first_failed_lines))
        lines += ", ..." if done.failed_rows > len(done.first_failed_lines) else ""
        raise InputError(
            f"{done.failed_rows:,} of {rows} failed and got no result ({_unit(job)} {lines} of {job.input}). "
            "The others are done."
        )

"""Runs a file job whose input is a document, which is translated whole and written in its own format."""

from collections.abc import Callable

from seq2onnx.documents.files import check_size, in_file, kind_of, read_file
from seq2onnx.errors import InputError, OptionError, notify
from seq2onnx.jobs.lines import reading
from seq2onnx.jobs.output import exclusive, record_of, write_whole
from seq2onnx.jobs.rows import is_table
from seq2onnx.jobs.run import FileJob
from seq2onnx.model import Model
from seq2onnx.options.kinds import FORMATS
from seq2onnx.options.tasks import language_pair
from seq2onnx.runtime.runner import OnDone


def document_kind(job: FileJob) -> str | None:
    """Return the kind of document that a job translates, or None if it goes row by row."""
    kind, named = kind_of(job.input), job.options.get("format")
    has_rows = job.column is not None or is_table(job.input) or is_table(job.output)
    if has_rows or named == "text" or (job.resume and record_of(job.output)):
        return None
    if named and kind in (None, *FORMATS):
        return str(named)
    if named and (kind, named) != ("json", "icu"):
        raise OptionError(f"The extension of {job.input} gives its format. Leave out --format {named}.")
    if kind in (None, "text"):
        return None
    if kind == kind_of(job.output):
        return kind
    if kind not in ("json", "docx"):  # these are refused
        notify(f"{job.input} is read line by line. To keep its markup, give --output the same extension.")
    return None


def run_document_job(
    job: FileJob, kind: str, load_model: Callable[[], Model], progress: OnDone
) -> tuple[int, list[InputError]]:
    """Translate a document. Return how many segments had words, and the errors of those that failed."""
    job.check()
    options = {name: value for name, value in job.options.items() if name != "format"}
    language = options.get("tgt_lang") or language_pair(options.get("task") or "").get("tgt_lang")
    with reading(job.input) as file:
        check_size(job.input, job.input.stat().st_size)
        document = read_file(str(job.input), file.read(), language, kind=kind, encoding=job.encoding)
    with exclusive(job.output):
        if job.output.exists() and not (job.overwrite or job.resume):
            raise InputError(f"{job.output} exists. Pass --overwrite to replace it.")
        runner = load_model().runner
        if not runner.tokenizer.languages.names_target:
            options.pop("tgt_lang", None)  # the model has no codes, so it was only for the document
        translations, failures = runner.translate(document, runner.settings(options), progress)
        write_whole(job.output, document.write(translations))
    return len(translations) + len(failures), [in_file(job.input, failure) for failure in failures]

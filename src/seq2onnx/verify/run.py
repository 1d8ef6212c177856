"""A whole verification."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from seq2onnx.convert import samples
from seq2onnx.errors import FolderError, OptionError, Seq2OnnxError
from seq2onnx.formats.manifest import MANIFEST_NAME, Manifest
from seq2onnx.formats.trimming import TRIMMING_NAME, Trimming
from seq2onnx.runtime.cores import usable_cores
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.single_file import SingleFileLocation
from seq2onnx.sources.hub import Source, locate
from seq2onnx.sources.location import Location, find_location
from seq2onnx.verify.cases import Cases, make_cases
from seq2onnx.verify.files import check_hashes
from seq2onnx.verify.measures import Matches, Reference
from seq2onnx.verify.references import open_reference
from seq2onnx.verify.report import CheckResult, Report
from seq2onnx.verify.searches import check_searches
from seq2onnx.verify.sidecars import SourceSidecars, check_generation, check_tokenizer
from seq2onnx.verify.single_file import LoopRunner, check_loop
from seq2onnx.verify.standalone import check_standalone
from seq2onnx.verify.steps import StepChecks, run_uncached
from seq2onnx.verify.subjects import StepGraphs, Subject, foreign_export, our_export
from seq2onnx.verify.text_model import check_text_model
from seq2onnx.verify.trimming import trim_reference

_NO_SOURCE = "Not compared with the source: add --against CHECKPOINT to prove the weights too."


def verify(
    model: str | Path,
    against: str | Path | None = None,
    *,
    texts: list[str] | None = None,
    new_tokens: int = 32,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    tokenizer: str | Path | None = None,
    threads: int | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Report:
    """A fault in the export is a failed finding. A bad argument raises."""
    location, threads = find_location(model), threads or usable_cores()
    if file := SingleFileLocation.at(location):
        return _verify_standalone(file, against, revision, tokenizer, texts, new_tokens, threads)
    findings: list[CheckResult] = []
    subject: Subject | None = None
    if location.kind == "foreign":
        subject = foreign_export(location, tokenizer, threads)
        findings += [CheckResult("files", "readable", False, fault) for fault in subject.faults]
    else:
        folder, manifest = _fetch(location, tokenizer)
        findings.append(check_hashes(folder, manifest))
        with _recording(findings, "files", "settings and tokenizer"):
            subject = our_export(folder, manifest, threads)
        if against == manifest.source and not Path(manifest.source).exists():
            revision = revision or manifest.revision
    if subject is None:
        return Report(location.label, "self", ["No graph was run."], findings)

    cases = make_cases(subject, texts, new_tokens)
    source, notes = None, []
    if against is not None:
        checkpoint = locate(against, revision).select(subfolder, variant)
        if source := _source(checkpoint, subject.limits.target_vocabulary, subject.trimming, findings):
            notes = _check_sidecars(SourceSidecars(checkpoint), source, subject, texts, findings)
    reference = source
    for done, graphs in enumerate(subject.graphs):
        if progress:
            progress("Verifying", done, len(subject.graphs))
        reference = _check_graphs(graphs, subject, cases, reference, findings, texts)
    notes = [source.note if source else _NO_SOURCE, *notes, *subject.notes]
    return Report(location.label, source.kind if source else "self", notes, findings)


def _verify_standalone(
    file: SingleFileLocation,
    against: str | Path | None,
    revision: str | None,
    tokenizer: str | Path | None,
    texts: list[str] | None,
    new_tokens: int,
    threads: int,
) -> Report:
    record, findings = file.record, list[CheckResult]()
    is_own_source = against == record.source and not Path(record.source).exists()
    source = (
        None if against is None else locate(against, revision or (record.revision if is_own_source else None))
    )
    trimming = None
    if file.manifest and TRIMMING_NAME in file.manifest.files:
        trimming = Trimming.read(file.location.source.fetch(TRIMMING_NAME).parent)
    reference = _source(source, record.shapes.target_vocabulary, trimming, findings) if source else None
    supplier = locate(tokenizer) if tokenizer else source if reference and not file.manifest else None
    vocabulary = file.tokenizer(supplier)
    with _recording(findings, f"{record.precision} {file.name}", "runs"):
        findings += check_standalone(file, SessionSettings(threads), vocabulary, reference, texts, new_tokens)
    notes = [reference.note if reference else _NO_SOURCE]
    if vocabulary is None:
        notes.append("Its tokenizer was compared with no other: add --against CHECKPOINT or --tokenizer.")
    return Report(file.location.label, reference.kind if reference else "self", notes, findings)


def _fetch(location: Location, tokenizer: str | Path | None) -> tuple[Path, Manifest]:
    source, present = location.source, set(location.source.files())
    if location.kind != "export":
        raise FolderError(
            f"{source.name} holds no export. Name the exported folder, and its checkpoint after --against."
        )
    if tokenizer is not None:
        raise OptionError(f"{source.name} has its own tokenizer. Leave out the tokenizer.")
    manifest = source.manifest()
    return source.fetch_folder([MANIFEST_NAME, *(n for n in manifest.files if n in present)]), manifest


def _source(
    source: Source, own: int, trimming: Trimming | None, findings: list[CheckResult]
) -> Reference | None:
    """None for a model so different that it cannot be compared."""
    reference = open_reference(source)
    if trimming:
        reference = trim_reference(reference, trimming)
    if reference.vocabulary == own:
        return reference
    summary = (
        f"{source.name} has {reference.vocabulary:,} tokens and the export has {own:,}, "
        "so it is not the export's source, or the export is trimmed and has lost its trimming.json."
    )
    findings.append(CheckResult("source", "vocabulary", False, summary))
    return None


def _check_sidecars(
    sidecars: SourceSidecars,
    reference: Reference,
    subject: Subject,
    texts: list[str] | None,
    findings: list[CheckResult],
) -> list[str]:
    """Notes on what could not be compared."""
    notes = []
    with _recording(findings, "source", "tokenizer"):
        if sidecars.tokenizer is None:
            notes.append(f"{sidecars.source.name} has no tokenizer, so the export's is not compared.")
        else:
            findings.append(check_tokenizer(sidecars, subject, texts, reference.kind == "transformers"))
    with _recording(findings, "source", "generation settings"):
        findings.append(check_generation(sidecars, subject))
    return notes


def _check_graphs(
    graphs: StepGraphs,
    subject: Subject,
    cases: Cases,
    reference: Reference | None,
    findings: list[CheckResult],
    texts: list[str] | None,
) -> Reference | None:
    """The reference for the next graphs. Without a source, that is the first of them to run."""
    with _recording(findings, graphs.name, "runs"):
        engine = graphs.open()
        findings += StepChecks(graphs, engine, cases, reference, subject.tokenizer).run()
        with _recording(findings, graphs.name, "searches"):
            findings += check_searches(graphs, engine, cases)
        if reference is None:
            vocabulary = subject.limits.target_vocabulary
            reference = Reference("self", graphs.name, "", vocabulary, partial(run_uncached, engine))
        if graphs.single_file:
            name = f"{graphs.precision} {graphs.single_file[0].name}"
            with _recording(findings, name, "runs"):
                matches = Matches(subject.tokenizer, graphs.precision)
                runner = LoopRunner(*graphs.single_file, subject.tokenizer, subject.defaults, subject.limits)
                findings += check_loop(name, runner, engine, cases, reference, matches)
        if graphs.text_model:
            with _recording(findings, f"{graphs.precision} {graphs.text_model[0].name}", "runs"):
                texts = texts or [source for source, _ in samples.CHECK]
                findings += check_text_model(
                    *graphs.text_model, subject.tokenizer, engine, graphs.precision, texts
                )
    return reference


@contextmanager
def _recording(findings: list[CheckResult], subject: str, check: str) -> Iterator[None]:
    """Damaged files fail in many ways, and the rest of the folder is still worth checking."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base
        cause = "" if isinstance(error, Seq2OnnxError) else f"{type(error).__name__}: "
        findings.append(CheckResult(subject, check, False, cause + " ".join(str(error).split())))

"""Finds the files of an export that are unreadable, missing, or unlike the hashes in its manifest."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from seq2onnx.doctor.mending import export_again
from seq2onnx.errors import FolderError
from seq2onnx.formats.manifest import FileRecord, Manifest, faulty_files
from seq2onnx.loading.exported import check_files, fetch_export
from seq2onnx.runtime.foreign.data_files import data_names
from seq2onnx.verify.report import Effect, Finding, Report, Runtime, everywhere
from seq2onnx.verify.subjects import Subject

DAMAGED = "damaged-export"
# People edit these on purpose, and so do the mending commands.
_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json")


def check_storage(subject: Subject) -> Iterator[Finding]:
    """Report the graphs that cannot be read, and those whose external data is missing or cut short."""
    used = {graph.name for graph in subject.plan.graphs} if subject.plan else None

    def effects(name: str) -> dict[Runtime, Effect]:
        return everywhere(Effect.FAILS if used is None or name in used else Effect.UNRELIABLE)

    for name, error in subject.found.unreadable.items():
        if subject.location.file in (None, name) or not (subject.plan or subject.found.is_conclusive()):
            yield Finding("unreadable", str(error), effects(name))
    for graph in subject.graphs:
        try:
            data_names(subject.location, graph)
        except FolderError as error:
            yield Finding("external-data", str(error), effects(graph.name), export_again(subject))


def check_manifest(subject: Subject) -> Iterator[Finding]:
    """Report each precision of a local seq2onnx export that `load` would refuse as damaged."""
    if subject.manifest and subject.location.source.is_local:
        for precision in [subject.precision] if subject.precision else subject.manifest.precisions:
            try:
                check_files(Path(subject.location.source.name), precision)
            except FolderError as error:
                mend = export_again(subject, precision=precision)
                yield Finding(DAMAGED, str(error), {Runtime.SEQ2ONNX: Effect.FAILS}, mend)


def check_hashes(subject: Subject, report: Report, downloads: bool) -> None:
    """Add to a report the files that differ from the manifest's hashes, unless it names them already.

    An export on the Hub is hashed only if `downloads` allows it to be fetched.
    """
    manifest, source = subject.manifest, subject.location.source
    if manifest is None:
        return
    records = _examined_files(manifest, subject.precision)
    if source.is_local:
        folder = Path(source.name)
    elif downloads and not report.findings:
        folder = fetch_export(source, subject.precision)
        present = {name: record for name, record in records.items() if (folder / name).is_file()}
        if len(present) < len(records):
            report.notes.append("Only the files that were downloaded had their hashes checked.")
        records = present
    else:
        report.notes.append("The weights were not downloaded to check their hashes.")
        return
    reported = " ".join(f" {finding.summary}" for finding in report.findings if finding.check == DAMAGED)
    unreported = {name: record for name, record in records.items() if f" {name} " not in reported}
    faults = faulty_files(folder, unreported)
    edited = [name for name in _SETTINGS if name in faults and (folder / name).is_file()]
    if damaged := [fault for name, fault in faults.items() if name not in edited]:
        cause = f"Some files do not match the manifest's hashes: {'; '.join(damaged)}."
        report.findings.append(Finding(DAMAGED, cause, everywhere(Effect.UNRELIABLE), export_again(subject)))
    if edited:
        cause = f"Edited since the export, so the output may not be the checkpoint's: {', '.join(edited)}."
        report.findings.append(Finding("edited-settings", cause, everywhere(Effect.CAVEAT)))


def _examined_files(manifest: Manifest, precision: str | None) -> dict[str, FileRecord]:
    """Return the manifest's entries for the files to hash, leaving out those of other precisions."""
    others = [graphs for name, graphs in manifest.precisions.items() if precision not in (None, name)]
    files = [(each.encoder, each.decoder, each.single_file, each.shortlist) for each in others]
    stems = tuple(stem for names in files for stem in names if stem)
    return {name: record for name, record in manifest.files.items() if not name.startswith(stems)}

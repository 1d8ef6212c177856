"""The files of one of our exports against the hashes in its manifest."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from seq2onnx.doctor.case import Case
from seq2onnx.doctor.mending import export_again
from seq2onnx.doctor.report import Effect, Finding, everywhere
from seq2onnx.formats.manifest import Manifest
from seq2onnx.loading.exported import fetch_export
from seq2onnx.verify.files import faulty_files

DAMAGED = "damaged-export"
# People edit these on purpose, and so do the mending commands.
_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json")


def check_hashes(case: Case, known: list[Finding], downloads: bool, skipped: list[str]) -> Iterator[Finding]:
    """Files that the `known` findings name are not reported again."""
    manifest, source = case.manifest, case.location.source
    if manifest is None:
        return
    records = {name: record for name, record in manifest.files.items() if _is_examined(name, case, manifest)}
    if source.is_local:
        folder = Path(source.name)
    elif downloads and not known:
        folder = fetch_export(source, case.precision)
        present = {name: record for name, record in records.items() if (folder / name).is_file()}
        if len(present) < len(records):
            skipped.append("Only the files that were downloaded had their hashes checked.")
        records = present
    else:
        skipped.append("The weights were not downloaded to check their hashes.")
        return
    named = " ".join(f" {finding.cause}" for finding in known if finding.code == DAMAGED)
    faults = {
        name: fault for name, fault in faulty_files(folder, records).items() if f" {name} " not in named
    }
    edited = [name for name in _SETTINGS if name in faults and (folder / name).is_file()]
    if damaged := [fault for name, fault in faults.items() if name not in edited]:
        cause = f"Some files do not match the manifest's hashes: {'; '.join(damaged)}."
        yield Finding(DAMAGED, cause, everywhere(Effect.UNRELIABLE), export_again(case))
    if edited:
        cause = f"Edited since the export, so the output may not be the checkpoint's: {', '.join(edited)}."
        yield Finding("edited-settings", cause, everywhere(Effect.CAVEAT), None)


def _is_examined(name: str, case: Case, manifest: Manifest) -> bool:
    """Naming a precision leaves out the graphs and the weights of the others."""
    others = [graphs for precision, graphs in manifest.precisions.items() if precision != case.precision]
    stems = [stem for each in others for stem in (each.encoder, each.decoder, each.single_file) if stem]
    return case.precision is None or not name.startswith(tuple(stems))

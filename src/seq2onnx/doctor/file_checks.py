"""Finds the files of an export that are unreadable, missing, incomplete, or unlike its manifest's hashes."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from seq2onnx.doctor.mending import export_again, save_from_checkpoint, set_keys
from seq2onnx.errors import FolderError, Seq2OnnxError
from seq2onnx.formats.families import family_of
from seq2onnx.formats.manifest import FileRecord, Manifest, faulty_files
from seq2onnx.loading.exported import check_files, fetch_export
from seq2onnx.runtime.foreign.sidecars import CONFIG, GENERATION_CONFIG, Sidecars, data_names
from seq2onnx.tokenizer.config import FILE_NAMES, has_vocabulary
from seq2onnx.verify.report import Effect, Finding, Report, Runtime, everywhere, in_libraries
from seq2onnx.verify.subjects import Subject

DAMAGED = "damaged-export"
# People edit these on purpose, and so do the mending commands.
_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json")

_SUPPLY = "seq2onnx can take it from the checkpoint instead, with --tokenizer."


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


def check_settings(subject: Subject) -> Iterator[Finding]:
    """Report a config or a tokenizer that is missing or unreadable, and the keys that a config lacks."""
    # Bare ONNX Runtime reads none of these files.
    effects = in_libraries(Effect.FAILS)
    effects[Runtime.SEQ2ONNX] = Effect.CAVEAT if subject.supplier else Effect.FAILS
    for name, loader, content in (
        (CONFIG, "AutoConfig", subject.config),
        (GENERATION_CONFIG, "GenerationConfig", subject.generation_config),
    ):
        if content is None and subject.sidecars.own([name]):
            broken, mend = effects | {Runtime.SEQ2ONNX: Effect.FAILS}, save_from_checkpoint(subject, loader)
            yield Finding("bad-config", f"{name} is not a JSON object.", broken, mend)
            return
    if subject.config is None:
        cause = f"There is no {CONFIG}. {_SUPPLY}"
        yield Finding("no-config", cause, effects, save_from_checkpoint(subject, "AutoConfig"))
    else:
        yield from _check_keys(subject)
    if fault := _tokenizer_fault(subject):
        yield Finding("no-tokenizer", fault, effects, save_from_checkpoint(subject, "AutoTokenizer"))


def _tokenizer_fault(subject: Subject) -> str | None:
    try:
        if not has_vocabulary(subject.sidecars.own(FILE_NAMES), subject.config or {}):
            return f"There is no tokenizer. {_SUPPLY}"
        if subject.config is not None:
            Sidecars(subject.location, subject.sidecars.graph).tokenizer()
    except Seq2OnnxError as error:
        return str(error)
    return None


def _check_keys(subject: Subject) -> Iterator[Finding]:
    """Report a config that lacks its model type, or the ids of its start and end tokens."""
    config = subject.config or {}
    if not config.get("model_type"):
        cause = f"{CONFIG} lacks `model_type`, by which Optimum and transformers.js choose the model's class."
        mend = save_from_checkpoint(subject, "AutoConfig")
        yield Finding("config-keys", cause, in_libraries(Effect.FAILS), mend)
    settings = [*config.items(), *(subject.generation_config or {}).items()]
    stated = {key for key, value in settings if value is not None}
    if "bos_token_id" in stated:  # every runtime falls back on it
        stated.add("decoder_start_token_id")
    if missing := [key for key in ("decoder_start_token_id", "eos_token_id") if key not in stated]:
        has_start = "decoder_start_token_id" in stated
        effects = dict.fromkeys((Runtime.SEQ2ONNX, Runtime.TRANSFORMERS_JS), Effect.WRONG_TEXT)
        if not has_start:
            effects = dict.fromkeys((*effects, Runtime.OPTIMUM), Effect.FAILS)
        mend, family = save_from_checkpoint(subject, "GenerationConfig"), family_of(config)
        if family and family.has_usual_ids:
            name = CONFIG if subject.generation_config is None else GENERATION_CONFIG
            mend = set_keys(subject, {key: family.token_ids[key] for key in missing}, name)
        keys, stage = " or ".join(f"`{key}`" for key in missing), "end" if has_start else "start"
        cause = f"Neither {CONFIG} nor {GENERATION_CONFIG} gives {keys}, so generation cannot {stage}."
        yield Finding("config-keys", cause, effects, mend)

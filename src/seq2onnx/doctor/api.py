"""Running every check on one path."""

from __future__ import annotations

import math
from pathlib import Path

from seq2onnx.doctor.case import Case, gather
from seq2onnx.doctor.graph_checks import check_graphs, check_manifest, check_storage, explain_no_plan
from seq2onnx.doctor.hashes import DAMAGED, check_hashes
from seq2onnx.doctor.mending import export_again
from seq2onnx.doctor.optimum import check_optimum, is_made_for_optimum
from seq2onnx.doctor.report import Diagnosis, Effect, FileSummary, Finding, Runtime, Sample, everywhere
from seq2onnx.doctor.saturation import check_saturation, int8_matrices
from seq2onnx.doctor.settings_checks import check_settings
from seq2onnx.doctor.single_file import diagnose_standalone
from seq2onnx.doctor.transformers_js import check_transformers_js, is_made_for_transformers_js
from seq2onnx.doctor.trial import Trial
from seq2onnx.errors import FolderError, OptionError, TokenizerError
from seq2onnx.formats.manifest import parse_precision
from seq2onnx.runtime.foreign.data_files import fetch_whole
from seq2onnx.runtime.foreign.graphs import Graph
from seq2onnx.runtime.single_file import SingleFileLocation
from seq2onnx.sources.hub import locate
from seq2onnx.sources.location import find_location

# Above this, the weights are loaded only on request.
LARGE_BYTES = 2 * 10**9


def diagnose(
    path: str | Path,
    precision: str | None = None,
    *,
    revision: str | None = None,
    tokenizer: str | None = None,
    checkpoint: str | None = None,
    generate: bool | None = None,
    trial: Trial | None = None,
) -> Diagnosis:
    """`checkpoint` is named in the mending commands. By default, only small models `generate`."""
    precision = None if precision is None else parse_precision(precision)
    supplier = tokenizer or checkpoint
    location, supplied = find_location(path, revision), locate(supplier) if supplier else None
    if (file := SingleFileLocation.at(location)) and precision in (None, file.record.precision):
        most_bytes = LARGE_BYTES if generate is None else math.inf if generate else 0
        return diagnose_standalone(file, supplied, checkpoint, most_bytes, trial or Trial())
    case = gather(location, precision, supplied, checkpoint)
    nothing_to_examine = not (case.manifest or case.found.graphs or case.found.unreadable)
    if case.plan is None and (nothing_to_examine or case.found.plans()):
        raise case.found.why_none(precision)
    findings, skipped = [*check_storage(case), *check_manifest(case)], list[str]()
    sample = None
    if plan := case.plan:
        size = sum(graph.outline.total_bytes for graph in plan.graphs)
        loads = size <= LARGE_BYTES if generate is None else generate
        findings += list(check_hashes(case, findings, loads, skipped))
        is_intact = all(max(finding.effects.values()) is Effect.CAVEAT for finding in findings)
        findings += [*check_graphs(case, plan), *check_settings(case)]
        findings += [*check_optimum(case, plan), *check_transformers_js(case, plan)]
        if is_intact:
            findings += check_saturation(case, _scannable(case, loads, skipped))
        if loads:
            sample = _try_out(case, trial or Trial(), findings, skipped)
        elif generate is None:
            skipped.append(f"No text was generated, as that loads {size / 1e9:.1f} GB. Ask with --generate.")
    else:
        findings += explain_no_plan(case)
    files = [FileSummary(g.name, g.role.value, g.precision, g.outline.total_bytes) for g in case.graphs]
    return Diagnosis(case.location.label, _kind(case), files, _made_for(case), findings, sample, skipped)


def _scannable(case: Case, downloads: bool, skipped: list[str]) -> list[Graph]:
    """The graphs with int8 matrices that are on this machine, or are about to be."""
    graphs = []
    for graph in filter(lambda graph: int8_matrices(graph.outline), case.graphs):
        if graph.outline.data_files and not case.location.source.is_local:
            if not (downloads and case.plan and graph in case.plan.graphs):
                skipped.append(
                    f"The weights of {graph.name} were not downloaded to check them for saturation."
                )
                continue
            fetch_whole(case.location, [graph])
        graphs.append(graph)
    return graphs


def _try_out(case: Case, trial: Trial, findings: list[Finding], skipped: list[str]) -> Sample | None:
    if any(each.code == DAMAGED or each.effects.get(Runtime.SEQ2ONNX) is Effect.FAILS for each in findings):
        return None
    try:
        return trial.run(case)
    except OptionError as error:
        skipped.append(f"No text was generated. {error}")
    except (FolderError, TokenizerError) as error:
        is_shared = isinstance(error, FolderError) and not case.manifest
        effects = (everywhere(Effect.UNRELIABLE) if is_shared else {}) | {Runtime.SEQ2ONNX: Effect.FAILS}
        findings.append(
            Finding("generation", f"A short generation failed: {error}", effects, export_again(case))
        )
    return None


def _kind(case: Case) -> str:
    if case.manifest:
        return f"seq2onnx export of {case.manifest.source}"
    return (
        f"{case.plan.kind} export in {case.plan.precision}"
        if case.plan
        else "no graphs that generate step by step"
    )


def _made_for(case: Case) -> set[Runtime]:
    if case.manifest:
        return set(Runtime)
    runtimes = {Runtime.ONNX_RUNTIME}
    if case.plan and is_made_for_optimum(case, case.plan):
        runtimes.add(Runtime.OPTIMUM)
    if case.plan and is_made_for_transformers_js(case, case.plan):
        runtimes.add(Runtime.TRANSFORMERS_JS)
    return runtimes

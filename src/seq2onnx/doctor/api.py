"""Runs all the checks of `seq2onnx doctor` on one path."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from seq2onnx.doctor.diagnosis import Diagnosis, FileSummary
from seq2onnx.doctor.file_checks import DAMAGED, check_hashes, check_manifest, check_storage
from seq2onnx.doctor.graph_checks import check_graphs, check_optional_inputs, explain_no_plan
from seq2onnx.doctor.mending import export_again
from seq2onnx.doctor.optimum import check_optimum, is_made_for_optimum
from seq2onnx.doctor.saturation import check_saturation
from seq2onnx.doctor.settings_checks import check_settings
from seq2onnx.doctor.transformers_js import check_transformers_js, is_made_for_transformers_js
from seq2onnx.doctor.trial import Trial
from seq2onnx.errors import FolderError, InputError, OptionError, TokenizerError
from seq2onnx.formats.manifest import parse_precision
from seq2onnx.runtime.foreign.data_files import data_names
from seq2onnx.runtime.foreign.graphs import Graph
from seq2onnx.runtime.foreign.plans import Plan
from seq2onnx.runtime.single_file import SingleFileLocation
from seq2onnx.sources.hub import locate
from seq2onnx.sources.location import Location, find_location
from seq2onnx.verify.report import Effect, Finding, Runtime, everywhere, in_libraries
from seq2onnx.verify.subjects import Subject

# Above this, the weights are loaded only on request.
LARGE_BYTES = 2 * 10**9
_WHOLE_LOOP = (
    "The file holds the whole decoding loop. Optimum and transformers.js run the loop themselves, so give "
    "them the exported folder."
)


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
    """Examine a folder, an ONNX file or a Hub repository, and say where it works and how to mend it.

    `checkpoint` is named in the mending commands. Unless `generate` is given, only a small model is run.
    """
    precision = None if precision is None else parse_precision(precision)
    location, supplier = find_location(path, revision), tokenizer or checkpoint
    subject = Subject(location, precision, locate(supplier) if supplier else None, checkpoint)
    if not subject.single_file and (whole := Location(location.source)).kind == "export":
        subject = Subject(whole, precision, None, checkpoint)  # one graph of ours stands for its folder
    if subject.manifest and subject.manifest.is_classifier:
        raise OptionError(f"{subject.location.label} is a classifier. Check it with seq2onnx verify.")
    run = _Examination(subject, generate, trial or Trial(), Diagnosis(subject.location.label))
    if subject.single_file:
        run.examine_single_file(subject.single_file)
    else:
        run.examine_folder()
    return run.report


@dataclass(frozen=True)
class _Examination:
    """One run of `doctor`: what the user asked for, and the diagnosis that its checks add to."""

    subject: Subject
    generate: bool | None
    trial: Trial
    report: Diagnosis

    def examine_single_file(self, file: SingleFileLocation) -> None:
        """Examine a model.onnx or text_model.onnx that was named on its own."""
        report, record, mend = self.report, file.record, export_again(self.subject)
        carried = "text" if record.with_tokenizer else "token ids"
        report.kind = f"seq2onnx single file of {record.source}, with {carried} in and out"
        report.made_for = {Runtime.SEQ2ONNX, Runtime.ONNX_RUNTIME}
        report.findings.append(Finding("whole-loop", _WHOLE_LOOP, in_libraries(Effect.FAILS)))
        try:
            graph = file.graph
            report.files = [FileSummary(file.name, graph.role.value, record.precision, graph.total_bytes)]
            data_names(file.location, graph)
            report.findings += check_optional_inputs(self.subject, file)
            if self._may_load([graph]):
                report.sample = self.trial.run_single_file(file, self.subject.supplier)
            else:
                self._note_size([graph])
        except (InputError, OptionError, TokenizerError) as error:
            report.notes.append(f"No text was generated. {error}")
        except FolderError as error:
            report.findings.append(Finding(DAMAGED, str(error), everywhere(Effect.FAILS), mend))

    def examine_folder(self) -> None:
        """Diagnose an export of encoder and decoder graphs, made by seq2onnx or by another tool."""
        subject, report, found = self.subject, self.report, self.subject.found
        nothing_to_examine = not (subject.manifest or found.graphs or found.unreadable)
        if subject.plan is None and (nothing_to_examine or found.plans()):
            raise found.why_none(subject.precision)
        report.files = [FileSummary(g.name, g.role.value, g.precision, g.total_bytes) for g in subject.graphs]
        report.made_for = {Runtime.ONNX_RUNTIME}
        report.findings += [*check_storage(subject), *check_manifest(subject)]
        if subject.plan:
            self._examine_plan(subject.plan)
        else:
            report.findings += explain_no_plan(subject)
        if subject.manifest:
            report.kind, report.made_for = f"seq2onnx export of {subject.manifest.source}", set(Runtime)

    def _examine_plan(self, plan: Plan) -> None:
        subject, report, loads = self.subject, self.report, self._may_load(plan.graphs)
        report.kind = f"{plan.kind} export in {plan.precision}"
        if is_made_for_optimum(subject, plan):
            report.made_for.add(Runtime.OPTIMUM)
        if is_made_for_transformers_js(subject, plan):
            report.made_for.add(Runtime.TRANSFORMERS_JS)
        check_hashes(subject, report, loads)
        is_intact = all(max(finding.effects.values()) is Effect.CAVEAT for finding in report.findings)
        report.findings += [*check_graphs(subject, plan), *check_settings(subject)]
        report.findings += [*check_optimum(subject, plan), *check_transformers_js(subject, plan)]
        if is_intact:
            check_saturation(subject, report, plan.graphs if loads else [])
        is_damaged = any(finding.check == DAMAGED for finding in report.findings)
        if not loads:
            self._note_size(plan.graphs)
        elif not is_damaged and report.verdict(Runtime.SEQ2ONNX) is not Effect.FAILS:
            self._try_out()

    def _try_out(self) -> None:
        try:
            self.report.sample = self.trial.run(self.subject)
        except OptionError as error:
            self.report.notes.append(f"No text was generated. {error}")
        except (FolderError, TokenizerError) as error:
            is_shared = isinstance(error, FolderError) and not self.subject.manifest
            effects = (everywhere(Effect.UNRELIABLE) if is_shared else {}) | {Runtime.SEQ2ONNX: Effect.FAILS}
            cause = f"A short generation failed: {error}"
            self.report.findings.append(Finding("generation", cause, effects, export_again(self.subject)))

    def _may_load(self, graphs: list[Graph]) -> bool:
        return _size(graphs) <= LARGE_BYTES if self.generate is None else self.generate

    def _note_size(self, graphs: list[Graph]) -> None:
        if self.generate is None:
            note = f"No text was generated, as that loads {_size(graphs) / 1e9:.1f} GB. Ask with --generate."
            self.report.notes.append(note)


def _size(graphs: list[Graph]) -> int:
    return sum(graph.total_bytes for graph in graphs)

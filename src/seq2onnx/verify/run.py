"""Runs all the checks of `seq2onnx verify` on one export."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from seq2onnx.convert import samples
from seq2onnx.errors import FolderError, OptionError
from seq2onnx.formats.manifest import CARD_NAME, PRECISIONS, FileRecord, Shapes, faulty_files
from seq2onnx.formats.trimming import TRIMMING_NAME, Trimming
from seq2onnx.runtime.cores import usable_cores
from seq2onnx.runtime.devices import is_cuda
from seq2onnx.runtime.engines import native_obstacle
from seq2onnx.runtime.foreign.plans import Plan, Scan
from seq2onnx.runtime.ort.sessions import Device, SessionSettings
from seq2onnx.runtime.single_file import SingleFileLocation
from seq2onnx.sources.hub import Source, locate
from seq2onnx.sources.location import find_location
from seq2onnx.verify import subjects
from seq2onnx.verify.cases import SAMPLE_TEXTS, Cases, make_cases
from seq2onnx.verify.classifier import checkpoint_logits, classifier_logits, compare_logits
from seq2onnx.verify.measures import Reference
from seq2onnx.verify.references import open_reference, trim_reference
from seq2onnx.verify.report import Finding, Report
from seq2onnx.verify.searches import check_searches, compare_with_cpu
from seq2onnx.verify.sidecars import SourceSidecars, check_generation, check_tokenizer
from seq2onnx.verify.single_file import TokenModel, check_file_alone
from seq2onnx.verify.steps import StepChecks, run_uncached
from seq2onnx.verify.subjects import Settings, StepGraphs, Subject
from seq2onnx.verify.text_model import check_text_model

_NO_SOURCE = "Not compared with the source: add --against CHECKPOINT to prove the weights too."
_NO_TOKENIZER = "Its tokenizer was compared with no other: add --against CHECKPOINT or --tokenizer."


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
    device: str = "cpu",
    progress: Callable[[str, int, int], None] | None = None,
) -> Report:
    """Check an export's files and run its graphs, comparing them with the checkpoint `against` if given.

    A CUDA `device` is checked too, and compared with the CPU.
    A fault in the export is a failed finding. A bad argument raises.
    """
    location = find_location(model)
    if location.kind == "checkpoint":
        raise FolderError(
            f"{location.label} holds no export. Name the exported folder, and its checkpoint after --against."
        )
    if location.kind == "export" and tokenizer is not None:
        raise OptionError(f"{location.label} has its own tokenizer. Leave out the tokenizer.")
    subject = Subject(location, supplier=None if tokenizer is None else locate(tokenizer))
    if Device.named(device).kind != "cpu" and subject.single_file:
        raise OptionError(
            "A single file is verified only on the CPU. Name its folder, or leave out --device."
        )
    origin = subject.origin
    if origin and against == origin.source and not Path(origin.source).exists():
        revision = revision or origin.revision
    source = None if against is None else locate(against, revision).select(subfolder, variant)
    session = SessionSettings(threads or usable_cores())
    run = _Verification(subject, source, texts, new_tokens, session, Report(location.label))
    if subject.single_file:
        run.check_single_file(subject.single_file)
    else:
        run.check_folder(device, progress)
    return run.report


@dataclass(frozen=True)
class _Verification:
    """One run of `verify`: what the user asked for, and the report that its checks add to."""

    subject: Subject
    source: Source | None
    texts: list[str] | None
    new_tokens: int
    session: SessionSettings
    report: Report

    def check_single_file(self, file: SingleFileLocation) -> None:
        """Check a model.onnx or text_model.onnx that was named on its own."""
        report, record, trimming = self.report, file.record, None
        if file.manifest and TRIMMING_NAME in file.manifest.files:
            trimming = Trimming.read(file.location.source.fetch(TRIMMING_NAME).parent)
        reference = self._open_source(record.shapes.target_vocabulary, trimming)
        fallback = self.source if reference and not file.manifest else None
        tokenizer = file.tokenizer(self.subject.supplier or fallback)
        texts, new_tokens = self.texts or SAMPLE_TEXTS, self.new_tokens
        with report.section(f"{record.precision} {file.name}", "runs"):
            folder = file.fetch().parent
            if file.manifest:
                own = {name: each for name, each in file.manifest.files.items() if name.startswith(file.name)}
                self._check_hashes(folder, own)
            report.findings += check_file_alone(file, self.session, tokenizer, reference, texts, new_tokens)
        if tokenizer is None:
            report.notes.append(_NO_TOKENIZER)

    def check_folder(self, device: str, progress: Callable[[str, int, int], None] | None) -> None:
        """Check an encoder and a decoder, ours or another tool's, in every precision that they come in."""
        subject, report, settings = self.subject, self.report, None
        if manifest := subject.manifest:
            self._check_hashes(subject.folder, manifest.files)
            with report.section("files", "settings and tokenizer"):
                settings = subject.read_settings(self.session.threads)
            if settings is None:
                report.notes.append("No graph was run.")
                return
            every_graphs = []
            for precision in sorted(manifest.precisions, key=PRECISIONS.index):
                every_graphs += subjects.our_graphs(subject.folder, manifest, precision, self.session)
            if is_cuda(device):
                every_graphs += subjects.our_graphs_on_gpu(subject.folder, manifest, device, self.session)
            if obstacle := native_obstacle(manifest, manifest.default_precision):
                report.notes.append(f"The native engine was not run. {obstacle}")
        else:
            settings = subject.read_settings(self.session.threads)
            every_graphs = self._foreign_graphs(device)
        if manifest and manifest.is_classifier:
            self._check_classifier(every_graphs, settings, manifest.shapes)
            return
        cases = make_cases(settings, self.texts, self.new_tokens)
        reference = self._open_source(settings.limits.target_vocabulary, settings.trimming)
        if self.source and reference:
            self._check_sidecars(SourceSidecars(self.source), settings)
        for done, graphs in enumerate(every_graphs):
            if progress:
                progress("Verifying", done, len(every_graphs))
            reference = self._check_graphs(graphs, settings, cases, reference)

    def _check_classifier(self, every_graphs: list[StepGraphs], settings: Settings, shapes: Shapes) -> None:
        """Compare a classifier's logits on each engine with its checkpoint's, or else with the first's."""
        report, expected, name = self.report, None, "the source"
        pairs = [(text, text) for text in self.texts] if self.texts else samples.CALIBRATION
        sources = samples.encode_for_classifier(
            settings.tokenizer, pairs, shapes, shapes.source_length or 512
        )
        report.notes.insert(
            0,
            f"Compared with {self.source.name} through seq2onnx's NumPy forward pass."
            if self.source
            else _NO_SOURCE,
        )
        if self.source:
            expected, report.reference = checkpoint_logits(self.source, sources), "numpy"
            self._check_sidecars(SourceSidecars(self.source), settings)
        for graphs in every_graphs:
            with report.section(graphs.name, "runs"):
                found = classifier_logits(graphs, sources)
                if expected is None:
                    expected, name = found, graphs.name
                else:
                    report.findings.append(
                        compare_logits(f"labels against {name}", graphs.precision, expected, found)
                    )

    def _check_hashes(self, folder: Path, records: Mapping[str, FileRecord]) -> None:
        faults, count = faulty_files(folder, records).values(), len(records.keys() - {CARD_NAME})
        summary = f"all {count} files match the manifest"
        if faults:
            summary = f"{'; '.join(faults)}. Export or download the model again."
        figures: dict[str, float] = {"files": count, "faulty": len(faults)}
        self.report.findings.append(
            Finding("hashes", summary, passed=not faults, subject="files", figures=figures)
        )

    def _foreign_graphs(self, device: str) -> list[StepGraphs]:
        """List another tool's sets of ONNX graphs that can generate, and report the files in no such set."""
        report, found = self.report, Scan.of(self.subject.location)
        plans: dict[str, Plan] = {}
        for precision in PRECISIONS:
            for plan in found.plans(precision):
                plans.setdefault(plan.decoder.name, plan)
        report.notes.append("Another tool made these files, so there are no hashes to check.")
        if not self.subject.location.file:
            used = [graph for plan in plans.values() for graph in plan.graphs]
            if unused := ", ".join(graph.name for graph in found.graphs if graph not in used):
                report.notes.append(f"Not run, since they complete no encoder and decoder: {unused}.")
            for error in found.unreadable.values():
                report.findings.append(Finding("readable", str(error), subject="files"))
        return [
            subjects.foreign_graphs(self.subject, plan, self.session.threads, each)
            for each in (["cpu", device] if is_cuda(device) else ["cpu"])
            for plan in plans.values()
        ]

    def _open_source(self, vocabulary: int, trimming: Trimming | None) -> Reference | None:
        """Open the checkpoint to compare with. Return None if there is none, or if its vocabulary differs."""
        reference = trim_reference(open_reference(self.source), trimming) if self.source else None
        if self.source and reference and reference.vocabulary != vocabulary:
            summary = (
                f"{self.source.name} has {reference.vocabulary:,} tokens and the export has {vocabulary:,}, "
                "so it is not the export's source, or the export is trimmed and has lost its trimming.json."
            )
            self.report.findings.append(Finding("vocabulary", summary, subject="source"))
            reference = None
        self.report.notes.insert(0, reference.note if reference else _NO_SOURCE)
        self.report.reference = reference.kind if reference else "self"
        return reference

    def _check_sidecars(self, theirs: SourceSidecars, ours: Settings) -> None:
        report = self.report
        with report.section("source", "tokenizer"):
            if theirs.tokenizer is None:
                report.notes.insert(
                    1, f"{theirs.source.name} has no tokenizer, so the export's is not compared."
                )
            else:
                report.findings.append(
                    check_tokenizer(theirs, ours, self.texts, report.reference == "transformers")
                )
        with report.section("source", "generation settings"):
            report.findings.append(check_generation(theirs, ours))

    def _check_graphs(
        self, graphs: StepGraphs, settings: Settings, cases: Cases, reference: Reference | None
    ) -> Reference | None:
        """Run the checks on one engine's graphs, and return the model to compare the next graphs with.

        Without a source checkpoint, the first graphs that run become that reference.
        """
        report, precision = self.report, graphs.precision
        with report.section(graphs.name, "runs"):
            engine = graphs.open()
            report.findings += StepChecks(graphs, engine, cases, reference).run()
            with report.section(graphs.name, "searches"):
                report.findings += check_searches(graphs, engine, cases)
            if graphs.open_on_cpu:
                with report.section(graphs.name, "searches against the CPU"):
                    report.findings += compare_with_cpu(engine, graphs.open_on_cpu(), precision, cases)
            if reference is None:
                vocabulary = settings.limits.target_vocabulary
                reference = Reference("self", graphs.name, "", vocabulary, partial(run_uncached, engine))
            if graphs.single_file:
                with report.section(f"{precision} {graphs.single_file.name}", "runs"):
                    model = TokenModel(graphs, engine, settings.tokenizer, settings.defaults)
                    report.findings += model.check(cases, reference)
            if graphs.text_model:
                with report.section(f"{precision} {graphs.text_model.name}", "runs"):
                    report.findings += check_text_model(
                        graphs, engine, settings.tokenizer, self.texts or SAMPLE_TEXTS
                    )
        return reference

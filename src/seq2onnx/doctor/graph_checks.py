"""Faults of the graphs themselves, whichever runtime opens them."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from pathlib import Path

from seq2onnx.doctor.case import Case
from seq2onnx.doctor.hashes import DAMAGED
from seq2onnx.doctor.mending import export_again
from seq2onnx.doctor.report import Effect, Finding, Runtime, everywhere
from seq2onnx.errors import FolderError, Seq2OnnxError
from seq2onnx.loading.exported import check_files
from seq2onnx.runtime.foreign.data_files import data_names
from seq2onnx.runtime.foreign.graphs import Role
from seq2onnx.runtime.foreign.heads import why_head_is_lost
from seq2onnx.runtime.foreign.plans import Plan


def check_storage(case: Case) -> Iterator[Finding]:
    used = {graph.name for graph in case.plan.graphs} if case.plan else None

    def effects(name: str) -> dict[Runtime, Effect]:
        return everywhere(Effect.FAILS if used is None or name in used else Effect.UNRELIABLE)

    for name, error in case.found.unreadable.items():
        if case.location.file in (None, name) or not (case.plan or case.found.is_conclusive()):
            yield Finding("unreadable", str(error), effects(name), None)
    for graph in case.graphs:
        try:
            data_names(case.location, graph)
        except FolderError as error:
            yield Finding("external-data", str(error), effects(graph.name), export_again(case))


def check_manifest(case: Case) -> Iterator[Finding]:
    if case.manifest and case.location.source.is_local:
        for precision in [case.precision] if case.precision else case.manifest.precisions:
            try:
                check_files(Path(case.location.source.name), precision)
            except FolderError as error:
                mend = export_again(case, precision=precision)
                yield Finding(DAMAGED, str(error), {Runtime.SEQ2ONNX: Effect.FAILS}, mend)


def explain_no_plan(case: Case) -> Iterator[Finding]:
    error = case.found.why_none(case.precision)
    if error in case.found.unreadable.values():
        return
    roles, effects = {graph.role for graph in case.graphs}, everywhere(Effect.FAILS)
    if Role.LOOP in roles:
        del effects[Runtime.ONNX_RUNTIME]
    is_other_model = roles <= {Role.OTHER, Role.DECODER_ONLY}
    yield Finding("cannot-generate", str(error), effects, None if is_other_model else export_again(case))


def check_graphs(case: Case, plan: Plan) -> Iterator[Finding]:
    yield from _check_head(case, plan)
    yield from _check_lengths(case, plan)
    misnamed = [
        graph.name
        for graph in case.graphs
        if graph.role in (Role.CACHELESS, Role.FIRST) and "merged" in posixpath.basename(graph.name)
    ]
    if misnamed:
        yield Finding(
            "merged-without-cache",
            f'{", ".join(misnamed)} is named "merged" but takes no cache. transformers.js feeds such a '
            "decoder only the newest token, so it repeats one word, and Optimum refuses `use_cache=True`. "
            "Renaming a decoder does not give it a cache.",
            {Runtime.TRANSFORMERS_JS: Effect.WRONG_TEXT, Runtime.OPTIMUM: Effect.FAILS},
            export_again(case),
        )
    if plan.encoder is None:
        yield Finding(
            "one-step",
            f"{plan.decoder.name} computes one step, not a text. It needs `decoder_input_ids` as well as the "
            "tokenizer's output, and a slow loop that feeds the whole prefix back in for each token.",
            dict.fromkeys((Runtime.SEQ2ONNX, Runtime.ONNX_RUNTIME), Effect.CAVEAT),
            export_again(case, "--single-file"),
        )
    elif not plan.has_cache:
        yield Finding(
            "no-cache",
            f"{plan.decoder.name} has no cache, so every step repeats all the earlier ones, which is slow. "
            "Optimum needs `use_cache=False` for it.",
            dict.fromkeys((Runtime.SEQ2ONNX, Runtime.OPTIMUM, Runtime.ONNX_RUNTIME), Effect.CAVEAT),
            export_again(case),
        )


def _check_head(case: Case, plan: Plan) -> Iterator[Finding]:
    decoder = plan.decoder
    if not decoder.is_headless:
        return
    effects = everywhere(Effect.FAILS) | {Runtime.ONNX_RUNTIME: Effect.WRONG_TEXT}
    try:
        lost = why_head_is_lost(decoder, case.sidecars.config())
    except Seq2OnnxError:
        lost = "no config says whether the head is tied to the embedding"
    if not lost:
        effects[Runtime.SEQ2ONNX] = Effect.CAVEAT
    yield Finding(
        "no-output-head",
        f"{decoder.name} has no output head: it gives `{decoder.result.name}`, not logits, and the argmax of "
        "that is nonsense. "
        + (f"It cannot be rescued: {lost}." if lost else "seq2onnx uses the tied embedding as the head."),
        effects,
        export_again(case, *(["--single-file"] if plan.encoder is None else [])),
    )


def _check_lengths(case: Case, plan: Plan) -> Iterator[Finding]:
    frozen = [(graph, value, axis) for graph in plan.graphs for value, axis in graph.frozen]
    if not frozen:
        return
    facts = [
        f"{graph.name} fixes the {'length' if axis else 'batch size'} of `{value.name}` at {value.size(axis)}"
        for graph, value, axis in frozen
    ]
    is_length = any(axis for _, _, axis in frozen)
    effects = everywhere(Effect.FAILS if is_length else Effect.CAVEAT) | {Runtime.SEQ2ONNX: Effect.CAVEAT}
    yield Finding(
        "frozen-length" if is_length else "frozen-batch",
        f"{'; '.join(facts)}. ONNX Runtime rejects any other size with `Got invalid dimensions for input`. "
        "seq2onnx frees such axes in memory, and checks that the results hold.",
        effects,
        export_again(case, *(["--single-file"] if plan.encoder is None else [])),
    )

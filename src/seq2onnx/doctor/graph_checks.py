"""Finds the faults in an export's ONNX graphs that show in any runtime, such as a fixed input length."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator

from seq2onnx.doctor.mending import export_again
from seq2onnx.errors import Seq2OnnxError
from seq2onnx.runtime.foreign.graphs import Role
from seq2onnx.runtime.foreign.heads import why_head_is_lost
from seq2onnx.runtime.foreign.plans import Plan
from seq2onnx.runtime.single_file import SingleFileLocation
from seq2onnx.verify.report import Effect, Finding, Runtime, everywhere
from seq2onnx.verify.subjects import Subject


def explain_no_plan(subject: Subject) -> Iterator[Finding]:
    """Report why an export has no encoder and decoder graphs that can generate step by step."""
    error = subject.found.why_none(subject.precision)
    if error in subject.found.unreadable.values():
        return
    roles, effects = {graph.role for graph in subject.graphs}, everywhere(Effect.FAILS)
    if Role.LOOP in roles:
        del effects[Runtime.ONNX_RUNTIME]
    is_other_model = roles <= {Role.OTHER, Role.DECODER_ONLY}
    yield Finding("cannot-generate", str(error), effects, None if is_other_model else export_again(subject))


def check_graphs(subject: Subject, plan: Plan) -> Iterator[Finding]:
    """Report a missing output head, a fixed length, and a decoder that has no KV cache."""
    yield from _check_head(subject, plan)
    yield from _check_lengths(subject, plan)
    misnamed = [
        graph.name
        for graph in subject.graphs
        if graph.role in (Role.CACHELESS, Role.FIRST) and "merged" in posixpath.basename(graph.name)
    ]
    if misnamed:
        yield Finding(
            "merged-without-cache",
            f'{", ".join(misnamed)} is named "merged" but takes no cache. transformers.js feeds such a '
            "decoder only the newest token, so it repeats one word, and Optimum refuses `use_cache=True`. "
            "Renaming a decoder does not give it a cache.",
            {Runtime.TRANSFORMERS_JS: Effect.WRONG_TEXT, Runtime.OPTIMUM: Effect.FAILS},
            export_again(subject),
        )
    if plan.encoder is None:
        yield Finding(
            "one-step",
            f"{plan.decoder.name} computes one step, not a text. It needs `decoder_input_ids` as well as the "
            "tokenizer's output, and a slow loop that feeds the whole prefix back in for each token.",
            dict.fromkeys((Runtime.SEQ2ONNX, Runtime.ONNX_RUNTIME), Effect.CAVEAT),
            export_again(subject, "--single-file"),
        )
    elif not plan.has_cache:
        yield Finding(
            "no-cache",
            f"{plan.decoder.name} has no cache, so every step repeats all the earlier ones, which is slow. "
            "Optimum needs `use_cache=False` for it.",
            dict.fromkeys((Runtime.SEQ2ONNX, Runtime.OPTIMUM, Runtime.ONNX_RUNTIME), Effect.CAVEAT),
            export_again(subject),
        )


def check_optional_inputs(subject: Subject, file: SingleFileLocation) -> Iterator[Finding]:
    """Report a model.onnx whose options are optional inputs, which JavaScript cannot set."""
    if not file.record.with_tokenizer and "num_beams" not in file.graph.inputs:
        cause = "JavaScript cannot set its optional inputs: Node ignores them, and the web build throws."
        mend = export_again(subject, "--required-inputs")
        yield Finding("optional-inputs", cause, {Runtime.ONNX_RUNTIME: Effect.CAVEAT}, mend)


def _export_in_same_form(subject: Subject, plan: Plan) -> str:
    """Return the shell command that redoes a faulty export, with --single-file if it is one graph."""
    return export_again(subject) if plan.encoder else export_again(subject, "--single-file")


def _check_head(subject: Subject, plan: Plan) -> Iterator[Finding]:
    """Report a decoder that gives hidden states in place of logits."""
    decoder = plan.decoder
    if not decoder.is_headless:
        return
    effects = everywhere(Effect.FAILS) | {Runtime.ONNX_RUNTIME: Effect.WRONG_TEXT}
    try:
        lost = why_head_is_lost(decoder, subject.sidecars.config())
    except Seq2OnnxError:
        lost = "no config says whether the head is tied to the embedding"
    if not lost:
        effects[Runtime.SEQ2ONNX] = Effect.CAVEAT
    outcome = f"It cannot be rescued: {lost}." if lost else "seq2onnx uses the tied embedding as the head."
    cause = (
        f"{decoder.name} has no output head: it gives `{decoder.result.name}`, not logits, and the argmax of "
        f"that is nonsense. {outcome}"
    )
    yield Finding("no-output-head", cause, effects, _export_in_same_form(subject, plan))


def _check_lengths(subject: Subject, plan: Plan) -> Iterator[Finding]:
    """Report the inputs whose batch size or length was fixed when they were exported."""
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
        _export_in_same_form(subject, plan),
    )

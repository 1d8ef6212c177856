"""Checks an export for what ORTModelForSeq2SeqLM needs in optimum-onnx 0.1.0, which picks files by name."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator

from seq2onnx.doctor.mending import copy_files, export_again, set_keys
from seq2onnx.formats.families import is_t5
from seq2onnx.formats.json_files import Json
from seq2onnx.runtime.foreign.graphs import Graph, Role
from seq2onnx.runtime.foreign.plans import Plan
from seq2onnx.verify.report import Effect, Finding, Runtime
from seq2onnx.verify.subjects import Subject

_FIRST = (r".*decoder(?!.*with_past).*", "decoder_model.onnx")
# By role: the names that Optimum accepts, and the usual one.
_NAMES = {
    Role.ENCODER: (r".*encoder.*", "encoder_model.onnx"),
    Role.MERGED: (r".*decoder.*merged.*", "decoder_model_merged.onnx"),
    Role.FIRST: _FIRST,
    Role.CACHELESS: _FIRST,
    Role.LATER: (r".*decoder.*with_past.*", "decoder_with_past_model.onnx"),
}
_FAILS = {Runtime.OPTIMUM: Effect.FAILS}


def is_made_for_optimum(subject: Subject, plan: Plan) -> bool:
    """Say whether an export is laid out for Optimum, which keeps its config beside its graphs."""
    is_beside = subject.settings_folder == posixpath.dirname(plan.decoder.name)
    return is_beside and _is_loadable(plan) and not _misnamed(plan)


def check_optimum(subject: Subject, plan: Plan) -> Iterator[Finding]:
    """Report the graphs that Optimum cannot find or run, and a config that misleads it."""
    if not _is_loadable(plan):
        needs = "a separate encoder and decoder" if plan.encoder is None else "caches named as it names them"
        yield Finding("optimum-layout", f"Optimum needs {needs}.", _FAILS, export_again(subject))
        return
    if misnamed := _misnamed(plan):
        targets = {g.name: posixpath.join(posixpath.dirname(g.name), _NAMES[g.role][1]) for g in misnamed}
        cause = f"Optimum finds graphs by name, and will not find {', '.join(targets)}."
        is_taken = set(targets.values()) & set(subject.location.source.files())
        mend = export_again(subject) if is_taken else copy_files(subject, targets)
        yield Finding("optimum-layout", cause, _FAILS, mend)
    if subject.config and plan.has_cache:
        yield from _check_head_size(subject, plan, subject.config)


def _is_loadable(plan: Plan) -> bool:
    return plan.encoder is not None and all(graph.has_named_caches for graph in plan.graphs)


def _misnamed(plan: Plan) -> list[Graph]:
    return [g for g in plan.graphs if not re.fullmatch(_NAMES[g.role][0], posixpath.basename(g.name))]


def _check_head_size(subject: Subject, plan: Plan, config: Json) -> Iterator[Finding]:
    """Report a config from which Optimum would work out the wrong shape for the KV cache."""
    cache = (plan.later or plan.decoder).past[0]
    heads, size = cache.size(1), cache.size(3)
    own_key = "num_heads" if is_t5(config) else "encoder_attention_heads"
    width_key = "hidden_size" if "hidden_size" in config else "d_model"
    heads_key = "num_attention_heads" if "num_attention_heads" in config else own_key
    width, stated_heads = config.get(width_key), config.get(heads_key)
    if not (heads and size and isinstance(width, int) and isinstance(stated_heads, int) and stated_heads > 0):
        return
    guess = width // stated_heads
    if (stated_heads, guess) == (heads, size):
        return
    got, expected = (guess, size) if guess != size else (stated_heads, heads)
    cause = (
        f"Head-size mismatch (`Got: {got} Expected: {expected}`). Optimum shapes its cache as {stated_heads} "
        f"heads of {width_key} // {heads_key} = {width} // {stated_heads} = {guess}, but the decoder has "
        f"{heads} heads of {size}. The graphs are sound."
    )
    effect = Effect.FAILS
    # A merged decoder is fed an empty cache of that shape. Split ones only have their outputs bound to it.
    if plan.later:
        cause += " These split decoders fail only with IO binding, which is Optimum's default on CUDA."
        effect = Effect.UNRELIABLE
    values = {"hidden_size": heads * size} if width != heads * size else {}
    values |= {"num_attention_heads": heads} if stated_heads != heads else {}
    yield Finding("head-size", cause, {Runtime.OPTIMUM: effect}, set_keys(subject, values))

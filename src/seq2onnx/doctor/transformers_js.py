"""Checks an export for what transformers.js 3.8 and 4.3 need: fixed file names, and a complete config."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator

from seq2onnx.doctor.mending import copy_files, export_again, save_from_checkpoint, set_ir_version, set_keys
from seq2onnx.formats.families import family_of, is_t5
from seq2onnx.formats.json_files import Json
from seq2onnx.formats.manifest import SUFFIXES
from seq2onnx.runtime.foreign.graphs import Graph, Role
from seq2onnx.runtime.foreign.plans import Plan
from seq2onnx.runtime.foreign.sidecars import CONFIG
from seq2onnx.tokenizer.config import FILE_NAMES
from seq2onnx.verify.report import Effect, Finding, Runtime, in_libraries
from seq2onnx.verify.subjects import Subject

_OTHER_MODEL_TYPES = ("blenderbot", "blenderbot-small")  # it knows these, and seq2onnx does not
# By the suffix of a graph's name.
_DTYPES = {"": "fp32", "_quantized": "q8"}
_DTYPES |= {f"_{dtype}": dtype for dtype in ("fp16", "int8", "uint8", "q4", "q4f16", "bnb4")}
_OPENED = re.compile(rf"onnx/(encoder_model|decoder_model_merged)({'|'.join(_DTYPES)})\.onnx")
_NEWEST_IR_VERSION, _NEWEST_OPSET = 10, 22
_OWN_SETTINGS = "transformers.js_config"
_FAILS = {Runtime.TRANSFORMERS_JS: Effect.FAILS}
_UNRELIABLE = {Runtime.TRANSFORMERS_JS: Effect.UNRELIABLE}


def is_made_for_transformers_js(subject: Subject, plan: Plan) -> bool:
    """Say whether an export's layout, file names or config show that it is meant for transformers.js."""
    config = subject.config or {}
    in_its_folder = posixpath.dirname(plan.decoder.name) == "onnx" and subject.settings_folder == ""
    is_renamed = plan.decoder.role is not Role.MERGED and "merged" in posixpath.basename(plan.decoder.name)
    return plan.encoder is not None and (in_its_folder or is_renamed or _OWN_SETTINGS in config)


def check_transformers_js(subject: Subject, plan: Plan) -> Iterator[Finding]:
    """Report whatever would keep transformers.js from loading or running an export."""
    model_type = (subject.config or {}).get("model_type")
    family = family_of(subject.config or {})
    is_unknown = family.exported_as if family else model_type and model_type not in _OTHER_MODEL_TYPES
    if is_unknown:
        cause = f"transformers.js has no model of type {model_type}."
        yield Finding("js-model-type", cause, _FAILS, export_again(subject) if family else None)
        return
    if not _suffixes(subject):
        yield _layout(subject, plan)
        if plan.decoder.role is not Role.MERGED:
            return
    opened = [graph for graph in subject.graphs if _OPENED.fullmatch(graph.name)]
    yield from _check_roles(subject, opened)
    yield from _check_versions(subject, opened or plan.graphs)
    present = subject.sidecars.own(FILE_NAMES)
    if present and (missing := [n for n in ("tokenizer.json", "tokenizer_config.json") if n not in present]):
        cause = f"transformers.js needs {' and '.join(missing)}, and reads no other tokenizer files."
        yield Finding("js-tokenizer", cause, _FAILS, save_from_checkpoint(subject, "AutoTokenizer"))
    if subject.config and model_type:
        yield from _check_keys(subject, plan, subject.config)
        yield from _check_external_data(subject, opened, subject.config)
        yield from _check_default_dtype(subject, subject.config)


def _suffixes(subject: Subject) -> list[str]:
    """List the precision suffixes whose encoder and decoder files are where transformers.js looks."""
    files = set(subject.location.source.files())
    pairs = {s: {f"onnx/encoder_model{s}.onnx", f"onnx/decoder_model_merged{s}.onnx"} for s in _DTYPES}
    return [suffix for suffix, pair in pairs.items() if pair <= files]


def _layout(subject: Subject, plan: Plan) -> Finding:
    """Build the finding for graphs that are not where transformers.js looks."""
    cause = "transformers.js opens onnx/encoder_model.onnx and onnx/decoder_model_merged.onnx, "
    if plan.decoder.role is not Role.MERGED or plan.encoder is None:
        return Finding("js-layout", cause + "and there is no merged decoder.", _FAILS, export_again(subject))
    suffix = SUFFIXES[plan.precision]
    targets = {
        plan.encoder.name: f"onnx/encoder_model{suffix}.onnx",
        plan.decoder.name: f"onnx/decoder_model_merged{suffix}.onnx",
    }
    targets = {name: target for name, target in targets.items() if name != target}
    can_copy = subject.settings_folder == "" and not any(graph.data_files for graph in plan.graphs)
    mend = copy_files(subject, targets) if can_copy else export_again(subject)
    return Finding("js-layout", cause + "and the graphs are elsewhere.", _FAILS, mend)


def _check_roles(subject: Subject, opened: list[Graph]) -> Iterator[Finding]:
    for graph in opened:
        # A decoder with no cache has a finding of its own.
        is_decoder = graph.role in (Role.MERGED, Role.FIRST, Role.CACHELESS)
        if not (is_decoder if "decoder" in graph.name else graph.role is Role.ENCODER):
            cause = f"{graph.name} is not what its name says. It is: {graph.role.value}."
            yield Finding("misnamed", cause, in_libraries(Effect.FAILS), export_again(subject))


def _check_versions(subject: Subject, graphs: list[Graph]) -> Iterator[Finding]:
    if newer := [graph for graph in graphs if graph.ir_version > _NEWEST_IR_VERSION]:
        names = [graph.name for graph in newer]
        yield Finding(
            "ir-version",
            f"IR version {max(graph.ir_version for graph in newer)} ({', '.join(names)}) is too new "
            f"for browsers. Only versions up to {_NEWEST_IR_VERSION} load in every transformers.js.",
            _UNRELIABLE,
            set_ir_version(subject, names, _NEWEST_IR_VERSION),
        )
    if (opset := max(graph.opset for graph in graphs)) > _NEWEST_OPSET:
        cause = f"Opset {opset} is too new for transformers.js 3, which reads up to {_NEWEST_OPSET}."
        yield Finding("opset", cause, _UNRELIABLE, export_again(subject))


def _check_keys(subject: Subject, plan: Plan, config: Json) -> Iterator[Finding]:
    """Report the config's keys that disagree with the shape of the graphs' KV cache."""
    needed: Json = {"is_encoder_decoder": True}
    caches = (plan.later or plan.decoder).past
    if caches and (heads := caches[0].size(1)) and (size := caches[0].size(3)):
        if is_t5(config):
            needed |= {"num_decoder_layers": len(caches) // 4, "num_heads": heads, "d_kv": size}
        else:
            encoder_heads = config.get("encoder_attention_heads") or heads
            needed |= {"decoder_layers": len(caches) // 4, "decoder_attention_heads": heads}
            needed |= {"d_model": heads * size, "encoder_attention_heads": encoder_heads}
    if wrong := {key: value for key, value in needed.items() if config.get(key) != value}:
        facts = [
            f"has `{key}` {config[key]} where the graphs have {value}"
            if config.get(key) is not None
            else f"lacks `{key}`"
            for key, value in wrong.items()
        ]
        cause = f"{CONFIG} {', '.join(facts)}. transformers.js builds its cache from these, with no defaults."
        yield Finding("config-keys", cause, _FAILS, set_keys(subject, wrong))


def _check_external_data(subject: Subject, opened: list[Graph], config: Json) -> Iterator[Finding]:
    """Report the external data files that a browser would not fetch."""
    settings = _own_settings(config)
    declared = settings.get("use_external_data_format")
    needed, wrong = {}, []
    for graph in opened:
        name, locations = posixpath.basename(graph.name), graph.data_files.keys()
        fetched = {f"{name}_data_{index}" if index else f"{name}_data" for index in range(len(locations))}
        if locations != fetched:
            cause = (
                f"{graph.name} keeps its weights in {min(locations)}, but a browser fetches only {name}_data."
            )
            yield Finding("external-data-name", cause, _UNRELIABLE, export_again(subject))
            continue
        needed[name] = len(locations)
        stem = "encoder_model" if name.startswith("encoder") else "decoder_model_merged"
        count = declared.get(name, declared.get(stem)) if isinstance(declared, dict) else declared
        if (count or 0) != len(locations):
            wrong.append(name)
    if wrong:
        mended = (declared if isinstance(declared, dict) else {}) | needed
        is_undeclared = all(needed[name] for name in wrong)
        yield Finding(
            "undeclared-external-data",
            f"`{_OWN_SETTINGS}.use_external_data_format` in {CONFIG} does not give the number of external "
            f"data files of {', '.join(wrong)}. A browser fetches exactly the declared ones, even where Node "
            "finds the rest.",
            _UNRELIABLE if is_undeclared else _FAILS,
            set_keys(subject, {"use_external_data_format": mended}, inside=_OWN_SETTINGS),
        )


def _check_default_dtype(subject: Subject, config: Json) -> Iterator[Finding]:
    """Report an export that lacks the precision which a browser asks for by default."""
    settings, present = _own_settings(config), [_DTYPES[suffix] for suffix in _suffixes(subject)]
    asked = settings.get("dtype", "q8")
    if present and isinstance(asked, str) and asked not in (*present, "auto"):
        yield Finding(
            "js-dtype",
            f"In a browser transformers.js asks for dtype {asked} unless told otherwise, and the folder has "
            f"{', '.join(present)}.",
            {Runtime.TRANSFORMERS_JS: Effect.CAVEAT},
            set_keys(subject, {"dtype": present[0]}, inside=_OWN_SETTINGS),
        )


def _own_settings(config: Json) -> Json:
    settings = config.get(_OWN_SETTINGS)
    return settings if isinstance(settings, dict) else {}

"""The graphs in a folder, ours or another tool's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from seq2onnx.formats.json_files import Json, read_object
from seq2onnx.formats.manifest import PRECISIONS, Manifest
from seq2onnx.formats.trimming import Trimming
from seq2onnx.options import GenerationOptions, read_defaults
from seq2onnx.options.defaults import recorded_overrides
from seq2onnx.runtime.engines import native_obstacle, open_native, open_portable
from seq2onnx.runtime.foreign.opening import open_foreign
from seq2onnx.runtime.foreign.plans import Plan, Scan
from seq2onnx.runtime.foreign.sidecars import Sidecars
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.protocol import Engine, Limits
from seq2onnx.sources.hub import locate
from seq2onnx.sources.location import Location
from seq2onnx.tokenizer import Tokenizer


@dataclass(frozen=True)
class StepGraphs:
    """Graphs that score one step at a time, and the single file that is checked against them."""

    name: str
    precision: str
    open: Callable[[], Engine]
    single_file: tuple[Path, SessionSettings] | None = None
    is_ours: bool = True
    text_model: tuple[Path, SessionSettings] | None = None


@dataclass(frozen=True)
class Subject:
    graphs: list[StepGraphs]  # the most precise first
    tokenizer: Tokenizer
    defaults: GenerationOptions
    limits: Limits
    config: dict[str, Any]
    notes: list[str]
    faults: list[str] = field(default_factory=list)  # why some files cannot be run
    overrides: Json = field(default_factory=dict)  # the generation settings that were given to the export
    trimming: Trimming | None = None
    may_hide_overrides: bool = False  # our first release recorded none


def our_export(folder: Path, manifest: Manifest, threads: int) -> Subject:
    tokenizer, defaults, settings = Tokenizer.load(folder), read_defaults(folder), SessionSettings(threads)
    graphs = [
        each
        for precision in sorted(manifest.precisions, key=PRECISIONS.index)
        for each in our_graphs(folder, manifest, precision, settings)
    ]
    config = read_object(folder / "config.json")
    obstacle = native_obstacle(manifest, manifest.default_precision)
    notes = [f"The native engine was not run. {obstacle}"] if obstacle else []
    subject = Subject(graphs, tokenizer, defaults, Limits.of(manifest.shapes), config, notes)
    subject = replace(subject, trimming=Trimming.read(folder))
    if (overrides := recorded_overrides(config)) is not None:
        return replace(subject, overrides=overrides)
    src_lang = read_object(folder / "tokenizer_config.json").get("src_lang")
    return replace(subject, overrides={"src_lang": src_lang}, may_hide_overrides=True)


def our_graphs(
    folder: Path, manifest: Manifest, precision: str, settings: SessionSettings, scratch: Path | None = None
) -> list[StepGraphs]:
    """Every engine that can run this precision. The self-check and `verify` run just these."""
    files = manifest.precisions[precision]
    single_file, text_model = (
        (folder / name, settings) if name else None for name in (files.single_file, files.text_model)
    )
    portable = partial(open_portable, folder, manifest, precision, settings)
    graphs = [StepGraphs(f"{precision} portable graphs", precision, portable)]
    if not native_obstacle(manifest, precision):
        native = partial(open_native, folder, manifest, precision, settings.threads, scratch)
        graphs.append(StepGraphs(f"{precision} native kernels", precision, native))
    # The single files are compared with the engine that computes as they do. They round integer activations
    # like the portable pair, but in fp16 they compute in fp32, like the kernels.
    alike = -1 if precision == "fp16" else 0
    graphs[alike] = replace(graphs[alike], single_file=single_file, text_model=text_model)
    return graphs


def foreign_export(location: Location, tokenizer: str | Path | None, threads: int) -> Subject:
    def open_plan(plan: Plan) -> Engine:
        named = replace(location, file=plan.decoder.name)
        return open_foreign(named, plan.precision, threads=threads, tokenizer=tokenizer).engine

    first = open_foreign(location, threads=threads, tokenizer=tokenizer)
    found = Scan(location)
    for name in location.graph_names():
        found.read(name)
    plans: dict[str, Plan] = {}
    for precision in PRECISIONS:
        for plan in found.plans(precision):
            plans.setdefault(plan.decoder.name, plan)
    graphs = [
        StepGraphs(f"{plan.precision} {name}", plan.precision, partial(open_plan, plan), is_ours=False)
        for name, plan in plans.items()
    ]
    sidecars = Sidecars(
        location, first.engine.plan.decoder.name, None if tokenizer is None else locate(tokenizer)
    )
    notes = ["Another tool made these files, so there are no hashes to check."]
    used = {graph.name for plan in plans.values() for graph in plan.graphs}
    unused = [] if location.file else [graph.name for graph in found.graphs if graph.name not in used]
    if unused:
        notes.append(f"Not run, since they complete no encoder and decoder: {', '.join(unused)}.")
    faults = [] if location.file else list(map(str, found.unreadable.values()))
    config = sidecars.config()
    return Subject(graphs, first.tokenizer, first.defaults, first.engine.limits, config, notes, faults)

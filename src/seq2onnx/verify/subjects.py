"""Opens the export that `doctor` or `verify` examines: a folder or an ONNX file, ours or another tool's."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from seq2onnx.caching import cached_property
from seq2onnx.errors import Seq2OnnxError
from seq2onnx.formats.json_files import Json, read_object
from seq2onnx.formats.manifest import MANIFEST_NAME, Manifest
from seq2onnx.formats.single_file import SingleFile
from seq2onnx.formats.trimming import Trimming
from seq2onnx.options import GenerationOptions, read_defaults
from seq2onnx.options.defaults import recorded_overrides
from seq2onnx.runtime.devices import cuda_precisions, is_cuda, precision_on
from seq2onnx.runtime.engines import native_obstacle, open_engine, open_native, open_portable, open_step
from seq2onnx.runtime.foreign.graphs import Graph
from seq2onnx.runtime.foreign.opening import open_foreign
from seq2onnx.runtime.foreign.plans import Plan, Scan, scan
from seq2onnx.runtime.foreign.sidecars import CONFIG, GENERATION_CONFIG, Sidecars
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.protocol import Engine, Limits
from seq2onnx.runtime.single_file import SingleFileLocation
from seq2onnx.sources.hub import Source
from seq2onnx.sources.location import Location
from seq2onnx.tokenizer import Tokenizer


@dataclass(frozen=True)
class Settings:
    """What an export needs to generate besides its graphs: its tokenizer, defaults, limits and config."""

    tokenizer: Tokenizer
    defaults: GenerationOptions
    limits: Limits
    config: Json
    overrides: Json  # the generation settings that were given to the export
    trimming: Trimming | None = None
    may_hide_overrides: bool = False  # our first release recorded none


@dataclass(frozen=True)
class Subject:
    """The export that `doctor` or `verify` examines. Its files are read or downloaded only on demand."""

    location: Location
    precision: str | None = None  # the only one to examine
    supplier: Source | None = None  # of a missing tokenizer or config
    checkpoint: str | None = None  # what was exported, as the user named it

    @cached_property
    def manifest(self) -> Manifest | None:
        """Return the examined folder's manifest, or None if seq2onnx did not export it."""
        return self.location.source.manifest() if self.location.kind == "export" else None

    @cached_property
    def single_file(self) -> SingleFileLocation | None:
        """Return the model.onnx or text_model.onnx that the user named, if they named one of ours."""
        file = SingleFileLocation.at(self.location)
        return file if file and self.precision in (None, file.record.precision) else None

    @property
    def origin(self) -> SingleFile | Manifest | None:
        """Return the record of which checkpoint was exported, if seq2onnx made the export."""
        return self.single_file.record if self.single_file else self.manifest

    @cached_property
    def found(self) -> Scan:
        """Read the structure of the export's ONNX graphs. Another tool's on the Hub are read as needed."""
        source, manifest = self.location.source, self.manifest
        if manifest is None:
            return Scan.of(self.location) if source.is_local else scan(self.location, self.precision)
        names, present = [], source.files()
        for precision, graphs in manifest.precisions.items():
            if self.precision in (None, precision) or self.precision not in manifest.precisions:
                names += [graphs.encoder, graphs.decoder, graphs.single_file, graphs.text_model]
        return Scan.of(self.location, [name for name in names if name and name in present])

    @cached_property
    def plan(self) -> Plan | None:
        """Return the encoder and decoder graphs that seq2onnx would generate with, or None."""
        default = self.manifest.default_precision if self.manifest else None
        return self.found.best_plan(self.precision or default) or self.found.best_plan(self.precision)

    @cached_property
    def graphs(self) -> list[Graph]:
        """List the graphs under examination. Naming a file or a precision leaves the others out."""
        graphs, plan = self.found.graphs, self.plan
        if self.location.file:
            return plan.graphs if plan else [graph for graph in graphs if graph.name == self.location.file]
        if self.precision and plan and not self.manifest:
            return [graph for graph in graphs if graph.precision == self.precision or graph in plan.graphs]
        return graphs

    @cached_property
    def sidecars(self) -> Sidecars:
        """Find the config and tokenizer files that go with the examined ONNX graphs."""
        near = self.plan.decoder.name if self.plan else self.location.file or ""
        return Sidecars(self.location, near, self.supplier)

    @cached_property
    def settings_folder(self) -> str:
        """Return the subfolder in which the export's config.json is, or belongs."""
        folder = self.location.folder_with([CONFIG], self.sidecars.graph)
        if folder is not None:
            return folder
        beside = posixpath.dirname(self.sidecars.graph)
        return "" if beside == "onnx" else beside

    @cached_property
    def config(self) -> Json | None:
        """Read the export's own config.json, which is all that other runtimes see. None if it is unusable."""
        return self._own_json(CONFIG)

    @cached_property
    def generation_config(self) -> Json | None:
        """Read the export's own generation_config.json. None if it is missing or unusable."""
        return self._own_json(GENERATION_CONFIG)

    @cached_property
    def folder(self) -> Path:
        """Fetch every file of a seq2onnx export that is present, and return the local folder."""
        assert self.manifest
        source, present = self.location.source, self.location.source.files()
        return source.fetch_folder(
            [MANIFEST_NAME, *(name for name in self.manifest.files if name in present)]
        )

    def read_settings(self, threads: int) -> Settings:
        """Read the export's tokenizer, defaults and limits. Another tool's graphs are opened for that."""
        if self.manifest is None:
            engine, tokenizer, defaults = open_foreign(self.location, threads=threads, supplier=self.supplier)
            config = Sidecars(self.location, engine.plan.decoder.name, self.supplier).config()
            return Settings(tokenizer, defaults, engine.limits, config, {})
        folder, limits = self.folder, Limits.of(self.manifest.shapes)
        tokenizer, defaults = Tokenizer.load(folder), read_defaults(folder)
        config, trimming = read_object(folder / CONFIG), Trimming.read(folder)
        if (overrides := recorded_overrides(config)) is not None:
            return Settings(tokenizer, defaults, limits, config, overrides, trimming)
        overrides = {"src_lang": read_object(folder / "tokenizer_config.json").get("src_lang")}
        return Settings(tokenizer, defaults, limits, config, overrides, trimming, may_hide_overrides=True)

    def _own_json(self, name: str) -> Json | None:
        files = self.sidecars.own([name])
        try:
            return read_object(files[name]) if files else None
        except Seq2OnnxError:  # reported as a finding
            return None


@dataclass(frozen=True)
class StepGraphs:
    """One precision of an export on one engine, for `verify` to open and check step by step.

    It also names any model.onnx and text_model.onnx to compare with that engine.
    """

    name: str
    precision: str
    session: SessionSettings
    open: Callable[[], Engine]
    is_ours: bool = True
    single_file: Path | None = None
    text_model: Path | None = None
    # The step graph is built like the portable pair, so the self-check shares its checks out between them.
    skips_steps: bool = False
    skips_searches: bool = False
    open_on_cpu: Callable[[], Engine] | None = None  # for graphs on a GPU


def our_graphs(
    folder: Path, manifest: Manifest, precision: str, session: SessionSettings, scratch: Path | None = None
) -> list[StepGraphs]:
    """List one precision of a seq2onnx export as something to verify, once for each engine that runs it."""
    portable = partial(open_portable, folder, manifest, precision, session)
    has_step = bool(manifest.precisions[precision].step)
    graphs = [
        StepGraphs(f"{precision} portable graphs", precision, session, portable, skips_searches=has_step)
    ]
    if has_step:
        step = partial(open_step, folder, manifest, precision, session)
        graphs.append(StepGraphs(f"{precision} step graphs", precision, session, step, skips_steps=True))
    if not native_obstacle(manifest, precision):
        native = partial(open_native, folder, manifest, precision, session.threads, scratch)
        graphs.append(StepGraphs(f"{precision} native kernels", precision, session, native))
    # The single files are compared with the engine that computes as they do. They round integer activations
    # like the portable pair, but in fp16 they compute in fp32, like the kernels.
    alike, files = -1 if precision == "fp16" else 0, manifest.precisions[precision]
    single_file, text_model = (
        folder / name if name else None for name in (files.single_file, files.text_model)
    )
    graphs[alike] = replace(graphs[alike], single_file=single_file, text_model=text_model)
    return graphs


def our_graphs_on_gpu(
    folder: Path, manifest: Manifest, device: str, session: SessionSettings
) -> list[StepGraphs]:
    """List each precision of a seq2onnx export that a GPU can run, or raise if there is none."""
    graphs = []
    for precision in cuda_precisions(manifest.precisions) or [
        precision_on(device, None, manifest.precisions)
    ]:
        on_gpu, on_cpu = (
            partial(open_engine, folder, manifest, precision, each, session.threads)
            for each in (device, "cpu")
        )
        graphs.append(StepGraphs(f"{precision} on {device}", precision, session, on_gpu, open_on_cpu=on_cpu))
    return graphs


def foreign_graphs(subject: Subject, plan: Plan, threads: int, device: str = "cpu") -> StepGraphs:
    """Describe one set of another tool's graphs, so that it can be opened and checked."""

    def open_on(device: str) -> Engine:
        named = replace(subject.location, file=plan.decoder.name)
        return open_foreign(
            named, plan.precision, device=device, threads=threads, supplier=subject.supplier
        ).engine

    name = f"{plan.precision} {plan.decoder.name}"
    graphs = StepGraphs(
        name, plan.precision, SessionSettings(threads), partial(open_on, "cpu"), is_ours=False
    )
    if is_cuda(device):
        return replace(
            graphs, name=f"{name} on {device}", open=partial(open_on, device), open_on_cpu=graphs.open
        )
    return graphs

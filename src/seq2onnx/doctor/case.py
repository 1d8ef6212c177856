"""The facts that every check starts from."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass

from seq2onnx.caching import cached_property
from seq2onnx.errors import Seq2OnnxError
from seq2onnx.formats.json_files import Json, read_object
from seq2onnx.formats.manifest import Manifest
from seq2onnx.runtime.foreign.graphs import Graph
from seq2onnx.runtime.foreign.plans import Plan, Scan, scan
from seq2onnx.runtime.foreign.sidecars import CONFIG, GENERATION_CONFIG, Sidecars
from seq2onnx.sources.hub import Source
from seq2onnx.sources.location import Location


@dataclass(frozen=True)
class Case:
    found: Scan
    precision: str | None
    manifest: Manifest | None  # of our own exports
    supplier: Source | None  # of a missing tokenizer or config
    checkpoint: str | None  # as the user named it

    @property
    def location(self) -> Location:
        return self.found.location

    @cached_property
    def plan(self) -> Plan | None:
        """What seq2onnx would run."""
        default = self.manifest.default_precision if self.manifest else None
        return next(
            iter(self.found.plans(self.precision or default) or self.found.plans(self.precision)), None
        )

    @cached_property
    def graphs(self) -> list[Graph]:
        """Those under examination. Naming a file or a precision leaves the others out."""
        if self.location.file:
            return (
                self.plan.graphs
                if self.plan
                else [g for g in self.found.graphs if g.name == self.location.file]
            )
        if self.precision and self.plan and not self.manifest:
            return [g for g in self.found.graphs if g.precision == self.precision or g in self.plan.graphs]
        return self.found.graphs

    @cached_property
    def sidecars(self) -> Sidecars:
        near = self.plan.decoder.name if self.plan else self.location.file or ""
        return Sidecars(self.location, near, self.supplier)

    @cached_property
    def settings_folder(self) -> str:
        """Where config.json is, or belongs."""
        folder = self.location.folder_with([CONFIG], self.sidecars.graph)
        beside = posixpath.dirname(self.sidecars.graph)
        return folder if folder is not None else "" if beside == "onnx" else beside

    @cached_property
    def config(self) -> Json | None:
        """The export's own, which is all that other runtimes see."""
        return self._own_json(CONFIG)

    @cached_property
    def generation_config(self) -> Json | None:
        return self._own_json(GENERATION_CONFIG)

    def _own_json(self, name: str) -> Json | None:
        files = self.sidecars.own([name])
        try:
            return read_object(files[name]) if files else None
        except Seq2OnnxError:  # reported as a finding
            return None


def gather(
    location: Location, precision: str | None, supplier: Source | None, checkpoint: str | None
) -> Case:
    if Location(location.source).kind == "export":
        manifest = location.source.manifest()
        return Case(_scan_export(location.source, manifest, precision), precision, manifest, None, checkpoint)
    if not location.source.is_local:
        return Case(scan(location, precision), precision, None, supplier, checkpoint)
    found = Scan(location)
    for name in location.graph_names():
        found.read(name)
    return Case(found, precision, None, supplier, checkpoint)


def _scan_export(source: Source, manifest: Manifest, precision: str | None) -> Scan:
    found, present = Scan(Location(source)), set(source.files())
    for name, graphs in manifest.precisions.items():
        if precision in (None, name) or precision not in manifest.precisions:
            for file in (graphs.encoder, graphs.decoder, graphs.single_file, graphs.text_model):
                if file in present:
                    found.read(file)
    return found

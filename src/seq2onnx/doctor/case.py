"""The facts that every check starts from."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass
from functools import cached_property

from seq2onnx.errors import Seq2OnnxError
from seq2onnx.runtime.foreign.graphs import Graph
from seq2onnx.runtime.foreign.plans import Plan, Survey, survey
from seq2onnx.runtime.foreign.sidecars import CONFIG, GENERATION_CONFIG, Sidecars
from seq2onnx.storage.hub import Source
from seq2onnx.storage.location import Place
from seq2onnx.storage.manifest import MANIFEST_NAME, Manifest
from seq2onnx.tokenizer.config import Json, read_object


@dataclass(frozen=True)
class Case:
    found: Survey
    precision: str | None
    manifest: Manifest | None  # of our own exports
    supplier: Source | None  # of a missing tokenizer or config
    checkpoint: str | None  # as the user named it

    @property
    def place(self) -> Place:
        return self.found.place

    @cached_property
    def plan(self) -> Plan | None:
        """What seq2onnx would run."""
        default = next(iter(self.manifest.precisions)) if self.manifest else None
        return next(
            iter(self.found.plans(self.precision or default) or self.found.plans(self.precision)), None
        )

    @cached_property
    def graphs(self) -> list[Graph]:
        """Those under examination. Naming a file or a precision leaves the others out."""
        if self.place.file:
            return (
                self.plan.graphs if self.plan else [g for g in self.found.graphs if g.name == self.place.file]
            )
        if self.precision and self.plan and not self.manifest:
            return [g for g in self.found.graphs if g.precision == self.precision or g in self.plan.graphs]
        return self.found.graphs

    @cached_property
    def sidecars(self) -> Sidecars:
        near = self.plan.decoder.name if self.plan else self.place.file or ""
        return Sidecars(self.place, near, self.supplier)

    @cached_property
    def settings_folder(self) -> str:
        """Where config.json is, or belongs."""
        folder = self.place.folder_with([CONFIG], self.sidecars.graph)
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


def gather(place: Place, precision: str | None, supplier: Source | None, checkpoint: str | None) -> Case:
    if MANIFEST_NAME in place.source.files():
        manifest = Manifest.read(place.source.fetch(MANIFEST_NAME).parent)
        return Case(_survey_export(place.source, manifest, precision), precision, manifest, None, checkpoint)
    if not place.source.is_local:
        return Case(survey(place, precision), precision, None, supplier, checkpoint)
    found = Survey(place)
    for name in place.graph_names():
        found.read(name)
    return Case(found, precision, None, supplier, checkpoint)


def _survey_export(source: Source, manifest: Manifest, precision: str | None) -> Survey:
    found, present = Survey(Place(source)), set(source.files())
    for name, graphs in manifest.precisions.items():
        if precision in (None, name) or precision not in manifest.precisions:
            for file in (graphs.encoder, graphs.decoder, graphs.single_file):
                if file in present:
                    found.read(file)
    return found

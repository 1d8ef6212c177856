"""Choosing, among a folder's graphs, a set that can generate."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from seq2onnx.errors import FolderError
from seq2onnx.runtime.foreign import names
from seq2onnx.runtime.foreign.graphs import Graph, Role
from seq2onnx.runtime.foreign.reader import read_graph
from seq2onnx.sources.location import Location

EXPORT_AGAIN = "Export the checkpoint with `seq2onnx export CHECKPOINT OUT`"

_DECODERS = (Role.MERGED, Role.FIRST, Role.CACHELESS)


@dataclass(frozen=True)
class Plan:
    decoder: Graph
    encoder: Graph | None = None  # a monolith holds its own
    later: Graph | None = None  # takes over from `decoder` after the first step

    @property
    def graphs(self) -> list[Graph]:
        return [graph for graph in (self.encoder, self.decoder, self.later) if graph]

    @property
    def has_cache(self) -> bool:
        return self.later is not None or self.decoder.role is Role.MERGED

    @property
    def precision(self) -> str:
        return self.decoder.precision

    @property
    def kind(self) -> str:
        if self.later:
            kind = "split" if self.later.has_named_caches else "fastT5"
        else:
            kind = "merged" if self.has_cache else "cacheless" if self.encoder else "monolith"
        frozen = "frozen " if any(graph.frozen for graph in self.graphs) else ""
        return frozen + ("headless " if self.decoder.is_headless else "") + kind


@dataclass
class Scan:
    """The ONNX graphs read so far from a folder or repository, and the errors of unreadable files."""

    location: Location
    graphs: list[Graph] = field(default_factory=list)
    unreadable: dict[str, FolderError] = field(default_factory=dict)

    @classmethod
    def of(cls, location: Location, graph_names: Iterable[str] | None = None) -> Scan:
        """Read the named graphs of a location, or else all of them."""
        found = cls(location)
        for name in location.graph_names() if graph_names is None else graph_names:
            found.read(name)
        return found

    def best_plan(self, precision: str | None) -> Plan | None:
        """Return the best set of graphs that can generate in a precision, or in any if that is None."""
        return next(iter(self.plans(precision)), None)

    def read(self, name: str) -> None:
        try:
            self.graphs.append(read_graph(self.location.source.fetch(name), name))
        except FolderError as error:
            self.unreadable[name] = error

    def plans(self, precision: str | None = None) -> list[Plan]:
        """List the sets of ONNX graphs that can generate, best first. All use any file the user named."""
        named = self.location.file
        return sorted(
            (
                plan
                for plan in _plans(self.graphs, named)
                if precision in (None, plan.precision) and named in (None, *(g.name for g in plan.graphs))
            ),
            key=_preference,
        )

    def why_none(self, precision: str | None = None) -> FolderError:
        label, named = self.location.label, self.location.file
        if named in self.unreadable:
            return self.unreadable[named]
        if self.unreadable and not self.is_conclusive():
            return next(iter(self.unreadable.values()))
        if others := self.plans():
            unread = set(self.location.graph_names()) - {graph.name for graph in self.graphs}
            held = {plan.precision for plan in others} | set(
                map(names.likely_precision, () if named else unread)
            )
            return FolderError(
                f"{label} holds {', '.join(sorted(held - {precision}))}, not {precision}. Choose one of "
                f"those, or export the checkpoint with --precision {precision}."
            )
        if not self.graphs:
            return FolderError(f"{label} holds no ONNX files. {EXPORT_AGAIN}.")
        graphs = [graph for graph in self.graphs if named in (None, graph.name)]
        return FolderError(_obstacle(min(graphs, key=lambda graph: list(Role).index(graph.role)), self))

    def is_conclusive(self) -> bool:
        """Tell whether the user's ONNX file is neither encoder nor decoder, so no partner need be sought."""
        parts = (Role.ENCODER, *_DECODERS, Role.LATER)
        return any(graph.name == self.location.file and graph.role not in parts for graph in self.graphs)


def scan(location: Location, precision: str | None) -> Scan:
    """Read a folder's ONNX graphs, likeliest first, until a good set for generation is found.

    It stops early because on the Hub each file is a download.
    """
    found, is_local = Scan(location), location.source.is_local
    waiting = location.graph_names()
    if location.file:
        found.read(named := waiting.pop(0))
        if found.unreadable or found.is_conclusive():
            return found
        waiting.sort(
            key=lambda n: (names.variant(n) != names.variant(named), names.reading_order(n, precision))
        )
    else:
        waiting.sort(key=lambda name: names.reading_order(name, precision))
    for index, name in enumerate(waiting):
        if not is_local and precision and names.likely_precision(name) not in (precision, "fp32"):
            continue
        found.read(name)
        best = found.best_plan(precision)
        if best and best.has_cache and not best.decoder.is_headless and _is_uniform(best):
            if precision or location.file or best.precision == "fp32" or not is_local:
                break
        elif best and not is_local and names.variant(name) not in map(names.variant, waiting[index + 1 :]):
            break
    return found


def held_precisions(location: Location) -> list[str]:
    """List the precisions in which a folder can generate, seeking only those that its file names suggest."""
    guesses = set(map(names.likely_precision, [location.file] if location.file else location.graph_names()))
    return sorted({plan.precision for guess in guesses for plan in scan(location, guess).plans()})


def _plans(graphs: Sequence[Graph], named: str | None) -> Iterator[Plan]:
    for graph in graphs:
        if graph.role is Role.MONOLITH:
            yield Plan(graph)
        elif graph.role in _DECODERS and (encoder := _partner(graph, Role.ENCODER, graphs, named)):
            later = _partner(graph, Role.LATER, graphs, named) if graph.role is Role.FIRST else None
            yield Plan(graph, encoder, later)


def _partner(decoder: Graph, role: Role, graphs: Sequence[Graph], named: str | None) -> Graph | None:
    def fits(other: Graph) -> bool:
        if other.role is not role or posixpath.dirname(other.name) != posixpath.dirname(decoder.name):
            return False
        if role is Role.LATER:
            same_caches = len(other.past) == len(decoder.present)
            return same_caches and other.is_headless == decoder.is_headless
        return None in (other.hidden_size, decoder.hidden_size) or other.hidden_size == decoder.hidden_size

    def distance(other: Graph) -> tuple[bool, ...]:
        return (
            other.name != named,
            names.model_label(other.name) != names.model_label(decoder.name),
            other.precision != decoder.precision,
            names.variant(other.name) != names.variant(decoder.name),
        )

    return min(filter(fits, graphs), key=distance, default=None)


def _is_uniform(plan: Plan) -> bool:
    return all(graph.precision == plan.precision for graph in plan.graphs)


def _preference(plan: Plan) -> tuple[object, ...]:
    return (
        plan.decoder.is_headless,
        not _is_uniform(plan),
        len({names.model_label(graph.name) for graph in plan.graphs}) > 1,
        names.PRECISION_ORDER.index(plan.precision),
        not plan.has_cache,
        plan.encoder is None,
        names.variant(plan.decoder.name),
        plan.later is not None,  # two decoders hold every weight twice
    )


def _obstacle(graph: Graph, found: Scan) -> str:
    subject, role = found.location.describe(graph.name), graph.role
    roles = {other.role for other in found.graphs}
    if role is Role.MONOLITH_WITH_PAST:
        return (
            f"{subject} needs a filled cache as input, and lacks the cross-attention weights that would fill "
            f"it, so no runtime can generate with it. {EXPORT_AGAIN}."
        )
    if role is Role.LOOP:
        return (
            f"{subject} holds the whole decoding loop, so there are no steps for seq2onnx to run. Run it in "
            "ONNX Runtime and read its `sequences` output, or pass the checkpoint or a folder that seq2onnx "
            "exported."
        )
    if role in (Role.DECODER_ONLY, Role.OTHER):
        what = "a decoder-only language model" if role is Role.DECODER_ONLY else "another kind of model"
        return (
            f"{subject} is not an encoder-decoder text model but {what}: it takes {_some(graph.inputs)} "
            f"and gives {_some(graph.outputs)}. Pass a model such as T5, BART, Marian or NLLB."
        )
    if Role.ENCODER not in roles:
        return f"{subject} is a decoder, and there is no encoder beside it. Copy the encoder's file there."
    if roles.intersection(_DECODERS):
        return (
            f"No decoder fits {subject}: the two are in different folders, or come from models of different "
            f"widths. {EXPORT_AGAIN}."
        )
    if Role.LATER in roles:
        return (
            f"The only decoder in {found.location.label} needs a filled KV cache. Copy the decoder for the "
            "first step there too: Optimum calls it decoder_model.onnx, and fastT5 NAME-init-decoder.onnx."
        )
    return (
        f"{subject} is an encoder with no decoder beside it, so it is not an encoder-decoder model. If it is "
        "half of one, copy the decoder's file there. A model such as BERT cannot generate text."
    )


def _some(values: Iterable[str]) -> str:
    listed = list(values)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "") or "nothing"

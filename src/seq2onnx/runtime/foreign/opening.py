"""Opens the ONNX files that another tool exported as an engine, a tokenizer and generation defaults."""

from __future__ import annotations

import posixpath
from typing import NamedTuple

from seq2onnx.errors import FolderError, notify
from seq2onnx.formats.families import FAMILIES
from seq2onnx.formats.json_files import Json
from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.cores import usable_cores
from seq2onnx.runtime.foreign import names
from seq2onnx.runtime.foreign.data_files import fetch_whole
from seq2onnx.runtime.foreign.engine import ForeignEngine
from seq2onnx.runtime.foreign.heads import why_head_is_lost
from seq2onnx.runtime.foreign.plans import EXPORT_AGAIN, Plan, Scan, scan
from seq2onnx.runtime.foreign.sidecars import Sidecars
from seq2onnx.runtime.ort.sessions import Device, SessionSettings
from seq2onnx.sources.hub import Source
from seq2onnx.sources.location import Location
from seq2onnx.tokenizer import Tokenizer


class Opened(NamedTuple):
    """The engine, tokenizer and generation defaults of another tool's export, as `Model` takes them."""

    engine: ForeignEngine
    tokenizer: Tokenizer
    defaults: GenerationOptions


def open_foreign(
    location: Location,
    precision: str | None = None,
    *,
    device: str = "cpu",
    threads: int | None = None,
    supplier: Source | None = None,
) -> Opened:
    """Open another tool's ONNX export, on disk or on the Hub, and return its engine with its settings.

    `supplier` is a second folder or Hub model, which gives the tokenizer or config that the export lacks.
    """
    settings = SessionSettings(threads or usable_cores(), Device.named(device), fuse=True)
    found = scan(location, precision)
    plan = found.best_plan(precision)
    if plan is None:
        raise found.why_none(precision)
    sidecars = Sidecars(location, plan.decoder.name, supplier)
    config = sidecars.config()
    if plan.decoder.is_headless and (reason := why_head_is_lost(plan.decoder, config)):
        raise FolderError(
            f"{location.describe(plan.decoder.name)} has no output head: it gives hidden states, not logits, "
            f"and {reason}. Any text from it would be nonsense. {EXPORT_AGAIN}."
        )
    vocabulary, defaults = sidecars.tokenizer(), sidecars.defaults()
    engine = ForeignEngine(plan, fetch_whole(location, plan.graphs), config, settings)
    for notice in _notices(found, plan, config):
        notify(notice)
    return Opened(engine, vocabulary, defaults)


def _notices(found: Scan, plan: Plan, config: Json) -> list[str]:
    decoder = found.location.describe(plan.decoder.name)
    notices = [f"A file was passed over. {error}" for error in found.unreadable.values()]
    if not plan.has_cache:
        notices.append(
            f"{decoder} has no cache, so it is slow on long outputs. {EXPORT_AGAIN} for full speed."
        )
    if plan.decoder.is_headless and FAMILIES[config["model_type"]].logits_bias == "zeros":
        notices.append(
            f"{decoder} has no output head, so its embedding is used instead. That is exact unless the "
            "checkpoint's final_logits_bias, which is normally all zeros, was changed."
        )
    for graph in plan.graphs:
        if graph.precision != plan.precision:
            notices.append(
                f"{graph.name} is {graph.precision}, and is used with a decoder in {plan.precision}."
            )
    if found.location.file is None and _has_rivals(found.location, plan):
        notices.append(
            f"{found.location.label} seems to hold several models, and {plan.decoder.name} is used. "
            "To choose another, pass its decoder's file."
        )
    return notices


def _has_rivals(location: Location, plan: Plan) -> bool:
    used = plan.decoder.name
    peers = [name for name in location.graph_names() if names.role_words(name) == names.role_words(used)]
    models = {(posixpath.dirname(name), names.model_label(name)) for name in peers}
    return bool(names.role_words(used)) and len(models) > 1

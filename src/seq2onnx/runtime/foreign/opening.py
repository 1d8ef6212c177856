"""From another tool's files to everything that a model needs."""

from __future__ import annotations

import posixpath
import warnings
from pathlib import Path
from typing import NamedTuple

from seq2onnx.errors import FolderError, Seq2OnnxWarning
from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.cores import usable_cores
from seq2onnx.runtime.foreign import names
from seq2onnx.runtime.foreign.engine import ForeignEngine
from seq2onnx.runtime.foreign.heads import ZERO_BIAS_TYPES, why_head_is_lost
from seq2onnx.runtime.foreign.plans import EXPORT_AGAIN, Plan, Survey, survey
from seq2onnx.runtime.foreign.sidecars import Sidecars
from seq2onnx.runtime.ort.sessions import Device, SessionSettings
from seq2onnx.storage.hub import locate
from seq2onnx.storage.location import Place, find_place
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.config import Json


class Opened(NamedTuple):
    """In the order that `Model` takes them. `engine.plan` has the `kind`, `precision` and `graphs`."""

    engine: ForeignEngine
    tokenizer: Tokenizer
    defaults: GenerationOptions


def open_foreign(
    model: str | Path | Place,
    precision: str | None = None,
    *,
    device: str = "cpu",
    threads: int | None = None,
    revision: str | None = None,
    tokenizer: str | Path | None = None,
) -> Opened:
    """Open a folder or an ONNX file, on disk or on the Hub. The arguments are those of `load`."""
    settings = SessionSettings(threads or usable_cores(), Device.named(device), fuse=True)
    place = model if isinstance(model, Place) else find_place(model, revision)
    found = survey(place, precision)
    plan = next(iter(found.plans(precision)), None)
    if plan is None:
        raise found.why_none(precision)
    sidecars = Sidecars(place, plan.decoder.name, None if tokenizer is None else locate(tokenizer))
    config = sidecars.config()
    if plan.decoder.is_headless and (reason := why_head_is_lost(plan.decoder, config)):
        raise FolderError(
            f"{place.describe(plan.decoder.name)} has no output head: it gives hidden states, not logits, "
            f"and {reason}. Any text from it would be nonsense. {EXPORT_AGAIN}."
        )
    vocabulary, defaults = sidecars.tokenizer(), sidecars.defaults()
    engine = ForeignEngine(plan, place.fetch_whole(plan.graphs), config, settings)
    for notice in _notices(found, plan, config):
        warnings.warn(notice, Seq2OnnxWarning, stacklevel=3)
    return Opened(engine, vocabulary, defaults)


def _notices(found: Survey, plan: Plan, config: Json) -> list[str]:
    decoder = found.place.describe(plan.decoder.name)
    notices = [f"A file was passed over. {error}" for error in found.unreadable.values()]
    if not plan.has_cache:
        notices.append(
            f"{decoder} has no cache, so it is slow on long outputs. {EXPORT_AGAIN} for full speed."
        )
    if plan.decoder.is_headless and config.get("model_type") in ZERO_BIAS_TYPES:
        notices.append(
            f"{decoder} has no output head, so its embedding is used instead. That is exact unless the "
            "checkpoint's final_logits_bias, which is normally all zeros, was changed."
        )
    for graph in plan.graphs:
        if graph.precision != plan.precision:
            notices.append(
                f"{graph.name} is {graph.precision}, and is used with a decoder in {plan.precision}."
            )
    if found.place.file is None and _has_rivals(found.place, plan):
        notices.append(
            f"{found.place.label} seems to hold several models, and {plan.decoder.name} is used. "
            "To choose another, pass its decoder's file."
        )
    return notices


def _has_rivals(place: Place, plan: Plan) -> bool:
    used = plan.decoder.name
    peers = [name for name in place.graph_names() if names.role_words(name) == names.role_words(used)]
    models = {(posixpath.dirname(name), names.model_label(name)) for name in peers}
    return bool(names.role_words(used)) and len(models) > 1

"""Fills an empty folder with a checked export."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from seq2onnx.convert import samples
from seq2onnx.convert.checkpoint import Checkpoint
from seq2onnx.convert.shortlist import LEAST_VOCABULARY, ShortlistTexts
from seq2onnx.convert.sidecars import write_sidecars
from seq2onnx.convert.single_files import SingleFileWriter, Wanted
from seq2onnx.convert.spec import Classifier, Spec, shapes_of
from seq2onnx.convert.trim import TrimTo, trim_export
from seq2onnx.convert.write import Progress, write_graphs
from seq2onnx.errors import OptionError, TokenizerError, notify
from seq2onnx.exporting.card import write_card
from seq2onnx.formats.manifest import FileRecord, Manifest
from seq2onnx.options import read_defaults
from seq2onnx.sources.hub import Source
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.verify.self_check import check_export


@dataclass(frozen=True)
class Recipe:
    """The caller's choices of what to export from a checkpoint, and how."""

    precisions: list[str]
    tokenizer: Source | None = None
    single_files: Wanted = field(default_factory=Wanted)
    calibration: list[str] | None = None
    shortlist: ShortlistTexts | None = None
    trim_to: TrimTo | None = None
    check: bool = True
    generation: dict[str, Any] = field(default_factory=dict)
    threads: int | None = None


def build(
    folder: Path,
    source: Source,
    checkpoint: Checkpoint,
    spec: Spec,
    recipe: Recipe,
    progress: Progress | None,
) -> None:
    """Write an export's settings, graphs and card into a folder, check them, and write the manifest last."""
    write_sidecars(folder, checkpoint, spec, recipe.precisions, recipe.tokenizer, recipe.generation)
    if spec.classifier:
        _check_classifier(spec.classifier, recipe, Tokenizer.load(folder))
    if recipe.trim_to:
        spec = trim_export(folder, spec, recipe.trim_to)
    tokenizer, defaults = Tokenizer.load(folder), read_defaults(folder)
    # Some combinations are impossible only together with the checkpoint's own settings.
    defaults.merge(recipe.generation)
    _warn_of_a_larger_tokenizer(tokenizer, shapes_of(spec).source_vocabulary)
    shortlist = _worthwhile(recipe.shortlist, shapes_of(spec).target_vocabulary)
    progress = progress or (lambda label, done, total: None)
    origin = Path(source.name).name if source.is_local else source.name, source.revision
    graphs = write_graphs(
        spec,
        folder,
        tokenizer,
        defaults,
        recipe.precisions,
        single_files=SingleFileWriter(recipe.single_files, spec, folder, tokenizer, defaults, origin),
        calibration=recipe.calibration,
        shortlist=shortlist.fitted if shortlist else (),
        report=progress,
    )
    manifest = Manifest(*origin, spec.family, shapes_of(spec), precisions=graphs, files={}, checks={})
    manifest = replace(manifest, is_classifier=spec.classifier is not None)
    write_card(folder, manifest, tokenizer, defaults, recipe.single_files)

    label = "Checking" if recipe.check else "Hashing"
    progress(label, 0, 1)
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    with ThreadPoolExecutor(min(4, recipe.threads or 4)) as pool:  # the files are hashed while the check runs
        records = {name: pool.submit(FileRecord.of, paths[name]) for name in sorted(paths)}
        checks = {}
        if recipe.check:
            held_out = shortlist.held_out if shortlist else ()
            checks = check_export(spec, folder, manifest, tokenizer, defaults, recipe.threads, held_out)
    progress(label, 1, 1)
    files = {name: record.result() for name, record in records.items()}
    replace(manifest, files=files, checks=checks).write(folder)


def _check_classifier(classifier: Classifier, recipe: Recipe, tokenizer: Tokenizer) -> None:
    """Refuse the choices that only a generating model has, and a tokenizer that does not suit the head."""
    if recipe.single_files != Wanted() or recipe.shortlist or recipe.trim_to:
        raise OptionError.naming(
            "A classifier is exported as one graph with its whole vocabulary. Leave out `single_file`, "
            "`with_tokenizer`, `shortlist`, `trim_to` and `trim_to_scripts`."
        )
    if classifier.end_token not in tokenizer.encode_samples([""])[0]:
        raise TokenizerError(
            f"The classification head reads the end token, {classifier.end_token}, and the tokenizer adds "
            "none to a text. Name the tokenizer that the model was trained with, with --tokenizer."
        )


def _worthwhile(shortlist: ShortlistTexts | None, vocabulary: int) -> ShortlistTexts | None:
    """Return the shortlist's texts, or None with a notice if the vocabulary is too small for one to pay."""
    if shortlist and vocabulary < LEAST_VOCABULARY:
        notify(
            f"The export has no shortlist: one saves time from {LEAST_VOCABULARY:,} tokens, "
            f"and this vocabulary has {vocabulary:,}."
        )
        return None
    return shortlist


def _warn_of_a_larger_tokenizer(tokenizer: Tokenizer, vocabulary: int) -> None:
    """Warn if the tokenizer gives ids that the model lacks.

    Only ordinary text is tried, because sound checkpoints often lack a row for a rare special token.
    """
    encoded = tokenizer.encode_samples([source for source, _ in samples.CHECK])
    if (largest := max(token for ids in encoded for token in ids)) >= vocabulary:
        notify(
            f"The tokenizer gives ids up to {largest:,} for ordinary text, but the model has only "
            f"{vocabulary:,} tokens, so most texts will be refused. Name its own tokenizer with --tokenizer."
        )

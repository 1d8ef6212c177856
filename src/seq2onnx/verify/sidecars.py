"""Compares an export's tokenizer and generation settings with those of its source checkpoint."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from seq2onnx.caching import cached_property
from seq2onnx.convert import samples
from seq2onnx.convert.checkpoint.adapter import Adapter, is_adapter
from seq2onnx.convert.checkpoint.config import read_config
from seq2onnx.convert.ctranslate2 import ImportedModel, is_ctranslate2
from seq2onnx.convert.trim.renumbering import renumber_settings
from seq2onnx.errors import CheckpointError
from seq2onnx.formats.families import transformers_major
from seq2onnx.formats.json_files import Json
from seq2onnx.formats.trimming import Trimming
from seq2onnx.options import GenerationOptions
from seq2onnx.options.defaults import as_options, generation_config
from seq2onnx.options.generation import LENGTH_LIMITS, SAMPLING
from seq2onnx.sources.hub import Source, read_json
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.config import FILE_NAMES, has_vocabulary, read_tokenizer_config
from seq2onnx.verify.report import Finding
from seq2onnx.verify.subjects import Settings

_IDS_AT_ONCE, _KEPT_IDS_AT_ONCE = 64, 8
_SHOWN = reprlib.Repr()
_SHOWN.maxlist, _SHOWN.maxstring = 8, 60
_REMEDY = "Export the source again, without --tokenizer."


@dataclass(frozen=True)
class SourceSidecars:
    """A checkpoint's config, generation settings and tokenizer. An adapter falls back on its base model's."""

    source: Source

    @cached_property
    def _imported(self) -> ImportedModel | None:
        return ImportedModel(self.source) if is_ctranslate2(self.source) else None

    @cached_property
    def _holders(self) -> tuple[Source, ...]:
        """The folders in which a file is looked for, in order. The last has the config."""
        if self._imported:
            return (self._imported.as_checkpoint().base,)
        return self.source, Adapter(self.source).locate_base() if is_adapter(self.source) else self.source

    @cached_property
    def config(self) -> Json:
        """Read the checkpoint's config.json."""
        try:
            return read_config(self._holders[-1])
        except CheckpointError:  # other tools export families that we do not
            return read_json(self._holders[-1], "config.json")

    @cached_property
    def generation(self) -> Json | None:
        """Read the checkpoint's generation_config.json, if it has one."""
        holders = [each for each in self._holders if "generation_config.json" in each.files()]
        return read_json(holders[0], "generation_config.json") if holders else None

    @cached_property
    def tokenizer_files(self) -> dict[str, Path] | None:
        """Fetch the checkpoint's tokenizer files, if it has a vocabulary."""
        for holder in self._holders:
            if has_vocabulary(files := holder.fetch_present(FILE_NAMES), self.config):
                # Tokens between spaces are what a CTranslate2 model gets for want of a tokenizer.
                return None if read_tokenizer_config(files, self.config).kind.algorithm == "spaces" else files
        return None

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """Load the checkpoint's tokenizer, if it has one."""
        files = self.tokenizer_files
        return None if files is None else Tokenizer(files, self.config, self.generation or self.config)


def check_tokenizer(
    source: SourceSidecars, export: Settings, texts: list[str] | None, with_transformers: bool
) -> Finding:
    """Check that an export's tokenizer encodes and decodes as its source's does.

    Our reader compares the whole vocabulary. Transformers then checks that reader, on fewer texts.
    """
    theirs, ours, src_lang = source.tokenizer, export.tokenizer, export.overrides.get("src_lang")
    assert theirs is not None and source.tokenizer_files is not None
    config = read_tokenizer_config(source.tokenizer_files, source.config)
    plain = [*(texts or ()), *(text for pair in (*samples.CHECK, *samples.CALIBRATION) for text in pair)]
    if export.trimming:
        return _check_kept_tokens(theirs, ours, export.trimming, plain)
    probes = [*plain, *(f"a {token.content} b{token.content}c" for token in config.added)]
    vocabulary = export.limits.target_vocabulary
    runs = _runs_of_ids(vocabulary, _IDS_AT_ONCE)

    def encode(tokenizer: Tokenizer, batch: Sequence[str]) -> list[list[int]]:
        return tokenizer.encode(batch, src_lang) if src_lang else tokenizer.encode_samples(batch)

    def differences() -> Iterator[str]:
        for run in runs:
            if theirs.decode(run) != ours.decode(run):
                rows = [[index] for index in run] + [list(run)]
                yield from _decoding_differences(rows, theirs.decode, ours)
        words = [*probes, *map(theirs.decode, runs)]
        yield from _encoding_differences(words, encode(theirs, words), encode(ours, words))
        their_prefixes = [theirs.encode_prefix(text) for text in plain]
        yield from _encoding_differences(plain, their_prefixes, [ours.encode_prefix(text) for text in plain])

    if difference := next(differences(), None):
        return Finding("tokenizer", f"{difference}. {_REMEDY}")
    count = len(probes) + len(runs)
    summary = f"the same text for all {vocabulary:,} ids, and the same ids for {count:,} texts"
    # Transformers would take SMaLL-100's tokenizer for M2M100's.
    has_oracle = with_transformers and not config.is_small100
    if has_oracle and (oracle := _transformers_tokenizer(source, config.is_slow, src_lang)) is not None:
        expected = oracle(probes, verbose=False)["input_ids"]
        targets = [*map(ours.encode_prefix, plain[-2 * len(samples.CALIBRATION) :])]
        wrong = list(_encoding_differences(probes, expected, encode(ours, probes)))
        wrong += _decoding_differences(
            targets, lambda ids: oracle.decode(ids, skip_special_tokens=True), ours
        )
        if wrong:
            return Finding("tokenizer", f"through Transformers, {wrong[0]}")
        summary += f", {len(probes):,} of them through Transformers too"
    return Finding("tokenizer", summary, passed=True)


def _check_kept_tokens(theirs: Tokenizer, ours: Tokenizer, trimming: Trimming, texts: list[str]) -> Finding:
    """Check a trimmed tokenizer: each id means what it did, and a text of kept tokens is split as it was."""
    old = trimming.target_ids
    runs = _runs_of_ids(len(old), _KEPT_IDS_AT_ONCE)
    wrong = [
        f"the ids {list(run)} are {ours.decode(run)!r} in the export, but {text!r} in the source"
        for run in runs
        if (text := theirs.decode(old[at] for at in run)) != ours.decode(run)
    ]
    texts, kept = [*texts, *map(ours.decode, runs)], set(trimming.source_ids)
    rows = zip(texts, theirs.codec.split(texts, False), ours.codec.split(texts, False), strict=True)
    covered = [(text, expected, found) for text, expected, found in rows if kept.issuperset(expected)]
    wrong += [
        f"{text!r} is split differently in the export"
        for text, expected, found in covered
        if [trimming.source_ids[at] for at in found] != expected
    ]
    summary = f"the same text for all {len(old):,} kept ids, and the same split of {len(covered):,} texts"
    return Finding("tokenizer", wrong[0] if wrong else summary, passed=not wrong)


def _runs_of_ids(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def _encoding_differences(
    texts: list[str], expected: list[list[int]], found: list[list[int]]
) -> Iterator[str]:
    for text, theirs, ours in zip(texts, expected, found, strict=True):
        if theirs != ours:
            at = next((i for i, (a, b) in enumerate(zip(theirs, ours, strict=False)) if a != b), 0)
            yield (
                f"{_SHOWN.repr(text)} has the ids {_SHOWN.repr(theirs[at:])} from token {at + 1} in the "
                f"source, but {_SHOWN.repr(ours[at:])} in the export"
            )


def _decoding_differences(
    rows: Iterable[list[int]], decode: Callable[[list[int]], str], ours: Tokenizer
) -> Iterator[str]:
    for ids in rows:
        if (expected := decode(ids)) != (found := ours.decode(ids)):
            yield (
                f"the ids {_SHOWN.repr(ids)} are {_SHOWN.repr(expected)} in the source, "
                f"but {_SHOWN.repr(found)} in the export"
            )


def _transformers_tokenizer(source: SourceSidecars, is_slow: bool, src_lang: str | None) -> Any:
    """Load a checkpoint's tokenizer in Transformers, or return None if that cannot be done faithfully.

    Transformers 4 and 5 tokenize differently, so only the release that saved the model will do.
    """
    import transformers

    installed = transformers_major({"transformers_version": transformers.__version__})
    if installed != max(4, transformers_major(source.config)):
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(  # type: ignore[no-untyped-call]
            source.source.name,
            revision=source.source.revision,
            subfolder=source.source.subfolder,
            trust_remote_code=False,
            use_fast=not is_slow,  # converting a slow tokenizer changes its ids around added tokens
            **({"src_lang": src_lang} if src_lang else {}),
        )
    except Exception:  # they have no common base; the summary then does not name Transformers
        return None


def check_generation(source: SourceSidecars, export: Settings) -> Finding:
    """Check that an export's generation settings are its source's, apart from those given to the export."""
    most = export.limits.target_length
    given = {key: value for key, value in export.overrides.items() if key not in ("src_lang", "tgt_lang")}
    settings = generation_config(source.config, source.generation, given, most)
    tokenizer = source.tokenizer or export.tokenizer
    if export.trimming:
        new_ids = {old: index for index, old in enumerate(export.trimming.target_ids)}
        settings, tokenizer = renumber_settings(settings, new_ids), export.tokenizer
    options = replace(as_options(settings), prefix=given.get("prefix") or "")
    if tgt_lang := export.overrides.get("tgt_lang"):
        options = replace(options, tgt_lang=tgt_lang)
    expected = _in_effect(options, tokenizer, most)
    found = _in_effect(export.defaults, export.tokenizer, most)
    differences = [
        f"{name} is {_SHOWN.repr(value)} in the source, but {_SHOWN.repr(found[name])} in the export"
        for name, value in expected.items()
        if value != found[name]
    ]
    summary = "; ".join(differences) or "the same settings"
    if differences and export.may_hide_overrides:
        summary += ". This export does not record its flags, which may be the cause"
    elif export.overrides and not export.may_hide_overrides:
        summary += f", apart from those given to the export: {', '.join(export.overrides)}"
    return Finding("generation settings", summary, passed=not differences or export.may_hide_overrides)


def _in_effect(options: GenerationOptions, tokenizer: Tokenizer, most: int | None) -> Json:
    """Return generation settings in one spelling, so that two sets with the same effect compare equal."""
    options = tokenizer.apply_target_language(options)
    settings = asdict(replace(options, src_lang=None, tgt_lang=None))
    least, longest = options.length_limits()
    settings |= dict.fromkeys(name for names in LENGTH_LIMITS for name in names)
    settings |= {"min_length": max(least, 1), "max_length": min(longest, most or longest)}
    return settings if options.do_sample else settings | dict.fromkeys(SAMPLING)

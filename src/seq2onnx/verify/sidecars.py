"""An export's tokenizer and generation settings against its source's. Right logits need both to give text."""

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
from seq2onnx.convert.trim.renumbering import renumber_settings
from seq2onnx.errors import CheckpointError
from seq2onnx.formats.families import transformers_major
from seq2onnx.formats.json_files import Json
from seq2onnx.options import GenerationOptions
from seq2onnx.options.defaults import as_options, generation_config
from seq2onnx.options.generation import LENGTH_LIMITS, SAMPLING
from seq2onnx.sources.hub import Source, read_json
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.config import FILE_NAMES, has_vocabulary, read_tokenizer_config
from seq2onnx.verify.report import CheckResult
from seq2onnx.verify.subjects import Subject
from seq2onnx.verify.trimming import check_kept_tokens

_IDS_AT_ONCE = 64
_SHOWN = reprlib.Repr()
_SHOWN.maxlist, _SHOWN.maxstring = 8, 60
_REMEDY = "Export the source again, without --tokenizer."


@dataclass(frozen=True)
class SourceSidecars:
    """An adapter takes the files that it lacks from its base model."""

    source: Source

    @cached_property
    def _base(self) -> Source:
        return Adapter(self.source).locate_base() if is_adapter(self.source) else self.source

    @cached_property
    def config(self) -> Json:
        try:
            return read_config(self._base)
        except CheckpointError:  # other tools export families that we do not
            return read_json(self._base, "config.json")

    @cached_property
    def generation(self) -> Json | None:
        holders = [each for each in (self.source, self._base) if "generation_config.json" in each.files()]
        return read_json(holders[0], "generation_config.json") if holders else None

    @cached_property
    def tokenizer_files(self) -> dict[str, Path] | None:
        found = (each.fetch_present(FILE_NAMES) for each in (self.source, self._base))
        return next((files for files in found if has_vocabulary(files, self.config)), None)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        files = self.tokenizer_files
        return None if files is None else Tokenizer(files, self.config, self.generation or self.config)


def check_tokenizer(
    source: SourceSidecars, subject: Subject, texts: list[str] | None, with_transformers: bool
) -> CheckResult:
    """Our reader compares the whole vocabulary. Transformers then checks that reader, on fewer texts."""
    theirs, ours, src_lang = source.tokenizer, subject.tokenizer, subject.overrides.get("src_lang")
    assert theirs is not None and source.tokenizer_files is not None
    config = read_tokenizer_config(source.tokenizer_files, source.config)
    plain = [*(texts or ()), *(text for pair in (*samples.CHECK, *samples.CALIBRATION) for text in pair)]
    if subject.trimming:
        return check_kept_tokens(theirs, ours, subject.trimming, plain)
    probes = [*plain, *(f"a {token.content} b{token.content}c" for token in config.added)]
    vocabulary = subject.limits.target_vocabulary
    runs = [
        range(start, min(start + _IDS_AT_ONCE, vocabulary)) for start in range(0, vocabulary, _IDS_AT_ONCE)
    ]

    def encode(tokenizer: Tokenizer, batch: Sequence[str]) -> list[list[int]]:
        return tokenizer.encode(batch, src_lang) if src_lang else tokenizer.encode_samples(batch)

    def differences() -> Iterator[str]:
        for run in runs:
            if theirs.decode(run) != ours.decode(run):
                yield from _decoding_differences(
                    [*([index] for index in run), list(run)], theirs.decode, ours
                )
        words = [*probes, *map(theirs.decode, runs)]
        yield from _encoding_differences(words, encode(theirs, words), encode(ours, words))
        yield from _encoding_differences(
            plain, [*map(theirs.encode_prefix, plain)], [*map(ours.encode_prefix, plain)]
        )

    if difference := next(differences(), None):
        return CheckResult("source", "tokenizer", False, f"{difference}. {_REMEDY}")
    summary = (
        f"the same text for all {vocabulary:,} ids, and the same ids for {len(probes) + len(runs):,} texts"
    )
    if (
        with_transformers
        and not config.is_small100  # Transformers would take it for M2M100's
        and (oracle := _transformers_tokenizer(source, config.is_slow, src_lang)) is not None
    ):
        expected = oracle(probes, verbose=False)["input_ids"]
        targets = [*map(ours.encode_prefix, plain[-2 * len(samples.CALIBRATION) :])]
        for difference in (
            *_encoding_differences(probes, expected, encode(ours, probes)),
            *_decoding_differences(targets, lambda ids: oracle.decode(ids, skip_special_tokens=True), ours),
        ):
            return CheckResult("source", "tokenizer", False, f"through Transformers, {difference}")
        summary += f", {len(probes):,} of them through Transformers too"
    return CheckResult("source", "tokenizer", True, summary)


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
    """The class that trained the model. None if this Transformers lacks it: 4 and 5 tokenize differently."""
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


def check_generation(source: SourceSidecars, subject: Subject) -> CheckResult:
    most = subject.limits.target_length
    given = {key: value for key, value in subject.overrides.items() if key not in ("src_lang", "tgt_lang")}
    settings = generation_config(source.config, source.generation, given, most)
    tokenizer = source.tokenizer or subject.tokenizer
    if subject.trimming:
        new_ids = {old: index for index, old in enumerate(subject.trimming.target_ids)}
        settings, tokenizer = renumber_settings(settings, new_ids), subject.tokenizer
    options = replace(as_options(settings), prefix=given.get("prefix") or "")
    if tgt_lang := subject.overrides.get("tgt_lang"):
        options = replace(options, tgt_lang=tgt_lang)
    expected, found = (
        _in_effect(options, tokenizer, most),
        _in_effect(subject.defaults, subject.tokenizer, most),
    )
    differences = [
        f"{name} is {_SHOWN.repr(value)} in the source, but {_SHOWN.repr(found[name])} in the export"
        for name, value in expected.items()
        if value != found[name]
    ]
    summary = "; ".join(differences) or "the same settings"
    if differences and subject.may_hide_overrides:
        summary += ". This export does not record its flags, which may be the cause"
    elif subject.overrides and not subject.may_hide_overrides:
        summary += f", apart from those given to the export: {', '.join(subject.overrides)}"
    return CheckResult(
        "source", "generation settings", not differences or subject.may_hide_overrides, summary
    )


def _in_effect(options: GenerationOptions, tokenizer: Tokenizer, most: int | None) -> Json:
    """Each setting, in one spelling."""
    options = tokenizer.apply_target_language(options)
    settings = asdict(replace(options, src_lang=None, tgt_lang=None))
    least, longest = options.length_limits()
    settings |= dict.fromkeys(name for names in LENGTH_LIMITS for name in names)
    settings |= {"min_length": max(least, 1), "max_length": min(longest, most or longest)}
    return settings if options.do_sample else settings | dict.fromkeys(SAMPLING)

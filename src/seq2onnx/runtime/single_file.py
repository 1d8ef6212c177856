"""One of our single files, named on its own. It holds its search, so there are no steps to schedule."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from seq2onnx.caching import cached_property
from seq2onnx.errors import InputError, OptionError, TokenizerError
from seq2onnx.formats.manifest import Manifest
from seq2onnx.formats.single_file import SingleFile
from seq2onnx.options import GenerationOptions, read_defaults
from seq2onnx.results import Hypothesis, Result
from seq2onnx.runtime import notices
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.foreign.data_files import fetch_whole
from seq2onnx.runtime.foreign.graphs import Graph
from seq2onnx.runtime.foreign.plans import Scan
from seq2onnx.runtime.foreign.sidecars import Sidecars
from seq2onnx.runtime.inputs import InputTokenizer, is_blank, is_missing
from seq2onnx.runtime.ort import single_file
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.protocol import Limits
from seq2onnx.runtime.runner import OnDone
from seq2onnx.sources.hub import Source
from seq2onnx.sources.location import Location
from seq2onnx.tokenizer import Tokenizer

# Finished rows stay in a batch until its last one ends.
_BATCH_SIZE = 16


@dataclass(frozen=True)
class SingleFileLocation:
    location: Location
    name: str
    record: SingleFile
    manifest: Manifest | None  # of the export that it still lies in

    @classmethod
    def at(cls, location: Location) -> SingleFileLocation | None:
        """None for anything else. A file on the Hub is downloaded only if it is likely to be ours."""
        source, name = location.source, location.file
        if name is None:
            return None
        manifest = source.manifest() if Location(source).kind == "export" else None
        listed = manifest.single_files() if manifest else {}
        if not (source.is_local or name in listed or posixpath.basename(name).startswith("text_model")):
            return None
        path = source.fetch(name)
        record = SingleFile.read(path)
        if record is None and manifest and name in listed:  # from before these files held a record
            options = read_defaults(source.fetch("generation_config.json").parent)
            origin, is_text = (manifest.source, manifest.revision), name.startswith("text_")
            record = SingleFile(*origin, listed[name], manifest.shapes, is_text, asdict(options), [])
        return cls(location, name, record, manifest if name in listed else None) if record else None

    @cached_property
    def graph(self) -> Graph:
        found = Scan(self.location)
        found.read(self.name)
        if found.unreadable:
            raise found.unreadable[self.name]
        return found.graphs[0]

    def fetch(self) -> Path:
        """With its data file, if it has one."""
        return fetch_whole(self.location, [self.graph]) / self.name

    def tokenizer(self, supplier: Source | None) -> Tokenizer | None:
        """The supplier's, or the one that belongs to the file. A text model may have none but its own."""
        if supplier is None and self.record.with_tokenizer and self.manifest is None:
            return None
        if supplier is None and self.location.folder_with(["tokenizer.json"], self.name) is None:
            raise TokenizerError(
                f"{self.location.label} takes token ids, and has no tokenizer beside it. Name its exported "
                "folder or its checkpoint with --tokenizer, or export with --with-tokenizer."
            )
        return Sidecars(Location(supplier) if supplier else self.location, self.name).tokenizer()


class Answer(NamedTuple):
    source: list[int]
    sequence: list[int]  # from the start token to the end token
    score: float
    text: str


class SingleFileRunner:
    def __init__(
        self, file: SingleFileLocation, session: SessionSettings, tokenizer: Tokenizer | None
    ) -> None:
        self.file, self.tokenizer, self.limits = file, tokenizer, Limits.of(file.record.shapes)
        self._session = session.open(file.fetch())
        self.defaults = GenerationOptions(**file.record.generation)
        if tokenizer and not file.record.with_tokenizer:
            self.defaults = tokenizer.apply_target_language(self.defaults)
        self.settable = single_file.input_names(self._session) & {"max_new_tokens", "num_beams", "tgt_lang"}
        self.settable.add("output_scores")
        if not file.record.with_tokenizer:
            self.settable |= {"prefix", "src_lang", "max_input_tokens", "truncation"}
            if tokenizer and any(tokenizer.tagged("", code) for code in tokenizer.target_languages()[:1]):
                self.settable.add("tgt_lang")
        elif not self.defaults.prefix:
            self.settable.add("prefix")

    def settings(self, given: Mapping[str, Any]) -> DecodingSettings:
        options = self.defaults.merge(given)
        differing = [name for name in given if getattr(options, name) != getattr(self.defaults, name)]
        if fixed := ", ".join(f"`{name}`" for name in differing if name not in self.settable):
            more = (
                ""
                if "num_beams" in self.settable
                else " --required-inputs lets each call set length and beams."
            )
            raise OptionError.naming(
                f"{{}} has its settings built in, and cannot change {fixed}. "
                f"Name the exported folder instead, or export again with that setting.{more}",
                self.file.name,
            )
        return DecodingSettings(replace(options, do_sample=False, num_return_sequences=1), self.limits)

    def generate(
        self, texts: Sequence[object], given: Mapping[str, Any], progress: OnDone | None = None
    ) -> list[Result]:
        settings, results = self.settings(given), dict[int, Result]()
        found: list[list[notices.Notice]] = []
        order = [at for at, text in enumerate(texts) if not (is_blank(text) or is_missing(text))]
        order.sort(key=lambda at: len(str(texts[at])))
        for start in range(0, len(order), _BATCH_SIZE):
            batch = order[start : start + _BATCH_SIZE]
            try:
                answers = self.answers([texts[at] for at in batch], settings)
            except InputError:
                answers = list(self._one_by_one(texts, batch, settings))
            results |= {at: _result(answer, settings) for at, answer in zip(batch, answers, strict=True)}
            if self.tokenizer:
                found += [
                    notices.about_outputs(self.tokenizer, each.source, [each.sequence[1:]], settings.options)
                    for each in answers
                ]
            if progress:
                progress(len(results), len(order))
        notices.warn(found)
        blank = Result("", [], None, "stop", [Hypothesis("", [], None, "stop")])
        return [results.get(at, blank) for at in range(len(texts))]

    def _one_by_one(
        self, texts: Sequence[object], batch: list[int], settings: DecodingSettings
    ) -> Iterator[Answer]:
        """The graph does not say which row it refuses."""
        for at in batch:
            try:
                yield from self.answers([texts[at]], settings)
            except InputError as error:
                raise error if len(texts) == 1 else InputError.naming("At index {}: {}", at, error) from None

    def answers(self, texts: Sequence[object], settings: DecodingSettings) -> list[Answer]:
        """One call of the graph."""
        options, tokenizer = settings.options, self.tokenizer
        new_tokens = options.max_new_tokens if "max_new_tokens" in self.settable else None
        if self.file.record.with_tokenizer:
            if not all(isinstance(text, str) for text in texts):
                raise InputError(
                    f"{self.file.name} takes only text. For token ids, load the exported folder."
                )
            prefix = "" if self.defaults.prefix else options.prefix
            feed = single_file.text_feed([f"{prefix}{text}" for text in texts], options.tgt_lang)
            outputs = single_file.run(self._session, feed, new_tokens, options.num_beams)
            sources = outputs["input_ids"].tolist()
        else:
            sources = self._tokenize(texts, options)
            outputs = single_file.run(
                self._session, single_file.ids_feed(sources), new_tokens, options.num_beams
            )
        rows = [
            single_file.without_padding(row, options.eos_token_id) for row in outputs["sequences"].tolist()
        ]
        if "output" in outputs:
            decoded = single_file.from_bytes(outputs["output"])
        else:
            assert tokenizer
            decoded = [tokenizer.decode(row[1:]) for row in rows]
        return list(map(Answer, sources, rows, outputs["scores"].tolist(), decoded))

    def _tokenize(self, texts: Sequence[object], options: GenerationOptions) -> list[list[int]]:
        assert self.tokenizer
        reader, sources = InputTokenizer(self.tokenizer, self.limits, options), []
        for ids in reader.tokenize(texts):
            if isinstance(ids, InputError):
                raise ids
            sources.append(ids)
        notices.warn(list(map(reader.notices, texts, sources)))
        return sources


def _result(answer: Answer, settings: DecodingSettings) -> Result:
    reason = settings.finish_reason(answer.sequence[-1], len(answer.sequence)) or "length"
    is_scored = settings.options.num_beams > 1 or settings.options.output_scores
    fields = answer.text, answer.sequence[1:], answer.score if is_scored else None, reason
    return Result(*fields, [Hypothesis(*fields)])

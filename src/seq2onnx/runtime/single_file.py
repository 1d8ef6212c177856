"""Finds and runs a model.onnx or text_model.onnx. It holds its search, so there are no steps to schedule."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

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
from seq2onnx.runtime.foreign.reader import read_graph
from seq2onnx.runtime.foreign.sidecars import Sidecars
from seq2onnx.runtime.inputs import InputTokenizer, all_usable, is_blank, is_missing
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.ort.single_file import Answer, ids_feed, input_names, read_answers, run, text_feed
from seq2onnx.runtime.protocol import Limits
from seq2onnx.runtime.runner import OnDone
from seq2onnx.sources.hub import Source
from seq2onnx.sources.location import Location
from seq2onnx.tokenizer import Tokenizer

# Finished rows stay in a batch until its last one ends.
_BATCH_SIZE = 16


@dataclass(frozen=True)
class SingleFileLocation:
    """The location of a model.onnx or text_model.onnx, with the export record stored in that file."""

    location: Location
    name: str
    record: SingleFile
    manifest: Manifest | None  # of the export that it still lies in

    @classmethod
    def at(cls, location: Location) -> SingleFileLocation | None:
        """Return the model.onnx or text_model.onnx that a location names, or None for anything else.

        A file on the Hub is downloaded only if it is likely to be ours.
        """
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
        """Read the inputs, outputs and nodes of a one-file model's ONNX graph, without its weights."""
        return read_graph(self.location.source.fetch(self.name), self.name)

    def fetch(self) -> Path:
        """Fetch a one-file model's ONNX graph and any external data, and return the graph's local path."""
        return fetch_whole(self.location, [self.graph]) / self.name

    def tokenizer(self, supplier: Source | None) -> Tokenizer | None:
        """Load the tokenizer of a one-file model: that of `supplier`, or else the one beside the file.

        Return None for a text model that has only its built-in tokenizer.
        """
        if supplier is None and self.record.with_tokenizer and self.manifest is None:
            return None
        if supplier is None and self.location.folder_with(["tokenizer.json"], self.name) is None:
            raise TokenizerError(
                f"{self.location.label} takes token ids, and has no tokenizer beside it. Name its exported "
                "folder or its checkpoint with --tokenizer, or export with --with-tokenizer."
            )
        return Sidecars(Location(supplier) if supplier else self.location, self.name).tokenizer()


def built_in_search(options: GenerationOptions, limits: Limits) -> DecodingSettings:
    """Return the options that a one-file model's built-in search really uses: no sampling, and one output."""
    return DecodingSettings(replace(options, do_sample=False, num_return_sequences=1), limits)


class SingleFileRunner:
    """Generates with an ONNX file that holds its own search. A caller may change the `settable` options."""

    def __init__(
        self, file: SingleFileLocation, session: SessionSettings, tokenizer: Tokenizer | None
    ) -> None:
        self.file, self.tokenizer, self.limits = file, tokenizer, Limits.of(file.record.shapes)
        self._session = session.open(file.fetch())
        self.defaults = GenerationOptions(**file.record.generation)
        if tokenizer and not file.record.with_tokenizer:
            self.defaults = tokenizer.apply_target_language(self.defaults)
        self.settable = input_names(self._session) & {"max_new_tokens", "num_beams", "tgt_lang"}
        self.settable.add("output_scores")
        if not file.record.with_tokenizer:
            self.settable |= {"prefix", "src_lang", "max_input_tokens", "truncation"}
            if tokenizer and any(tokenizer.languages.tags()):
                self.settable.add("tgt_lang")
        elif not self.defaults.prefix:
            self.settable.add("prefix")

    def settings(self, given: Mapping[str, Any]) -> DecodingSettings:
        """Merge a caller's options with a one-file model's defaults, and refuse any that it cannot change."""
        options = self.defaults.merge(given)
        differing = [name for name in given if getattr(options, name) != getattr(self.defaults, name)]
        if fixed := ", ".join(f"`{name}`" for name in differing if name not in self.settable):
            hint = " --required-inputs lets each call set length and beams."
            more = "" if "num_beams" in self.settable else hint
            raise OptionError.naming(
                f"{{}} has its settings built in, and cannot change {fixed}. "
                f"Name the exported folder instead, or export again with that setting.{more}",
                self.file.name,
            )
        return built_in_search(options, self.limits)

    def generate(
        self, texts: Sequence[object], given: Mapping[str, Any], progress: OnDone | None = None
    ) -> list[Result]:
        """Generate a result for each text, in batches of similar length. A blank text gets an empty one."""
        settings, results = self.settings(given), dict[int, Result]()
        found: list[list[notices.Notice]] = []
        order = [at for at, text in enumerate(texts) if not (is_blank(text) or is_missing(text))]
        order.sort(key=lambda at: len(str(texts[at])))
        for start in range(0, len(order), _BATCH_SIZE):
            batch = order[start : start + _BATCH_SIZE]
            try:
                answers = self.answers([texts[at] for at in batch], settings)
            except InputError:
                answers = [self._answer_alone(texts, at, settings) for at in batch]
            results |= {at: _result(answer, settings) for at, answer in zip(batch, answers, strict=True)}
            if self.tokenizer:
                found += [
                    notices.about_outputs(self.tokenizer, each.source, [each.tokens[1:]], settings)
                    for each in answers
                ]
            if progress:
                progress(len(results), len(order))
        notices.warn(found)
        blank = Result("", [], None, "stop", [Hypothesis("", [], None, "stop")])
        return [results.get(at, blank) for at in range(len(texts))]

    def _answer_alone(self, texts: Sequence[object], at: int, settings: DecodingSettings) -> Answer:
        """Rerun one text of a batch that the ONNX graph refused, since its error does not name the row."""
        try:
            return self.answers([texts[at]], settings)[0]
        except InputError as error:
            raise error if len(texts) == 1 else InputError(f"At index {at}: {error}") from None

    def answers(self, texts: Sequence[object], settings: DecodingSettings) -> list[Answer]:
        """Generate an output for each text, in one run of model.onnx or text_model.onnx."""
        options = settings.options
        if not self.file.record.with_tokenizer:
            return self._answer_through_ids(texts, options)
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"{self.file.name} takes only text. For token ids, load the exported folder.")
        prefix = "" if self.defaults.prefix else options.prefix
        feed = text_feed([f"{prefix}{text}" for text in texts], options.tgt_lang)
        outputs = run(self._session, feed, options.max_new_tokens, options.num_beams)
        return read_answers(outputs, options.eos_token_id, outputs["input_ids"].tolist())

    def _answer_through_ids(self, texts: Sequence[object], options: GenerationOptions) -> list[Answer]:
        assert self.tokenizer
        reader = InputTokenizer(self.tokenizer, self.limits, options, can_split=False)
        sources = all_usable(reader.tokenize(texts), single=True)
        notices.warn(list(map(reader.notices, texts, sources)))
        outputs = run(self._session, ids_feed(sources), options.max_new_tokens, options.num_beams)
        answers = read_answers(outputs, options.eos_token_id, sources)
        return [answer._replace(text=self.tokenizer.decode(answer.tokens[1:])) for answer in answers]


def _result(answer: Answer, settings: DecodingSettings) -> Result:
    reason = settings.finish_reason(answer.tokens[-1], len(answer.tokens)) or "length"
    is_scored = settings.options.num_beams > 1 or settings.options.output_scores
    fields = answer.text, answer.tokens[1:], answer.score if is_scored else None, reason
    return Result(*fields, [Hypothesis(*fields)])

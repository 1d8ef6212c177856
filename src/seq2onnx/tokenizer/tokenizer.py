"""Defines `Tokenizer`, which gives the ids and the text that Transformers gives for a checkpoint."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seq2onnx.caching import cached_property
from seq2onnx.errors import InputError, OptionError, TokenizerError
from seq2onnx.formats.families import image_token_ids
from seq2onnx.formats.json_files import Json, read_configs
from seq2onnx.options import GenerationOptions
from seq2onnx.options.tasks import language_pair
from seq2onnx.tokenizer.backend import JsonCodec
from seq2onnx.tokenizer.codec import open_codec
from seq2onnx.tokenizer.config import FILE_NAMES, Files, content, damaged, read_tokenizer_config
from seq2onnx.tokenizer.languages import START_OPTIONS, CodeLanguages, Frame, read_languages
from seq2onnx.tokenizer.streaming import Streamer, clean_up

if TYPE_CHECKING:
    from seq2onnx.tokenizer.chat import ChatTemplate, Message

LONE_MESSAGE: Sequence[Message] = ({"role": "user", "content": ""},)
# Anything but whitespace, control characters, and the marks of no width that editors leave behind.
VISIBLE = re.compile(r"[^\s\x00-\x1f\x7f-\x9f\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")


class Tokenizer:
    """Turns texts into a model's token ids and back, with its special tokens, languages and chat template.

    Languages are arguments and never state, so several threads can share one tokenizer.
    """

    def __init__(self, files: Files, model_config: Json, generation: Json) -> None:
        self.config = config = read_tokenizer_config(files, model_config)
        self.folder = next((path.parent for path in files.values()), None)
        self.model_config, self.generation_config = model_config, generation  # as they were saved
        self.model_max_length: float | None = config.values.get("model_max_length")
        self.codec = open_codec(files, config)
        self.languages = read_languages(self.codec, config, generation)
        self.has_language_codes = isinstance(self.languages, CodeLanguages)
        self.cleans_up: bool = config.values["clean_up_tokenization_spaces"]
        last_side = self.codec.truncation_side if isinstance(self.codec, JsonCodec) else None
        self.truncates_left: bool = config.values.get("truncation_side", last_side) == "left"
        pad = self.codec.token_id(content(config.values.get("pad_token") or ""))
        self.pad_id: int | None = generation.get("pad_token_id") if pad is None else pad
        # Transformers' pipelines and training scripts put this before each text, but `generate` does not.
        prefix = model_config.get("prefix") or generation.get("prefix")
        self.expected_prefix = prefix if isinstance(prefix, str) else ""
        self.image_ids = frozenset(image_token_ids(model_config))
        self.has_chat_template = bool(config.values.get("chat_template"))

    @classmethod
    def load(cls, folder: Path) -> Tokenizer:
        """Read the tokenizer in an exported folder or a checkpoint folder."""
        files = {name: folder / name for name in FILE_NAMES if (folder / name).is_file()}
        model_config, generation = read_configs(folder, damaged)
        if not files and not model_config.get("tokenizer_class"):
            raise TokenizerError(f"{folder} holds no tokenizer. Export the model again, with --tokenizer.")
        return cls(files, model_config, generation or model_config)

    def encode(
        self, texts: Sequence[str], src_lang: str | None = None, tgt_lang: str | None = None
    ) -> list[list[int]]:
        """Return the encoder's input ids for each text."""
        frame = self.languages.source_frame(src_lang)
        self.languages.check_target(tgt_lang)
        tagged = [self.languages.tagged(text, tgt_lang) for text in _checked(texts)]
        return _framed(self.codec.split(tagged, target=False), frame)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Return a chat's ids, as `apply_chat_template(messages, add_generation_prompt=True)` gives them."""
        return self.codec.split(_checked([self._chat_template.render(messages)]), target=False)[0]

    def chat_frame(self, messages: Sequence[Message]) -> Frame:
        """Return the ids that the chat template puts before and after the last user message's text."""
        return self._lone_chat_frame if messages is LONE_MESSAGE else self._render_frame(messages)

    @cached_property
    def _lone_chat_frame(self) -> Frame:
        return self._render_frame(LONE_MESSAGE)

    def _render_frame(self, messages: Sequence[Message]) -> Frame:
        marker = "\ue000"  # from a private area of Unicode
        before, _, after = self._chat_template.render(with_user_text(messages, marker)).rpartition(marker)
        first, last = self.codec.split(_checked([before, after]), target=False)
        return first, last

    @cached_property
    def _chat_template(self) -> ChatTemplate:
        from seq2onnx.tokenizer.chat import ChatTemplate

        if not self.has_chat_template:
            raise OptionError.naming(
                "This model has no chat template. Turn off `chat_template` and pass plain text, or export an "
                "instruction-tuned checkpoint."
            )
        return ChatTemplate(self.config.values["chat_template"], self.config.tokens_by_role)

    def encode_samples(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode sample texts without a language tag, for checks that never read the translation."""
        frame = self.languages.source_frame(None)
        return _framed(self.codec.split(_checked(texts), target=False), frame)

    def encode_targets(self, texts: Sequence[str], tgt_lang: str | None = None) -> list[list[int]]:
        """Return the labels for each text, as `tokenizer(text_target=texts)` gives them in Transformers."""
        frame = self.languages.target_frame(tgt_lang)
        return _framed(self.codec.split(_checked(texts), target=True), frame)

    def encode_prefix(self, text: str) -> list[int]:
        """Return the ids of the start of an output, without special tokens."""
        return self.split(text, target=True)

    def encode_parts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each of several parts of an output, without special tokens."""
        return self.codec.split(_checked(texts), target=True)

    def split(self, text: str, target: bool) -> list[int]:
        """Return one text's ids, without special tokens."""
        return self.codec.split(_checked([text]), target)[0]

    def join_pair(self, first: list[int], second: list[int], src_lang: str | None = None) -> list[int]:
        """Join a source's ids and a second text's bare ids, as Transformers encodes a pair of texts."""
        closing = self.languages.source_frame(src_lang)[1]
        between = [] if self.has_language_codes else closing * self.config.kind.separators
        return first[: len(first) - len(closing)] + between + second + closing

    def truncate(self, ids: Sequence[int], limit: int, frame: Frame | None = None) -> list[int]:
        """Cut token ids to at most `limit`, keeping a source's special tokens at each end, or `frame`'s."""
        ids = list(ids)
        if len(ids) <= limit:
            return ids
        before, after = map(len, frame or self.languages.source_frame(None))
        room = limit - before - after
        if room < 0:
            raise OptionError.naming(
                f"A limit of {limit} tokens is less than the {before + after} special tokens of every input. "
                "Raise `max_input_tokens`."
            )
        end = len(ids) - after
        start = end - room if self.truncates_left else before
        return ids[:before] + ids[start : start + room] + ids[end:]

    def with_end_token(self, ids: list[int], src_lang: str | None = None) -> list[int]:
        """Append to a source's ids the special tokens that `encode` ends with, unless they are there."""
        ending, end = self.languages.source_frame(src_lang)[1], len(ids)
        while end and ids[end - 1] == self.pad_id:
            end -= 1
        # A language code may follow the end token.
        if not end or not ending or ending[0] in ids[max(end - 2, 0) :]:
            return ids
        return ids[:end] + ending

    def unknown_id(self, target: bool = False) -> int | None:
        """Return the id of the unknown token, if the vocabulary has one."""
        return self.codec.unknown_id(target)

    def unknown_characters(self, text: str, target: bool = False) -> list[str]:
        """List a text's characters that the vocabulary lacks, each once and in order."""
        return list(dict.fromkeys("".join(self.codec.unknown_text(text, target).split())))

    def missing_ids(self, ids: Iterable[int]) -> list[int]:
        """List the output ids that have no token, and that `decode` therefore leaves out."""
        known = self._known_ids
        unseen = [index for index in ids if index not in known]
        known.update(filter(self.codec.has_token, unseen))
        return [index for index in unseen if index not in known]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """Return the text of an output's ids. Ids that have no token are left out."""
        text = self.codec.join([int(index) for index in ids], skip_special_tokens)
        return clean_up(text) if self.cleans_up else text

    def settings(self) -> Json:
        """Return the tokenizer settings that `with_settings` can change, under Transformers' names."""
        return {
            "src_lang": self.config.values.get("src_lang"),
            "tgt_lang": self.config.values.get("tgt_lang"),
            "model_max_length": self.model_max_length,
            "truncation_side": "left" if self.truncates_left else "right",
            "clean_up_tokenization_spaces": self.cleans_up,
        }

    def with_settings(self, **changes: Any) -> Tokenizer:
        """Return a copy of the tokenizer with some `settings` changed. The two share a vocabulary."""
        own, other = self.settings(), copy.copy(self)
        settings = own | changes
        other.model_max_length = settings["model_max_length"]
        other.truncates_left = settings["truncation_side"] == "left"
        other.cleans_up = bool(settings["clean_up_tokenization_spaces"])
        languages = {name: settings[name] for name in ("src_lang", "tgt_lang") if settings[name] != own[name]}
        if languages:
            other.config = replace(self.config, values=self.config.values | languages)
            other.languages = read_languages(self.codec, other.config, self.generation_config)
            other.languages.check_defaults(languages)
        return other

    def decode_ending(self, ids: Sequence[int]) -> str:
        """Return the text that these ids add after other text, with special tokens and any leading space."""
        before, text = self._opening
        return self.codec.join([*before, *ids], skip_special=False).removeprefix(text)

    def streamer(self, skip_special_tokens: bool = True) -> Streamer:
        """Make a `Streamer`, which decodes one output as its ids arrive."""
        return Streamer(self.codec, self.cleans_up, skip_special_tokens)

    @cached_property
    def _known_ids(self) -> set[int]:
        return set()

    @cached_property
    def _opening(self) -> tuple[list[int], str]:
        ids = self.encode_prefix("a")
        return ids, self.codec.join(ids, skip_special=False)

    def source_language(self, options: GenerationOptions) -> str | None:
        """Return the input's language code: the caller's, the task's, or else the checkpoint's."""
        saved = self.config.values.get("src_lang") or self.config.values.get("source_lang")
        return options.src_lang or language_pair(options.task or "").get("src_lang") or saved

    @cached_property
    def instructions(self) -> tuple[str, ...]:
        """The language tags and task prefixes that a text may start with, longest first."""
        presets = [self.model_config, *(self.model_config.get("task_specific_params") or {}).values()]
        prefixes = [preset.get("prefix") for preset in presets if isinstance(preset, dict)]
        tags = self.languages.tags()
        found = {text.strip() for text in (*prefixes, *tags) if isinstance(text, str)} - {""}
        return tuple(sorted(found, key=len, reverse=True))

    def split_instruction(self, text: str) -> tuple[str, str]:
        """Part a text into the language tag or task prefix that it starts with, if any, and the rest."""
        stripped = text.lstrip()
        if not stripped.startswith(self.instructions):
            return "", text
        rest = stripped.removeprefix(next(filter(stripped.startswith, self.instructions))).lstrip()
        return stripped[: len(stripped) - len(rest)], rest

    def apply_target_language(
        self, options: GenerationOptions, given: Collection[str] = ()
    ) -> GenerationOptions:
        """Return the options with the decoder's start token and forced first token set for `tgt_lang`.

        `given` names the options that the caller chose. Those are never replaced, as defaults are.
        """
        start, forced = options.decoder_start_token_id, options.forced_bos_token_id
        if start is None:
            return options
        chosen = self.languages.target_start(options.tgt_lang, start, forced)
        if chosen == (start, forced):
            return options
        for name, old, new in zip(START_OPTIONS, (start, forced), chosen, strict=True):
            if name in given and old not in (None, new):
                if options.tgt_lang is None:
                    return options
                raise OptionError.naming(
                    f"`tgt_lang` {{!r}} is the token {new}, but `{name}` is {old}. Give only one.",
                    options.tgt_lang,
                )
        return replace(options, decoder_start_token_id=chosen[0], forced_bos_token_id=chosen[1])


def last_user_index(messages: Sequence[Message]) -> int:
    """Return the position of a chat's last user message."""
    return max(index for index, message in enumerate(messages) if message["role"] == "user")


def with_user_text(messages: Sequence[Message], text: str) -> list[Message]:
    """Return a copy of a chat with this text as its last user message."""
    last = last_user_index(messages)
    return [*messages[:last], {"role": "user", "content": text}, *messages[last + 1 :]]


def _framed(rows: list[list[int]], frame: Frame) -> list[list[int]]:
    return [frame[0] + row + frame[1] for row in rows]


def _checked(texts: Sequence[str]) -> list[str]:
    """Return the texts as a list, refusing any that is not a string of valid Unicode."""
    if isinstance(texts, str):
        raise InputError("Expected a list of texts, not one string. Put it in a list.")
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"A text must be a string, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The text has a lone surrogate ({text[error.start]!a}) at character {error.start}, so it is "
                "not valid Unicode. Decode it from the encoding that it was saved in."
            ) from error
    return list(texts)

"""Tells a multilingual model its source and target language, by code tokens or by tags."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection

from seq2onnx.errors import InputError, OptionError, OptionMessage
from seq2onnx.formats.json_files import Json
from seq2onnx.options import GenerationOptions
from seq2onnx.tokenizer.codec import Codec
from seq2onnx.tokenizer.config import IMPORTED_KEY, TokenizerConfig, content

Frame = tuple[list[int], list[int]]  # the ids before and after a text

START_OPTIONS = ("decoder_start_token_id", "forced_bos_token_id")  # which a target language may set
_TAGS_LISTED = 64


def read_languages(codec: Codec, config: TokenizerConfig, generation: Json) -> Languages:
    """Choose the way in which this tokenizer's model is told its languages."""
    if config.is_small100:
        return Small100Languages(codec, config)
    if config.kind.code_pattern:
        return CodeLanguages(codec, config, generation)
    if config.kind.tag_pattern:
        pattern = re.compile(config.kind.tag_pattern)
        if tags := {found[1]: found[0] for found in map(pattern.fullmatch, codec.markers()) if found}:
            return TagLanguages(codec, config, tags, pattern)
    return Languages(codec, config)


class Languages:
    """Handles `src_lang` and `tgt_lang` for a model that has no choice of language.

    It refuses every code, except the pair that a Marian model was trained on. Subclasses offer a choice.
    """

    advice = ""  # how to name a target language

    def __init__(self, codec: Codec, config: TokenizerConfig) -> None:
        self._frame = codec.frame()
        self._config = config.values
        self._target_frame: Frame | None = None  # where it is not the source's
        if imported := config.values.get(IMPORTED_KEY):
            before, after = codec.split(["".join(side) for side in imported["target"]], target=True)
            self._target_frame = before, after

    def targets(self) -> list[str]:
        """List the language codes that `tgt_lang` may be."""
        return []

    def tags(self) -> list[str]:
        """List the tag that goes before a text for each target language: "" if the model reads no tags."""
        return [self.tagged("", code) for code in self.targets()]

    def tagged(self, text: str, tgt_lang: str | None = None) -> str:
        """Put the target language's tag before a text, if the model reads one."""
        return text

    def lacks_target(self, options: GenerationOptions, text: str | None = "") -> bool:
        """Tell whether the model is left to pick its own target language.

        The options must have been through `Tokenizer.apply_target_language`. `text` is None for token ids.
        """
        return False

    def check_defaults(self, codes: Json) -> None:
        """Refuse an unknown code as the tokenizer's `src_lang` or `tgt_lang`, where the model reads that."""

    def source_frame(self, src_lang: str | None) -> Frame:
        """Return the special ids before and after a source text."""
        self._refuse("src_lang", src_lang, self._config.get("source_lang"))
        return self._frame

    def target_frame(self, tgt_lang: str | None) -> Frame:
        """Return the special ids before and after a target text."""
        self.check_target(tgt_lang)
        return self._target_frame or self._frame

    @property
    def names_target(self) -> bool:
        """Whether the model has a code for any language that it writes."""
        return bool(self.targets() or self._config.get("target_lang"))

    def check_target(self, tgt_lang: str | None) -> None:
        """Refuse a `tgt_lang` that the model does not have."""
        self._refuse("tgt_lang", tgt_lang, self._config.get("target_lang"))

    def target_start(self, tgt_lang: str | None, start: int, forced: int | None) -> tuple[int, int | None]:
        """Return the decoder's start id and the id forced after it, with the target language applied."""
        self.check_target(tgt_lang)
        return start, forced

    @staticmethod
    def _refuse(option: str, code: str | None, fixed: str | None) -> None:
        if code is not None and code != fixed:
            side = "source" if option == "src_lang" else "target"
            cause = f"'s {side} language is always {fixed!r}" if fixed else f" has no {side} language codes"
            raise OptionError.naming(
                f"`{option}` is {{!r}}, but this model{{}}. Leave `{option}` out.", code, cause
            )


class TagLanguages(Languages):
    """Names the target language by a tag before the source text, as in Marian's >>fra<< or MADLAD's <2fr>."""

    def __init__(
        self, codec: Codec, config: TokenizerConfig, tags: dict[str, str], pattern: re.Pattern[str]
    ) -> None:
        super().__init__(codec, config)
        self._tags = tags
        self._pattern = pattern
        default = config.values.get("tgt_lang")
        self._default: str | None = default if default in (*tags, *tags.values()) else None
        # Some Marian models have one target language, and tags only for its varieties.
        self._needs_tag = len(tags) > 1 and config.values.get("target_lang") not in tags
        listed = ", ".join(sorted(tags.values())[:_TAGS_LISTED])
        more = f" and {len(tags) - _TAGS_LISTED} more" if len(tags) > _TAGS_LISTED else ""
        self.advice = OptionMessage(
            "Set `tgt_lang`, or start the text with one of its tags: {}{}.", listed, more
        )

    def targets(self) -> list[str]:
        return sorted(self._tags)

    def tagged(self, text: str, tgt_lang: str | None = None) -> str:
        if found := self._pattern.match(text.lstrip()):
            tag = self._tag(found[1], "The text's language tag")
            if tgt_lang is not None and tag != self._tag(tgt_lang):
                raise InputError.naming(
                    "The text starts with {}, but `tgt_lang` is {!r}. Give only one.", tag, tgt_lang
                )
            return text.lstrip()
        code = tgt_lang or self._default
        return f"{self._tag(code)} {text}" if code else text

    def lacks_target(self, options: GenerationOptions, text: str | None = "") -> bool:
        if not self._needs_tag or options.tgt_lang or self._default or text is None:
            return False
        return not self._pattern.match(text.lstrip())

    def check_defaults(self, codes: Json) -> None:
        self.check_target(codes.get("tgt_lang"))

    def check_target(self, tgt_lang: str | None) -> None:
        if tgt_lang is not None:
            self._tag(tgt_lang)

    def _tag(self, code: str, subject: str = "`tgt_lang`") -> str:
        if found := self._pattern.fullmatch(code):
            code = found[1]
        if code not in self._tags:
            raise _unknown(subject, code, self._tags)
        return self._tags[code]


class Small100Languages(TagLanguages):
    """Names SMaLL-100's target language by one of M2M100's codes, used as a tag before the source.

    Other words between double underscores are text.
    """

    def __init__(self, codec: Codec, config: TokenizerConfig) -> None:
        tags = {token.strip("_"): token for token in config.usual_tokens}
        super().__init__(codec, config, tags, re.compile(f"__({'|'.join(tags)})__"))
        self._frame = [], self._frame[1]


class CodeLanguages(Languages):
    """Names each side's language by a code token, as mBART, PLBart, M2M100 and NLLB do."""

    def __init__(self, codec: Codec, config: TokenizerConfig, generation: Json) -> None:
        super().__init__(codec, config)
        self._ids = _code_ids(codec, config)
        self._markers = {name for name in codec.added() if not re.fullmatch(config.kind.code_pattern, name)}
        self._code_ids = frozenset(self._ids.values())
        end = codec.token_id(content(config.values["eos_token"]))
        self._end = [] if end is None else [end]
        self._bos = codec.token_id(content(config.values.get("bos_token") or ""))
        self._code_starts = config.kind.code_starts_decoder
        self._code_last = self._code_starts or bool(config.values.get("legacy_behaviour"))
        source, target = (config.values.get(key) or "" for key in ("src_lang", "tgt_lang"))
        if config.kind.saves_code_tokens:
            source, target = source.strip("_"), target.strip("_")
        # As in Transformers, a saved code that the vocabulary lacks becomes the unknown token.
        self._saved_source = self._ids.get(source, codec.unknown_id(target=False)) if source else None
        self._saved_target = self._ids.get(target)
        chosen = (generation.get("forced_bos_token_id"), generation.get("decoder_start_token_id"))
        self._trained_target = next((index for index in chosen if index in self._code_ids), None)
        self.advice = OptionMessage(
            "Set `tgt_lang` to one of its {} codes, such as {}.", len(self._ids), _examples(self._ids)
        )

    def targets(self) -> list[str]:
        return list(self._ids)

    def lacks_target(self, options: GenerationOptions, text: str | None = "") -> bool:
        start = options.decoder_start_token_id
        if start in self._code_ids or options.forced_bos_token_id not in (None, self._bos):
            return False
        # An mBART with a start token of its own was trained for one language. <s> is only the fallback.
        return start == self._bos or not self._code_starts

    def check_defaults(self, codes: Json) -> None:
        for option, code in codes.items():
            if code and code.strip("_") not in self._ids:  # PLBart keeps the token in place of the code
                self._id(option, code)

    def source_frame(self, src_lang: str | None) -> Frame:
        return self._framed(self._saved_source if src_lang is None else self._id("src_lang", src_lang))

    def target_frame(self, tgt_lang: str | None) -> Frame:
        if tgt_lang is None and self._trained_target is not None:
            return self._framed(self._trained_target)
        return self._framed(self._target(tgt_lang))

    def check_target(self, tgt_lang: str | None) -> None:
        self._target(tgt_lang)

    def target_start(self, tgt_lang: str | None, start: int, forced: int | None) -> tuple[int, int | None]:
        start_is_code, forced_is_code = start in self._code_ids, forced in self._code_ids
        target = self._target(tgt_lang)
        if target is None or (tgt_lang is None and (start_is_code or forced_is_code)):
            return start, forced
        # A fine-tune's own token, such as <triplet>, may be a task's marker. It follows a starting language.
        replaces_start = start_is_code and (tgt_lang not in self._markers or target == start)
        if (self._code_starts or replaces_start) and not forced_is_code:
            return target, forced
        return start, target

    def _target(self, tgt_lang: str | None) -> int | None:
        return self._saved_target if tgt_lang is None else self._id("tgt_lang", tgt_lang)

    def _framed(self, code: int | None) -> Frame:
        codes = [] if code is None else [code]
        return ([], self._end + codes) if self._code_last else (codes, self._end)

    def _id(self, option: str, code: str) -> int:
        if code not in self._ids:
            raise _unknown(f"`{option}`", code, self._ids)
        return self._ids[code]


def _code_ids(codec: Codec, config: TokenizerConfig) -> dict[str, int]:
    """Map each language code to its id. Every other added token counts too, as a fine-tune may use it."""
    pattern = re.compile(config.kind.code_pattern)
    usual = {found[1]: found[0] for found in map(pattern.fullmatch, sorted(codec.markers())) if found}
    others = sorted(set(codec.added()) - set(usual.values()) - set(config.tokens_by_role.values()))
    tokens = usual | {token: token for token in others if token not in usual}
    return {code: index for code, token in tokens.items() if (index := codec.token_id(token)) is not None}


def _unknown(subject: str, code: str, codes: Collection[str]) -> OptionError:
    nearest = ", ".join(_nearest(code, codes))
    advice = f"The nearest codes are {nearest}" if nearest else f"Codes look like {_examples(codes)}"
    message = subject + " {!r} is not one of this model's {} languages. {}."
    return OptionError.naming(message, code, len(codes), advice)


def _examples(codes: Collection[str]) -> str:
    familiar = [code for code in sorted(codes) if re.match(r"(deu?|eng?|fra?)(_|$)", code)]
    return ", ".join((familiar or sorted(codes))[:3])


def _nearest(code: str, codes: Collection[str]) -> list[str]:
    """Suggest up to five codes for an unknown one, so that 'de' and 'de-DE' find 'deu_Latn'."""
    wanted = code.lower().replace("-", "_")

    def likeness(candidate: str) -> float:
        ours, theirs = wanted.split("_")[0], candidate.lower().split("_")[0]
        language = difflib.SequenceMatcher(None, ours, theirs).ratio()
        whole = difflib.SequenceMatcher(None, wanted, candidate.lower()).ratio()
        return language + whole / 2 + (ours[:1] == theirs[:1]) / 2 + theirs.startswith(ours) / 2

    ranked = sorted(sorted(codes), key=likeness, reverse=True)
    return [candidate for candidate in ranked[:5] if likeness(candidate) > 1]

"""Turns a validated HTTP request into tokenized decoding requests, within the server's limits."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from seq2onnx.errors import InputError, OptionError, OptionMessage, Seq2OnnxError
from seq2onnx.options import GenerationOptions
from seq2onnx.options.generation import CONSTRAINTS, OPTIONS, SAMPLING
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.groups import RequestGroup
from seq2onnx.runtime.notices import Notice
from seq2onnx.runtime.runner import Runner
from seq2onnx.server.config import ApiError, Config
from seq2onnx.server.fields import Completion
from seq2onnx.tokenizer.tokenizer import LONE_MESSAGE

_SETTINGS_KEPT = 32
_NO_ROOM_TO_END = Notice(
    "Token ids lack the end token, and the length limit leaves no room for it. Send fewer."
)
_UNREAD_MESSAGES = Notice("The model saw only the last user message, since no chat template is in use.")
_SAME_CHOICES = Notice(
    "At temperature 0 every choice is the same. For different ones, raise it or send num_beams."
)
# Sampling among one token is greedy search, and unlike greedy search it can give several outputs.
_ONLY_THE_LIKELIEST = {name: OPTIONS[name].default for name in SAMPLING} | {"do_sample": True, "top_k": 1}
_LOWEST_TEMPERATURE = 1e-6
_NOT_FOR_TRANSLATION = {"alignments": False, "chunk_tokens": None}  # flags meant for the other routes


class Planner:
    """Resolves a completion's options and tokenizes its inputs into decoding requests. Thread-safe."""

    def __init__(self, runner: Runner, config: Config) -> None:
        self.runner, self._config = runner, config
        self.defaults = defaults = self._within_limit(runner.merge(config.options), config.options)
        runner.tokenizer.apply_target_language(defaults, config.options)  # refuses flags that disagree
        self._input_limit = runner.sources(defaults).limit
        # Clients repeat their options, and checking them costs more than tokenizing a sentence.
        self._settings = lru_cache(_SETTINGS_KEPT)(self._prepare)
        self.translation_settings = lru_cache(_SETTINGS_KEPT)(self._prepare_translation)
        try:
            self._check_limits(defaults, defaults.length_limits()[1])
        except ApiError as error:
            raise OptionError.naming("The default options break the server's own limits. {}", error) from None

    def groups(self, completion: Completion) -> list[RequestGroup]:
        """Build a group of decoding requests for each prompt, or raise an `ApiError`."""
        try:
            settings = self._settings(tuple(self._options_of(completion).items()))
            groups = self._tokenize(completion, settings)
        except (ApiError, Seq2OnnxError) as error:
            raise ApiError.from_error(error, completion.names) from None
        if len(completion.chat) > 1 and not settings.options.chat_template:
            groups[0].notices.append(_UNREAD_MESSAGES)
        groups[0].notices += completion.notices
        if settings.options.do_sample and _is_greedy(completion.options):
            groups[0].notices.append(_SAME_CHOICES)
        return groups

    def with_end_token(self, item: object, options: GenerationOptions) -> tuple[object, list[Notice]]:
        """Add the end token to an input of token ids that lacks it, or give a notice if it does not fit.

        Evaluation harnesses send ids without it, as a decoder-only model takes them.
        """
        if not isinstance(item, list):
            return item, []
        ended = self.runner.tokenizer.with_end_token(item, options.src_lang)
        if len(ended) > max(len(item), self.runner.sources(options).limit) and not options.truncation:
            return item, [_NO_ROOM_TO_END]
        return ended, []

    def check_input_limit(self, options: GenerationOptions) -> None:
        """Refuse a request that raises `max_input_tokens` above the server's own."""
        if options.max_input_tokens != self.defaults.max_input_tokens:
            asked = options.max_input_tokens or 0
            _check_limit("max_input_tokens", asked, self._input_limit, "--max-input-tokens")

    def _options_of(self, completion: Completion) -> dict[str, Any]:
        """Return a request's options. A chat uses the checkpoint's template unless that is turned off."""
        if completion.chat and self.runner.tokenizer.has_chat_template:
            return {"chat_template": self._config.options.get("chat_template", True)} | completion.options
        return completion.options

    def _prepare(self, fields: tuple[tuple[str, Any], ...]) -> DecodingSettings:
        given = dict(fields)
        defaults = self._defaults_for(given.pop("task", None))
        options = defaults.merge(self._choose_search(given, defaults))
        settings = self.runner.prepare(options, dict(fields))
        self._check_limits(options, settings.max_length)
        return settings

    def _prepare_translation(self, *chosen: tuple[str, Any], versions: int = 1) -> DecodingSettings:
        """Prepare the options that choose a language pair. The server's flags win over the pair's preset."""
        given = {**self._config.options, **_NOT_FOR_TRANSLATION, **dict(chosen)}
        options = self._within_limit(self.runner.merge(given), given)
        options = options.merge(
            {"num_return_sequences": versions, "num_beams": max(versions, options.num_beams)}
        )
        settings = self.runner.prepare(options, given)
        self._check_limits(options, settings.max_length)
        return settings

    def _defaults_for(self, task: str | None) -> GenerationOptions:
        """Return the default options for a request's task, whose preset wins over the server's flags."""
        if task in (None, self.defaults.task):
            return self.defaults
        flags = self.runner.merge({**self._config.options, "task": None})
        return self._within_limit(self.runner.merge({"task": task}, flags), {})

    def _within_limit(self, defaults: GenerationOptions, flags: Collection[str]) -> GenerationOptions:
        """Cap the checkpoint's default output length at the server's limit on output tokens."""
        most = self._config.max_output_tokens
        if "max_new_tokens" in flags or "max_length" in flags or defaults.length_limits()[1] - 1 <= most:
            return defaults
        return defaults.merge({"max_new_tokens": most})

    def _choose_search(self, given: dict[str, Any], defaults: GenerationOptions) -> dict[str, Any]:
        """Choose greedy search, sampling or beams for a request, and return its options with that choice.

        As with OpenAI, a temperature turns beams off: 0 is greedy, and a higher one samples. OpenAI samples
        by default, so its clients also send top_p, or ask for several choices, without a temperature.
        """
        is_greedy = _is_greedy(given)
        is_constrained = any(given.get(name, getattr(defaults, name)) for name in CONSTRAINTS)
        is_open = not ("do_sample" in given or defaults.do_sample or is_constrained)
        lacks_beams = "num_beams" not in given and given.get("num_return_sequences", 1) > defaults.num_beams
        if "temperature" in given or (is_open and (lacks_beams or given.get("top_p", 1) < 1)):
            given.setdefault("do_sample", not is_greedy)
            if not is_constrained:  # constraints are met by beam search
                given.setdefault("num_beams", 1 if lacks_beams else self._config.options.get("num_beams", 1))
        if not given.get("do_sample", defaults.do_sample):
            for name in SAMPLING:
                # At temperature 0 every filter keeps the likeliest token, so greedy honours them all.
                if given.pop(name, None) not in (None, OPTIONS[name].default) and not is_greedy:
                    remedy = "Send a temperature above 0, and do not turn do_sample off."
                    raise ApiError(f"{name} has no effect without sampling. {remedy}", name)
            has_one_path = not is_constrained and given.get("num_beams", defaults.num_beams) == 1
            if is_greedy and has_one_path and given.get("num_return_sequences", 1) > 1:
                given |= _ONLY_THE_LIKELIEST
        return given

    def _check_limits(self, options: GenerationOptions, max_length: int) -> None:
        config, counted = self._config, " with `target_prefix`" if options.target_prefix else ""
        new_tokens = max_length - 1
        _check_limit("max_new_tokens", new_tokens, config.max_output_tokens, "--max-output-tokens", counted)
        _check_limit("num_beams", options.num_beams, config.max_width, "--max-width")
        _check_limit("num_return_sequences", options.num_return_sequences, config.max_width, "--max-width")
        self.check_input_limit(options)

    def _tokenize(self, completion: Completion, settings: DecodingSettings) -> list[RequestGroup]:
        prompts, param = completion.prompts, "messages" if completion.chat else "prompt"
        if settings.options.split_sentences:
            self._refuse_many_sentences(prompts, settings.options, param)
        groups: list[RequestGroup] = []
        inputs, notices = zip(*(self.with_end_token(each, settings.options) for each in prompts), strict=True)
        try:
            built = self.runner.groups(inputs, settings, completion.chat or LONE_MESSAGE)
        except InputError as error:  # about the chat as a whole
            raise ApiError(str(error), param if completion.chat else None) from None
        for group, found in zip(built, notices, strict=True):
            if isinstance(group, InputError):
                place = "" if len(prompts) == 1 else f"At index {len(groups)}: "
                raise ApiError(OptionMessage("{}{}", place, group), param)
            group.notices += found
            groups.append(group)
        # A document's sentences, or a long text's chunks, are known only now.
        check_sentence_count(sum(len(group.requests) for group in groups), self._config.max_inputs, param)
        return groups

    def _refuse_many_sentences(self, prompts: list[object], options: GenerationOptions, param: str) -> None:
        """Refuse prompts that split into more sentences than the server takes at once.

        Splitting them twice costs far less than tokenizing a whole body of sentences.
        """
        from seq2onnx.tokenizer.sentences import split_document

        language, most = self.runner.tokenizer.source_language(options), self._config.max_inputs
        texts = (prompt for prompt in prompts if isinstance(prompt, str))
        count = sum(len(split_document(text, language).sentences) for text in texts)
        check_sentence_count(count, most, param)


def check_sentence_count(count: int, most: int, param: str | None = None) -> None:
    """Refuse a request that has more sentences than the server takes at once."""
    if count > most:
        remedy = "Send them in several requests, or start the server with a higher --max-inputs."
        raise ApiError(
            f"There are at least {count:,} sentences, and this server takes {most:,} at once. {remedy}", param
        )


def _is_greedy(given: Mapping[str, Any]) -> bool:
    """Tell whether a request's temperature is 0, or a stand-in such as the 1e-8 that some clients send."""
    return bool(given.get("temperature", 1) < _LOWEST_TEMPERATURE)


def _check_limit(name: str, asked: int, most: int, flag: str, counted: str = "") -> None:
    if asked > most:
        message = OptionMessage(
            f"`{name}` is {asked:,}{counted}, and this server allows {most:,}. "
            f"Lower it, or start the server with a higher {flag}."
        )
        raise ApiError(message, name)

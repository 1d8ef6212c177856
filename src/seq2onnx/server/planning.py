"""From a request's fields to work for the batcher, within the server's limits."""

from __future__ import annotations

import copy
import secrets
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from seq2onnx.errors import InputError, OptionError, Seq2OnnxError
from seq2onnx.options import GenerationOptions
from seq2onnx.options.generation import OPTIONS, SAMPLING
from seq2onnx.runtime.decoding.request import DecodingSettings
from seq2onnx.runtime.runner import RequestGroup, Runner
from seq2onnx.server.config import ApiError, Config
from seq2onnx.server.fields import Completion


class Planner:
    """It may be called from any thread."""

    def __init__(self, runner: Runner, config: Config) -> None:
        self._runner, self._config = runner, config
        self._defaults = defaults = self._within_limit(runner.merge(config.options), config.options)
        runner.tokenizer.apply_target_language(defaults, config.options)  # refuses flags that disagree
        self._input_limit = runner.sources(defaults).limit
        try:
            self._check_limits(defaults, defaults.length_limits()[1])
        except ApiError as error:
            raise OptionError(f"The default options break the server's own limits. {error}") from None

    def groups(self, completion: Completion) -> list[RequestGroup]:
        try:
            settings = self._settings(completion)
            groups = self._tokenize(completion.prompts, settings)
        except (ApiError, Seq2OnnxError) as error:
            raise completion.refusal(str(error), getattr(error, "param", None)) from None
        if settings.options.do_sample and settings.options.seed is None:
            _fix_seeds(groups)
        return groups

    def _settings(self, completion: Completion) -> DecodingSettings:
        given = self._choose_search(dict(completion.options))
        options = self._defaults_for(given.pop("task", None)).merge(given)
        if completion.stream and options.num_return_sequences > 1:
            raise ApiError(
                "A stream has one choice for each prompt. Set num_return_sequences to 1, or turn stream off.",
                "num_return_sequences",
            )
        settings = self._runner.prepare(options, completion.options)
        self._check_limits(options, settings.max_length)
        return settings

    def _defaults_for(self, task: str | None) -> GenerationOptions:
        """A request's task replaces the server's, and its preset wins over the server's flags."""
        if task in (None, self._defaults.task):
            return self._defaults
        flags = self._runner.merge({**self._config.options, "task": None})
        return self._within_limit(self._runner.merge({"task": task}, flags), {})

    def _within_limit(self, defaults: GenerationOptions, flags: Collection[str]) -> GenerationOptions:
        """A length from the checkpoint gives way to the server's limit."""
        most = self._config.max_output_tokens
        if "max_new_tokens" in flags or "max_length" in flags or defaults.length_limits()[1] - 1 <= most:
            return defaults
        return defaults.merge({"max_new_tokens": most})

    def _choose_search(self, given: dict[str, Any]) -> dict[str, Any]:
        """As with OpenAI, a temperature means one path: greedy at 0, and sampled above it."""
        is_greedy = given.get("temperature") == 0
        if "temperature" in given:
            given.setdefault("do_sample", not is_greedy)
            given.setdefault("num_beams", self._config.options.get("num_beams", 1))
        if not given.get("do_sample", self._defaults.do_sample):
            for name in SAMPLING:
                # At temperature 0 every filter keeps the likeliest token, so greedy honours them all.
                if given.pop(name, None) not in (None, OPTIONS[name].default) and not is_greedy:
                    remedy = "Send a temperature above 0, and do not turn do_sample off."
                    raise ApiError(f"{name} has no effect without sampling. {remedy}", name)
        return given

    def _check_limits(self, options: GenerationOptions, max_length: int) -> None:
        config = self._config
        for name, asked, most, flag in (
            ("max_new_tokens", max_length - 1, config.max_output_tokens, "--max-output-tokens"),
            ("num_beams", options.num_beams, config.max_width, "--max-width"),
            ("num_return_sequences", options.num_return_sequences, config.max_width, "--max-width"),
            ("max_input_tokens", options.max_input_tokens or 0, self._input_limit, "--max-input-tokens"),
        ):
            if asked > most and (name != "max_input_tokens" or asked != self._defaults.max_input_tokens):
                counted = " with target_prefix" if name == "max_new_tokens" and options.target_prefix else ""
                raise ApiError(
                    f"{name} is {asked:,}{counted}, and this server allows {most:,}. "
                    f"Lower it, or start the server with a higher {flag}.",
                    name,
                )

    def _tokenize(self, prompts: list[object], settings: DecodingSettings) -> list[RequestGroup]:
        if settings.options.split_sentences:
            self._refuse_many_sentences(prompts, settings.options.src_lang)
        groups: list[RequestGroup] = []
        for group in self._runner.groups(prompts, settings):
            if isinstance(group, InputError):
                raise ApiError(
                    str(group) if len(prompts) == 1 else f"At index {len(groups)}: {group}", "prompt"
                )
            groups.append(group)
        return groups

    def _refuse_many_sentences(self, prompts: list[object], language: str | None) -> None:
        """Splitting twice costs far less than tokenizing a body's worth of sentences."""
        from seq2onnx.tokenizer.sentences import split_document

        texts = (prompt for prompt in prompts if isinstance(prompt, str))
        count = sum(len(split_document(text, language).sentences) for text in texts)
        if count > self._config.max_inputs:
            message = (
                f"There are {count:,} sentences, and this server takes {self._config.max_inputs:,} at once."
            )
            raise ApiError(f"{message} Send them in several requests.", "prompt")


def _fix_seeds(groups: list[RequestGroup]) -> None:
    """A request that is run again after a neighbour's failure must repeat what it has streamed."""
    for group in groups:
        if group.join is None and group.requests:
            settings = copy.copy(group.requests[0].settings)
            settings.options = replace(settings.options, seed=secrets.randbits(63))
            for request in group.requests:
                request.settings = settings

"""The options themselves, and how a caller's values override a checkpoint's."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import chain
from typing import Any, Literal

from seq2onnx.errors import OptionError, OptionMessage, notify
from seq2onnx.options.kinds import (
    ALTERNATIVES,
    BIASES,
    CHOICES,
    DECAY,
    FLAG,
    GLOSSARY,
    PATTERNS,
    PHRASES,
    STOPPING,
    STRINGS,
    TEXT,
    TOKEN,
    TOKENS,
    Kind,
    integer,
    number,
)
from seq2onnx.options.transformers_names import explain_transformers_name

DEFAULT_NEW_TOKENS = 256
DEFAULT_INPUT_TOKENS = 4096

_MINIMUM = ("min_new_tokens", "min_length")
LENGTH_LIMITS = (("max_new_tokens", "max_length"), _MINIMUM)
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
CONSTRAINTS = ("glossary", "protect", "force_words_ids")
_CONSTRAINED_BEAMS = 4
# A checkpoint's values for these suit free text, and would rule some choices out.
_FOR_FREE_TEXT = (*_MINIMUM, "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "begin_suppress_tokens")
# The first cannot be used with any of the others.
_EXCLUSIVE = (
    ("choices", *CONSTRAINTS, "target_prefix", "stop_strings"),
    ("do_sample", *CONSTRAINTS, "num_beam_groups"),
    ("num_beam_groups", *CONSTRAINTS),
)


def _option(default: object, kind: Kind, group: str, text: str) -> Any:
    return field(default=default, metadata={"kind": kind, "group": group, "help": OptionMessage(text)})


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """How to generate. Names and meanings are those of Transformers' `GenerationConfig`, plus our own.

    Each field's metadata holds its `help` text, its `group` and its `kind`.
    """

    max_new_tokens: int | None = _option(
        None, integer(1), "Length", "Most tokens to generate: 256 unless the checkpoint sets a length."
    )
    max_length: int | None = _option(
        None, integer(2), "Length", "Most tokens in the output, counting the start token and `target_prefix`."
    )
    min_new_tokens: int | None = _option(None, integer(0), "Length", "Fewest tokens before the end token.")
    min_length: int | None = _option(
        None, integer(0), "Length", "The same, counting the start token and `target_prefix`."
    )
    exponential_decay_length_penalty: tuple[int, float] | None = _option(
        None, DECAY, "Length", "From a start index on, favour the end token by a growing factor: [15, 1.6]."
    )
    stop_strings: tuple[str, ...] = _option(
        (), STRINGS, "Length", "Stop with the token that completes this text."
    )
    max_time: float | None = _option(
        None, number(0, 1e9), "Length", "Most seconds to spend decoding each input."
    )

    num_beams: int = _option(1, integer(1, 256), "Search", "The beam size; 1 is greedy.")
    num_return_sequences: int = _option(
        1, integer(1, 256), "Search", "Hypotheses per input. Needs as many beams, or `do_sample`."
    )
    length_penalty: float = _option(
        1.0, number(-32, 32), "Search", "A beam's score is divided by its length to this power."
    )
    early_stopping: bool | Literal["never"] = _option(
        False,
        STOPPING,
        "Search",
        "Stop once `num_beams` hypotheses are finished (true), once a better one is unlikely (false), "
        "or once a better one is impossible (never).",
    )
    num_beam_groups: int = _option(1, integer(1, 256), "Search", "Split the beams into groups that differ.")
    diversity_penalty: float = _option(
        0.0, number(0, 1e6), "Search", "What a group loses for a token that an earlier group has just taken."
    )
    renormalize_logits: bool = _option(
        False, FLAG, "Search", "Make beam probabilities sum to 1 again after penalties and bans."
    )
    output_scores: bool = _option(
        False, FLAG, "Search", "Report the summed log-probability of greedy and sampled output."
    )
    prompt_lookup_num_tokens: int = _option(
        0, integer(0, 64), "Search", "Speed up a lone greedy input by drafting this many tokens from it."
    )

    do_sample: bool = _option(False, FLAG, "Sampling", "Sample instead of taking the likeliest token.")
    temperature: float = _option(1.0, number(0, 1e6), "Sampling", "Divide the logits by this.")
    top_k: int = _option(50, integer(0), "Sampling", "Sample among this many tokens; 0 for all.")
    top_p: float = _option(
        1.0, number(0, 1), "Sampling", "Sample among the fewest tokens that hold this much probability."
    )
    min_p: float = _option(
        0.0, number(0, 1), "Sampling", "Drop tokens below this fraction of the likeliest one's probability."
    )
    typical_p: float = _option(
        1.0,
        number(1e-9, 1),
        "Sampling",
        "Sample among the most typical tokens that hold this much probability.",
    )
    epsilon_cutoff: float = _option(0.0, number(0, 1), "Sampling", "Drop tokens below this probability.")
    eta_cutoff: float = _option(
        0.0, number(0, 1), "Sampling", "The same, with a lower bar where entropy is high."
    )
    seed: int | None = _option(None, integer(0), "Sampling", "Make sampling repeatable.")

    repetition_penalty: float = _option(
        1.0, number(0.001, 1000), "Tokens", "Above 1, discourage tokens that are already in the output."
    )
    encoder_repetition_penalty: float = _option(
        1.0, number(0.001, 1000), "Tokens", "Above 1, encourage tokens that are in the input."
    )
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = _option(
        (), BIASES, "Tokens", "Add to the score of the token that ends a sequence: [[[5, 8], -2.5]]."
    )
    no_repeat_ngram_size: int = _option(0, integer(0), "Tokens", "Never repeat a run of this many tokens.")
    encoder_no_repeat_ngram_size: int = _option(
        0, integer(0), "Tokens", "Never copy a run of this many tokens from the input."
    )
    bad_words_ids: tuple[tuple[int, ...], ...] = _option(
        (), PHRASES, "Tokens", "Sequences of token ids that are never generated."
    )
    suppress_tokens: tuple[int, ...] = _option((), TOKENS, "Tokens", "Token ids that are never generated.")
    begin_suppress_tokens: tuple[int, ...] = _option(
        (), TOKENS, "Tokens", "Token ids that cannot be the first freely chosen token."
    )
    target_prefix: str = _option("", TEXT, "Tokens", "Text that the output must start with.")
    forced_bos_token_id: int | None = _option(None, TOKEN, "Tokens", "Token id that starts every output.")
    forced_eos_token_id: tuple[int, ...] = _option(
        (), TOKENS, "Tokens", "Token id that ends an output cut at the length limit."
    )
    eos_token_id: tuple[int, ...] = _option((), TOKENS, "Tokens", "Token ids that end the output.")
    decoder_start_token_id: int | None = _option(None, TOKEN, "Tokens", "Token id that starts the decoder.")

    choices: tuple[str, ...] | None = _option(
        None, CHOICES, "Constraints", "The output is exactly one of these."
    )
    glossary: tuple[tuple[str, str], ...] = _option(
        (), GLOSSARY, "Constraints", "A source term in the input puts its target term in the output."
    )
    protect: bool | tuple[bool | str, ...] = _option(
        False, PATTERNS, "Constraints", "Placeholders, inline tags and URLs come out unchanged."
    )
    force_words_ids: tuple[tuple[tuple[int, ...], ...], ...] = _option(
        (), ALTERNATIVES, "Constraints", "Sequences of token ids that the output must hold: [[5, 8], [9]]."
    )

    logprobs: int | None = _option(
        None,
        integer(0, 100),
        "Output",
        "Report each token's log-probability, and this many likeliest tokens.",
    )
    skip_special_tokens: bool = _option(True, FLAG, "Output", "Leave special tokens out of the text.")

    task: str | None = _option(
        None, TEXT, "Input", "Use the checkpoint's preset for this task, such as summarization."
    )
    prefix: str = _option(
        "", TEXT, "Input", "Text to put before each input, or before each of its sentences."
    )
    chat_template: bool = _option(
        False, FLAG, "Input", "Make each input a user's message in the checkpoint's chat template."
    )
    src_lang: str | None = _option(None, TEXT, "Input", "The input's language code, for multilingual models.")
    tgt_lang: str | None = _option(
        None, TEXT, "Input", "The output's language code, for multilingual models."
    )
    split_sentences: bool = _option(
        False, FLAG, "Input", "Work sentence by sentence, keeping the input's paragraphs."
    )
    max_input_tokens: int | None = _option(
        None, integer(1), "Input", "Refuse longer inputs: the model's own limit if it has one, or else 4,096."
    )
    truncation: bool = _option(False, FLAG, "Input", "Cut an input that is too long instead of refusing it.")

    def __post_init__(self) -> None:
        for name in OPTIONS:
            object.__setattr__(self, name, convert(name, getattr(self, name)))
        self._check_combination()

    def merge(self, overrides: Mapping[str, Any]) -> GenerationOptions:
        """These options as defaults, under a caller's. `None` switches an option off, as in Transformers."""
        if not overrides:
            return self
        given = {name: convert(name, value) for name, value in overrides.items()}
        # Each limit has two spellings, and the caller's replaces the default in both.
        cleared: dict[str, Any] = {
            name: None for pair in LENGTH_LIMITS if not given.keys().isdisjoint(pair) for name in pair
        }
        merged = replace(self, **(cleared | self._implied_by(given) | given))
        # A default minimum simply gives way to the maximum. A caller's own must be reachable.
        if not given.keys().isdisjoint(_MINIMUM):
            merged._check_minimum()
        merged._warn_if_unused(given)
        return merged

    def length_limits(self, prompt_length: int = 1) -> tuple[int, int]:
        """The least and most decoder tokens, counting the `prompt_length` that it starts with."""
        least = self.min_length or 0 if self.min_new_tokens is None else prompt_length + self.min_new_tokens
        if self.max_new_tokens is None and self.max_length is not None:
            return least, self.max_length
        return least, prompt_length + (self.max_new_tokens or DEFAULT_NEW_TOKENS)

    def input_limit(self, model_limit: int | None) -> int:
        """The most tokens in an input."""
        return min(filter(None, (self.max_input_tokens, model_limit)), default=DEFAULT_INPUT_TOKENS)

    def check_token_ids(self, vocabulary: int, **more: Iterable[int]) -> None:
        named: dict[str, Iterable[int]] = {
            "decoder_start_token_id": [self.decoder_start_token_id or 0],
            "forced_bos_token_id": [self.forced_bos_token_id or 0],
            "forced_eos_token_id": self.forced_eos_token_id,
            "eos_token_id": self.eos_token_id,
            "suppress_tokens": self.suppress_tokens,
            "begin_suppress_tokens": self.begin_suppress_tokens,
            "bad_words_ids": chain.from_iterable(self.bad_words_ids),
            "sequence_bias": (token for ids, _ in self.sequence_bias for token in ids),
            "force_words_ids": (token for word in self.force_words_ids for ids in word for token in ids),
        }
        for name, ids in (named | more).items():
            if outside := [token for token in ids if not 0 <= token < vocabulary]:
                subject = f"`{name}`" if name in OPTIONS else name
                raise OptionError.naming(
                    f"{subject} holds the token id {outside[0]}, which is outside the model's vocabulary. "
                    f"Use ids from 0 to {vocabulary - 1}."
                )

    def _implied_by(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults that give way to what the caller asked for."""
        implied = {name: OPTIONS[name].default for name in _FOR_FREE_TEXT if given.get("choices")}
        is_constrained = any(map(given.get, CONSTRAINTS))
        if is_constrained:
            implied |= {
                "do_sample": False,
                "num_beams": self.num_beams if self.num_beams > 1 else _CONSTRAINED_BEAMS,
            }
        if is_constrained or given.get("do_sample") or given.get("num_beams", 0) % self.num_beam_groups:
            implied["num_beam_groups"] = 1
        return implied

    def _check_combination(self) -> None:
        for names in _EXCLUSIVE:
            used = [name for name in names if getattr(self, name) != OPTIONS[name].default]
            if len(used) > 1 and used[0] == names[0]:
                raise OptionError.naming(f"`{used[0]}` cannot be used with `{used[1]}`. Drop one of them.")
        if self.num_beam_groups > 1 and (self.num_beams % self.num_beam_groups or not self.diversity_penalty):
            raise OptionError.naming(
                "Diverse beams need `num_beams` to be a multiple of `num_beam_groups`, and a "
                "`diversity_penalty` above 0. Set those, or drop `num_beam_groups`."
            )
        independent_samples = self.do_sample and self.num_beams == 1
        if self.num_return_sequences > self.num_beams and not independent_samples:
            raise OptionError.naming(
                f"`num_return_sequences` is {self.num_return_sequences} but `num_beams` is {self.num_beams}. "
                "Raise `num_beams`, or sample with `do_sample` and one beam."
            )
        if self.do_sample and self.temperature < 1e-6:
            raise OptionError.naming(
                "Sampling needs a `temperature` of at least 1e-6. For greedy, turn off `do_sample`."
            )
        if self.split_sentences and (self.target_prefix or self.num_return_sequences > 1):
            raise OptionError.naming(
                "`split_sentences` gives one output per sentence, so it cannot be used with `target_prefix` "
                "or `num_return_sequences`. Drop one of them."
            )

    def _check_minimum(self) -> None:
        least, most = self.length_limits()
        if least > most:
            raise OptionError.naming(
                f"The minimum length ({least - 1} new tokens) is above the maximum ({most - 1}). "
                "Lower the minimum or raise `max_new_tokens`."
            )

    def _warn_if_unused(self, given: Mapping[str, Any]) -> None:
        unused = [
            f"`{name}`" for name in SAMPLING if given.get(name) and given[name] != OPTIONS[name].default
        ]
        if unused and not self.do_sample:
            names = ", ".join(unused)
            notify(
                OptionMessage(f"Without `do_sample` there is no sampling, so these have no effect: {names}.")
            )
        if given.get("diversity_penalty") and self.num_beam_groups == 1:
            message = "`diversity_penalty` has no effect with one group of beams. Raise `num_beam_groups`."
            notify(OptionMessage(message))
        if given.get("prompt_lookup_num_tokens") and (self.do_sample or self.num_beams > 1):
            message = "`prompt_lookup_num_tokens` has no effect with beams or sampling. Set `num_beams` to 1."
            notify(OptionMessage(message))


OPTIONS = {option.name: option for option in fields(GenerationOptions)}


def convert(name: str, value: object) -> Any:
    """The canonical form of one option's value."""
    if name not in OPTIONS:
        raise OptionError(_unknown(name))
    option = OPTIONS[name]
    if value is None:
        return 0 if name == "top_k" else option.default  # the only option whose default is not "off"
    kind: Kind = option.metadata["kind"]
    try:
        return kind.convert(value)
    except ValueError:
        raise OptionError.naming(
            f"`{name}` must be {kind.expected}, not {{}}.", reprlib.repr(value)
        ) from None


def _unknown(name: str) -> str:
    if known := explain_transformers_name(name):
        return known
    nearest = difflib.get_close_matches(name[:100].lower(), OPTIONS, n=1, cutoff=0.7)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"The options are: {', '.join(OPTIONS)}."
    return f"Unknown option {name[:100]!r}. {remedy}"

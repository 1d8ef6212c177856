"""Defines `GenerationOptions`, and how a caller's values override a checkpoint's."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import chain
from typing import Any, Literal

from seq2onnx.errors import OptionError, OptionMessage, notify
from seq2onnx.options.kinds import (
    ALTERNATIVES,
    BIASES,
    CHOICES,
    DECAY,
    FLAG,
    FORMAT,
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
    ("chunk_tokens", "split_sentences", "choices", *CONSTRAINTS, "target_prefix", "alignments"),
    ("format", "chunk_tokens", "choices", "target_prefix", "alignments"),
    ("do_sample", *CONSTRAINTS, "num_beam_groups"),
    ("num_beam_groups", *CONSTRAINTS),
)


# The facts that an option's field can state about it.
EVERYDAY = "everyday"  # --help lists it first
OURS = "ours"  # Optimum and transformers.js do not apply it when a folder stores it
BUILT_IN = "built in"  # a single file can have it built in
TOKENIZING = "tokenizing"  # only text_model.onnx, which has the tokenizer, can have it built in


def _option(group: str, default: object, kind: Kind, text: str, *facts: str) -> Any:
    metadata = {"kind": kind, "group": group, "help": OptionMessage(text), "facts": facts}
    return field(default=default, metadata=metadata)


_length, _search, _sampling, _tokens, _constraints, _output, _input = (
    partial(_option, group)
    for group in ("Length", "Search", "Sampling", "Tokens", "Constraints", "Output", "Input")
)


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """The options that say how to generate: those of Transformers' `GenerationConfig`, plus our own.

    Each field's metadata holds its `help` text, its `group`, its `kind` and its `facts`.
    """

    max_new_tokens: int | None = _length(
        None, integer(1), "Most tokens to generate. Default: the checkpoint's, or 256.", EVERYDAY, BUILT_IN
    )
    max_length: int | None = _length(
        None, integer(2), "Most tokens, counting the start token and `target_prefix`.", BUILT_IN
    )
    min_new_tokens: int | None = _length(None, integer(0), "Fewest tokens before the end token.", BUILT_IN)
    min_length: int | None = _length(
        None, integer(0), "Fewest tokens, counted as for `max_length`.", BUILT_IN
    )
    exponential_decay_length_penalty: tuple[int, float] | None = _length(
        None, DECAY, "From a start index on, favour the end token by a growing factor: [15, 1.6]."
    )
    stop_strings: tuple[str, ...] = _length((), STRINGS, "Stop with the token that completes this text.")
    max_time: float | None = _length(None, number(0, 1e9), "Most seconds to spend decoding each input.")

    num_beams: int = _search(1, integer(1, 256), "The beam size; 1 is greedy.", EVERYDAY, BUILT_IN)
    num_return_sequences: int = _search(
        1, integer(1, 256), "Hypotheses per input. Needs as many beams, or `do_sample`."
    )
    length_penalty: float = _search(
        1.0, number(-32, 32), "Divide a beam's score by its length to this power.", BUILT_IN
    )
    early_stopping: bool | Literal["never"] = _search(
        False,
        STOPPING,
        "Stop once `num_beams` hypotheses are finished (true), once a better one is unlikely (false), "
        "or once a better one is impossible (never).",
        BUILT_IN,
    )
    num_beam_groups: int = _search(1, integer(1, 256), "Split the beams into groups that differ.")
    diversity_penalty: float = _search(0.0, number(0, 1e6), "The cost of repeating another group's token.")
    renormalize_logits: bool = _search(False, FLAG, "Normalize beam scores again after penalties.", BUILT_IN)
    output_scores: bool = _search(False, FLAG, "Also score greedy and sampled output.", BUILT_IN)
    prompt_lookup_num_tokens: int = _search(
        0, integer(0, 64), "Speed up a lone greedy input by drafting this many tokens from it."
    )

    do_sample: bool = _sampling(False, FLAG, "Sample instead of taking the likeliest token.")
    temperature: float = _sampling(1.0, number(0, 1e6), "Divide the logits by this.")
    top_k: int = _sampling(50, integer(0), "Sample among this many tokens; 0 for all.")
    top_p: float = _sampling(1.0, number(0, 1), "Keep the likeliest tokens whose probabilities sum to this.")
    min_p: float = _sampling(0.0, number(0, 1), "Drop tokens below this fraction of the top probability.")
    typical_p: float = _sampling(1.0, number(1e-9, 1), "Keep the most typical tokens that sum to this.")
    epsilon_cutoff: float = _sampling(0.0, number(0, 1), "Drop tokens below this probability.")
    eta_cutoff: float = _sampling(0.0, number(0, 1), "Like `epsilon_cutoff`, but lower at high entropy.")
    seed: int | None = _sampling(None, integer(0), "Make sampling repeatable.", OURS)

    repetition_penalty: float = _tokens(1.0, number(0.001, 1000), "Above 1, discourage repeated tokens.")
    encoder_repetition_penalty: float = _tokens(
        1.0, number(0.001, 1000), "Above 1, encourage tokens that are in the input."
    )
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = _tokens(
        (), BIASES, "Add to the score of the token that ends a sequence: [[[5, 8], -2.5]]."
    )
    no_repeat_ngram_size: int = _tokens(0, integer(0), "Never repeat a run of this many tokens.", BUILT_IN)
    encoder_no_repeat_ngram_size: int = _tokens(0, integer(0), "Never copy this many input tokens in a row.")
    bad_words_ids: tuple[tuple[int, ...], ...] = _tokens(
        (), PHRASES, "Sequences of token ids that are never generated.", BUILT_IN
    )
    suppress_tokens: tuple[int, ...] = _tokens((), TOKENS, "Token ids that are never generated.")
    begin_suppress_tokens: tuple[int, ...] = _tokens((), TOKENS, "Token ids that cannot be chosen first.")
    target_prefix: str = _tokens("", TEXT, "Text that the output must start with.", OURS)
    forced_bos_token_id: int | None = _tokens(None, TOKEN, "Token id that starts every output.", BUILT_IN)
    forced_eos_token_id: tuple[int, ...] = _tokens(
        (), TOKENS, "Token id that ends an output cut at the length limit.", BUILT_IN
    )
    eos_token_id: tuple[int, ...] = _tokens((), TOKENS, "Token ids that end the output.", BUILT_IN)
    decoder_start_token_id: int | None = _tokens(None, TOKEN, "Token id that starts the decoder.", BUILT_IN)

    choices: tuple[str, ...] | None = _constraints(None, CHOICES, "The output is exactly one of these.", OURS)
    glossary: tuple[tuple[str, str], ...] = _constraints(
        (), GLOSSARY, "A source term in the input puts its target term in the output.", OURS
    )
    protect: bool | tuple[bool | str, ...] = _constraints(
        False, PATTERNS, "Placeholders, inline tags and URLs come out unchanged.", OURS
    )
    force_words_ids: tuple[tuple[tuple[int, ...], ...], ...] = _constraints(
        (), ALTERNATIVES, "Sequences of token ids that the output must hold: [[5, 8], [9]]."
    )

    logprobs: int | None = _output(
        None, integer(0, 100), "Report each token's log-probability, and this many likeliest tokens.", OURS
    )
    alignments: bool = _output(False, FLAG, "Link the output's words to the input's, by characters.", OURS)
    skip_special_tokens: bool = _output(True, FLAG, "Leave special tokens out of the text.", OURS)

    task: str | None = _input(None, TEXT, "Use a task's preset, such as summarization.", EVERYDAY)
    prefix: str = _input("", TEXT, "Text to put before each input or sentence.", EVERYDAY, TOKENIZING)
    chat_template: bool = _input(False, FLAG, "Wrap each input in the checkpoint's chat template.", OURS)
    src_lang: str | None = _input(None, TEXT, "The input's language code.", EVERYDAY, OURS, BUILT_IN)
    tgt_lang: str | None = _input(None, TEXT, "The output's language code.", EVERYDAY, OURS, BUILT_IN)
    split_sentences: bool = _input(
        False, FLAG, "Work sentence by sentence, keeping paragraphs.", EVERYDAY, OURS
    )
    chunk_tokens: int | None = _input(
        None, integer(1), "Summarize a long text in chunks of this many tokens, then their summaries.", OURS
    )
    format: str = _input(
        "text", FORMAT, "Translate this kind of markup by sentences, and keep its tags.", EVERYDAY, OURS
    )
    max_input_tokens: int | None = _input(
        None,
        integer(1),
        "Refuse longer inputs: the model's own limit if it has one, or else 4,096.",
        OURS,
        TOKENIZING,
    )
    truncation: bool = _input(False, FLAG, "Cut a long input instead of refusing it.", OURS, TOKENIZING)

    def __post_init__(self) -> None:
        for name in OPTIONS:
            object.__setattr__(self, name, convert(name, getattr(self, name)))
        self._check_combination()

    def merge(self, overrides: Mapping[str, Any]) -> GenerationOptions:
        """Return these options with a caller's in their place. `None` turns one off, as in Transformers."""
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
        """Return the fewest and most decoder tokens, counting the `prompt_length` that it starts with."""
        least = self.min_length or 0
        if self.min_new_tokens is not None:
            least = prompt_length + self.min_new_tokens
        if self.max_new_tokens is None and self.max_length is not None:
            return least, self.max_length
        return least, prompt_length + (self.max_new_tokens or DEFAULT_NEW_TOKENS)

    def input_limit(self, model_limit: int | None) -> int:
        """Return the most tokens that an input may have, given the model's own limit."""
        return min(filter(None, (self.max_input_tokens, model_limit)), default=DEFAULT_INPUT_TOKENS)

    def check_token_ids(self, vocabulary: int, **more: Iterable[int]) -> None:
        """Refuse any token id, in these options or in `more`, that is outside a vocabulary of this size."""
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
        """Return the changes to the default options that a caller's imply, such as beams for a glossary."""
        implied = {name: OPTIONS[name].default for name in _FOR_FREE_TEXT if given.get("choices")}
        is_constrained = any(map(given.get, CONSTRAINTS))
        if is_constrained:
            implied |= {
                "do_sample": False,
                "num_beams": self.num_beams if self.num_beams > 1 else _CONSTRAINED_BEAMS,
            }
        has_uneven_groups = given.get("num_beams", 0) % self.num_beam_groups != 0
        if is_constrained or given.get("do_sample") or has_uneven_groups:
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
        if self.format != "text" and self.num_return_sequences > 1:
            raise OptionError.naming("`format` gives one output for each input. Drop `num_return_sequences`.")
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
# Those that say how to read a text, which are all that `score`, `align` and `classify` use.
SCORE_OPTIONS = ("prefix", "src_lang", "tgt_lang", "max_input_tokens", "truncation")


def options_with(fact: str) -> list[str]:
    """List the names of the generation options that carry a given marker, such as `OURS`."""
    return [name for name, option in OPTIONS.items() if fact in option.metadata["facts"]]


def convert(name: str, value: object) -> Any:
    """Validate one generation option's value, and return its canonical form."""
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

"""Builds the inputs that every graph under verification is run on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import chain, cycle, islice

from seq2onnx.convert import samples
from seq2onnx.formats.json_files import Json
from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.inputs import InputTokenizer, all_usable
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.verify.subjects import Settings

SAMPLE_TEXTS = [source for source, _ in samples.CHECK]
_T5_MAX_DISTANCE = 128
_PAST_THE_EDGE = 12
_MOST_SEARCHED = 4
# A position table is run to its last row, unless it is longer than this.
_LONGEST_SOURCE = 1024


@dataclass(frozen=True)
class Cases:
    """Holds the test inputs that `verify` feeds to each graph, as token ids, and how far to decode them."""

    tokenizer: Tokenizer  # which made these ids
    texts: list[list[int]]  # sources, which each graph answers greedily
    prompt: list[int]  # the start token, and a forced first token
    stops: frozenset[int]
    max_length: int  # the most tokens fed for one answer
    lengths: list[tuple[list[int], list[int]]]  # sources and decoder input ids, from very short to long
    searched: list[list[int]]  # sources, which go through every search
    searched_tokens: int = 12
    cached_steps: int = 16  # a long target fills the KV cache at once, and only its end is fed token by token
    unscored: int = 0  # how many first positions of those are not compared with the reference


def make_cases(settings: Settings, texts: list[str] | None, new_tokens: int) -> Cases:
    """Build a verification's inputs from the user's texts, or from the built-in samples."""
    options = settings.tokenizer.apply_target_language(settings.defaults)
    start, forced = options.decoder_start_token_id or 0, options.forced_bos_token_id
    prompt = [start] if forced is None else [start, forced]
    stops = stop_tokens(options, settings.config)
    most = len(prompt) + new_tokens - 1
    sources = _encode(settings, SAMPLE_TEXTS if texts is None else texts, cut=texts is None)
    max_length = min(most, settings.limits.target_length or most)
    lengths = _lengths(settings, prompt, stops)
    return Cases(settings.tokenizer, sources, prompt, stops, max_length, lengths, sources[:_MOST_SEARCHED])


def stop_tokens(options: GenerationOptions, config: Json) -> frozenset[int]:
    """Return the token ids at which `verify` stops decoding: the end tokens and the pad token."""
    # M2M100 numbers the positions after a padding token differently with a cache, in Transformers too.
    pad = config.get("pad_token_id")
    return frozenset([*options.eos_token_id, *([] if pad is None else [pad])])


def _encode(settings: Settings, texts: list[str], cut: bool) -> list[list[int]]:
    options = replace(settings.defaults, truncation=cut or settings.defaults.truncation)
    reader = InputTokenizer(settings.tokenizer, settings.limits, options)
    return all_usable(reader.tokenize(texts), single=False, noun="Text")


def _lengths(
    settings: Settings, prompt: list[int], stops: frozenset[int]
) -> list[tuple[list[int], list[int]]]:
    """Build pairs of source and decoder ids, from one token long to past the model's widest window."""
    config, limits = settings.config, settings.limits
    distance = config.get("relative_attention_max_distance") or _T5_MAX_DISTANCE
    longest = max(distance, 2 * config.get("local_radius", 0)) + _PAST_THE_EDGE
    if limits.source_length and limits.source_length <= _LONGEST_SOURCE:
        longest = limits.source_length
    sources, answers = zip(*samples.CALIBRATION, strict=True)
    words = [
        token for ids in _encode(settings, list(sources), cut=True) for token in ids if token not in stops
    ]
    answer = settings.tokenizer.encode_prefix(" ".join(answers))
    answer = [token for token in answer if token < limits.target_vocabulary and token not in stops]
    pairs = []
    for source_size, target_size in [(1, 1), (2, 9), (33, 2), (longest, distance + _PAST_THE_EDGE)]:
        source = list(islice(cycle(words), source_size))
        decoder_ids = list(islice(chain(prompt, cycle(answer)), target_size))
        pairs.append((source[: limits.source_length], decoder_ids[: limits.target_length]))
    return pairs

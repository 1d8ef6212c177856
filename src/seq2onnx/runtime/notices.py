"""Gathers warnings about inputs and outputs, so that each is given once for a whole call or job."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

from seq2onnx.errors import OptionMessage, notify

if TYPE_CHECKING:
    from seq2onnx.runtime.decoding.settings import DecodingSettings
    from seq2onnx.tokenizer import Tokenizer

_EXAMPLES_SHOWN = 8
_CONTEXT_TOKENS = 4


class Notice(NamedTuple):
    """A warning about one input or output, as plain data that can come from another machine."""

    # With examples, this follows a count of the inputs or outputs, and its braces take the first few.
    text: str
    noun: str = ""
    examples: Sequence[object] = ()


CUT_CHUNK = Notice(
    OptionMessage(
        "The summary of a chunk was cut at the length limit. Raise `max_new_tokens` to keep it whole."
    )
)


NO_HEAD_ALIGNS = Notice(
    "The model summarizes, or none of its attention heads aligns words, so word alignments and the places of "
    "tags are unreliable. Use a translation model, with its prefix and languages."
)


def unknown_characters(characters: Sequence[str]) -> Notice:
    text = "had characters that the model's vocabulary lacks, so the model never saw them: {}."
    remedy = "Replace them, or use a model that has them."
    return Notice(f"{text} {remedy}", "input", characters[: _EXAMPLES_SHOWN + 1])


def about_outputs(
    tokenizer: Tokenizer, source: Sequence[int], outputs: Sequence[list[int]], settings: DecodingSettings
) -> list[Notice]:
    """List warnings for generated tokens that the decoded text omits, such as the unknown token."""
    found, unknown, options = [], tokenizer.unknown_id(target=True), settings.options
    missing = [token for ids in outputs for token in tokenizer.missing_ids(ids)]
    if missing := [token for token in dict.fromkeys(missing) if token not in options.eos_token_id]:
        text = "had token ids that the tokenizer lacks, which are left out of the text: {}."
        remedy = "Use the tokenizer that the model was trained with (--tokenizer)."
        found.append(Notice(f"{text} {remedy}", "output", missing[: _EXAMPLES_SHOWN + 1]))
    if options.skip_special_tokens and unknown is not None and unknown not in options.eos_token_id:
        # The input's own notice tells of those in the source and the target prefix.
        copied = source.count(tokenizer.unknown_id()) + settings.prompt.count(unknown)
        places = [(ids, ids.index(unknown)) for ids in outputs if ids.count(unknown) > copied]
        excerpts = [ids[max(0, at - _CONTEXT_TOKENS) : at + _CONTEXT_TOKENS] for ids, at in places]
        if examples := [tokenizer.decode(ids, skip_special_tokens=False) for ids in excerpts]:
            text = "had the unknown token, where the vocabulary lacks a character, and the text omits it: {}."
            remedy = f"To get other words instead, ban it: suppress_tokens=[{unknown}]."
            found.append(Notice(f"{text} {remedy}", "output", examples))
    return found


def missing_prefix(prefix: str) -> Notice:
    return Notice(
        f"The checkpoint's config.json has the prefix {prefix!r}, and an input does not start with it. "
        "If the model was trained with it, pass it as prefix (--prefix)."
    )


def missing_target_language(advice: str) -> Notice:
    text = "This model has several target languages, and picks one itself when given none. {}"
    return Notice(OptionMessage(text, advice))


class Notices(AbstractContextManager["Notices"]):
    """Gathers the warnings about many inputs into one message of each kind."""

    def __init__(self, each_input: Iterable[Sequence[Notice]] = ()) -> None:
        self._inputs = 0
        self._counts: Counter[tuple[str, str]] = Counter()
        self._examples: dict[tuple[str, str], dict[object, None]] = {}
        self._told: set[tuple[str, str]] = set()
        self.add(each_input)

    def __exit__(self, *_: object) -> None:
        """Give the warnings even if the job failed, since a resumed run will not see these inputs."""
        self.warn()

    def add(self, each_input: Iterable[Sequence[Notice]]) -> None:
        for notices in each_input:
            self._inputs += 1
            self._counts.update({(notice.text, notice.noun) for notice in notices})
            for text, noun, examples in notices:
                seen = self._examples.setdefault((text, noun), {})
                if len(seen) <= _EXAMPLES_SHOWN:
                    seen.update(dict.fromkeys(examples))

    def messages(self) -> list[str]:
        return list(map(self._message, self._examples))

    def warn(self, *, finished: bool = True) -> None:
        """Issue the gathered warnings that are pending. One that counts inputs waits until `finished`."""
        for kind, examples in self._examples.items():
            if kind not in self._told and (finished or not examples):
                self._told.add(kind)
                notify(self._message(kind))

    def _message(self, kind: tuple[str, str]) -> str:
        (text, noun), examples = kind, list(map(repr, self._examples[kind]))
        if not examples:
            return text
        shown = examples[:_EXAMPLES_SHOWN] + ["and more"] * (len(examples) > _EXAMPLES_SHOWN)
        return f"{share(self._counts[kind], self._inputs, noun)} {text.format(', '.join(shown))}"


def warn(each_input: Sequence[Sequence[Notice]]) -> None:
    if any(each_input):
        Notices(each_input).warn()


def share(count: int, total: int, noun: str) -> str:
    return f"The {noun}" if total == 1 else f"{count:,} of {total:,} {noun}s"


def cut_outputs(count: int, total: int) -> str:
    return f"{share(count, total, 'output')} {'was' if total == 1 else 'were'} cut at the length limit."
